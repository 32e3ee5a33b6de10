"""What the user sees of a running sweep."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray import tune

from raypipe.checkpoint.store import CheckpointStore
from raypipe.console.display import Display
from raypipe.errors import RaypipeError
from raypipe.results.metric_names import choose_primary_metric
from raypipe.results.sweep_tables import TrialStatus, make_trial_rows
from raypipe.runtime.reservation import MAX_REMINDER_SECONDS, describe_wait
from raypipe.sweep.folder import SweepFolder
from raypipe.sweep.shared_trainable import UNSHARED_KEY
from raypipe.sweep.trainable import trial_placement_groups
from raypipe.sweep.trials import Trial
from raypipe.trainer.recovery import RESTART_NOTICE

_FIRST_REMINDER_SECONDS = 15.0


class SweepProgress(tune.Callback):
    """Prints each trial's progress. It also writes the row of a trial that was stopped, or that died before it could.

    In Tune's methods, `trial` and `trials` are Tune's own objects.
    """

    def __init__(
        self,
        trials: list[Trial],
        swept_keys: list[str],
        folder: SweepFolder,
        stopping_metric: str | None,
        display: Display,
    ) -> None:
        self._trials = trials
        self._swept_keys = swept_keys
        self._folder = folder
        self._stopping_metric = stopping_metric
        self._display = display
        self._ended_count = 0
        self._next_reminder_time = time.monotonic() + _FIRST_REMINDER_SECONDS

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its callbacks to restore an experiment. A sweep resumes from its own tables instead."""
        return tune.Callback, ()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        name = self._listed_trial(trial).name
        saved_steps = []
        with suppress(RaypipeError, OSError):  # the trial reports what is wrong with its folder
            saved_steps = CheckpointStore.of_run(self._folder.path / name).complete_steps()
        self._display.info(f"{name}: started" + (f", after step {max(saved_steps)}" if saved_steps else ""))

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        listed = self._listed_trial(trial)
        for warning in result["warnings"].splitlines():
            if RESTART_NOTICE in warning:  # other warnings are alike for all trials, and are shown once
                warning = f"{listed.name}: {warning}"
            self._display.warn(warning)
        if UNSHARED_KEY in result:
            return
        if self._stopping_metric is not None and self._stopping_metric not in result:
            self._display.warn(
                f"search.metric={self._stopping_metric} is not among this task's metrics, so no trial is stopped."
            )
        if not result["done"]:
            self._display.info(f"{listed.name}: {self._describe_score(listed, result)}")

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        listed = self._listed_trial(trial)
        if UNSHARED_KEY in trial.last_result:
            return
        ending = "done"
        if not trial.last_result["finished"]:
            self._record(listed, "stopped")
            ending = "stopped early"
        self._announce_end(listed, f"{ending}, {self._describe_score(listed, trial.last_result)}")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        listed = self._listed_trial(trial)
        traceback = Path(trial.error_file).read_text()
        recorded_errors = {row["trial"]: row["error"] for row in self._folder.tables.read_results()}
        reason = recorded_errors.get(listed.name)
        if not reason or reason not in traceback:  # the trial wrote no row, or the row is of an earlier attempt
            reason = f"The process that drove this trial failed: {traceback.strip().splitlines()[-1]}"
            self._record(listed, "failed", reason)
        self._announce_end(listed, f"did not finish. {reason}")

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        """While no trial runs, say from time to time which devices the next one waits for."""
        now = time.monotonic()
        waiting = [trial for trial in trials if trial.status == "PENDING"]
        if not waiting or any(trial.status == "RUNNING" for trial in trials):
            self._next_reminder_time = now + _FIRST_REMINDER_SECONDS
            return
        if now <= self._next_reminder_time:
            return
        stage_bundles = waiting[0].placement_group_factory.bundles[1:]
        if stage_bundles:
            is_starting = "CREATED" in trial_placement_groups().values()
            if not is_starting:
                self._display.info(describe_wait(stage_bundles[0], len(stage_bundles)))
            self._next_reminder_time = now + MAX_REMINDER_SECONDS

    def _listed_trial(self, tune_trial: Any) -> Trial:
        return self._trials[tune_trial.config["trial"]]

    def _record(self, trial: Trial, status: TrialStatus, reason: str | None = None) -> None:
        rows = make_trial_rows(trial.name, self._folder.path / trial.name, trial.settings, status, reason)
        self._folder.tables.record_trials([rows], self._swept_keys)

    def _describe_score(self, trial: Trial, result: dict[str, Any]) -> str:
        metric = self._stopping_metric
        if metric not in result:
            metric = trial.settings.get("best")
        if metric is None or metric not in result:
            metric = choose_primary_metric(result, trial.settings["data.preset"])
        step = result.get("best_step", result["step"])
        return f"{metric} {result[metric]:.5g} at step {step}, after {result['total_time']:.1f} s of training"

    def _announce_end(self, trial: Trial, text: str) -> None:
        self._ended_count += 1
        self._display.info(f"[{self._ended_count}/{len(self._trials)}] {trial.name}: {text}")
