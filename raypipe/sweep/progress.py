"""What the user sees of a sweep, and the row of a trial that died before it could write its own."""

import time
from pathlib import Path
from typing import Any

from ray import tune

from raypipe.console.display import Display
from raypipe.results.metric_names import headline
from raypipe.results.trial_rows import Status, trial_rows
from raypipe.runtime.reservation import REMIND_SECONDS, awaited
from raypipe.sweep.folder import SweepFolder
from raypipe.sweep.listing import Trial
from raypipe.sweep.trainable import trial_groups

_FIRST_PATIENCE = 15.0


class SweepProgress(tune.Callback):
    def __init__(
        self, trials: list[Trial], swept: list[str], folder: SweepFolder, metric: str | None, display: Display
    ) -> None:
        self._trials, self._swept, self._folder, self._metric, self._display = trials, swept, folder, metric, display
        self._ended = 0
        self._remind_at = time.monotonic() + _FIRST_PATIENCE

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its callbacks to restore an experiment. A sweep resumes from its own tables instead."""
        return tune.Callback, ()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._display.say(f"{self._of(trial).name}: started")

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        for warning in result["warnings"].splitlines():
            self._display.warn(f"{self._of(trial).name}: {warning}" if "Restarting" in warning else warning)
        if self._metric is not None and self._metric not in result:
            self._display.warn(
                f"search.metric={self._metric} is not among this task's metrics, so no trial is stopped."
            )
        if not result["done"]:
            self._display.say(f"{self._of(trial).name}: {self._scores(trial, result)}")

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        result, own = trial.last_result, self._of(trial)
        if not result["finished"]:
            self._record(own, "stopped")
        self._end(trial, f"{'done' if result['finished'] else 'stopped early'}, {self._scores(trial, result)}")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        own, trace = self._of(trial), Path(trial.error_file).read_text()
        reason = next((row["error"] for row in self._folder.tables.results() if row["trial"] == own.name), None)
        if not reason or reason not in trace:  # then any row is that of an earlier attempt
            reason = f"The process that drove this trial failed: {trace.strip().splitlines()[-1]}"
            self._record(own, "failed", reason)
        self._end(trial, f"did not finish. {reason}")

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        now, pending = time.monotonic(), [each for each in trials if each.status == "PENDING"]
        if not pending or any(each.status == "RUNNING" for each in trials):
            self._remind_at = now + _FIRST_PATIENCE
        elif now > self._remind_at and (stages := pending[0].placement_group_factory.bundles[1:]):
            if "CREATED" not in trial_groups().values():  # or a trial has its devices, and is starting
                self._display.say(awaited(stages[0], len(stages)))
            self._remind_at = now + REMIND_SECONDS

    def _record(self, own: Trial, status: Status, reason: str | None = None) -> None:
        rows = trial_rows(own.name, self._folder.path / own.name, own.settings, status, reason)
        self._folder.tables.record([rows], self._swept)

    def _of(self, trial: Any) -> Trial:
        return self._trials[trial.config["trial"]]

    def _scores(self, trial: Any, result: dict[str, Any]) -> str:
        score = self._metric if self._metric in result else headline(result, self._of(trial).settings["data.preset"])
        return f"{score} {result[score]:.5g} at step {result['step']}, after {result['total_time']:.1f} s of training"

    def _end(self, trial: Any, text: str) -> None:
        self._ended += 1
        self._display.say(f"[{self._ended}/{len(self._trials)}] {self._of(trial).name}: {text}")
