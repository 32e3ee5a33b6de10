"""Running the listed trials of a sweep on Tune."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.util.placement_group import PlacementGroup

from raypipe.config import Config, json_settings
from raypipe.console.display import Display
from raypipe.io.storage import cache_folder
from raypipe.results.sweep_tables import make_trial_rows
from raypipe.runtime.cluster import connect
from raypipe.sweep.early_stopping import ResumableAsha
from raypipe.sweep.folder import SweepFolder
from raypipe.sweep.preflight import TrialChecker
from raypipe.sweep.progress import SweepProgress
from raypipe.sweep.space import SearchSpace
from raypipe.sweep.stop_request import StopRequest
from raypipe.sweep.trainable import TrialTemplate, make_trainable, trial_placement_groups
from raypipe.sweep.trials import Trial, check_any_can_run, shared_settings
from raypipe.trainer.loop import DeferredSignals

# raypipe writes its own logs and progress, and handles Ctrl-C itself.
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_MAX_SKIP_WARNINGS = 10


@dataclass(frozen=True)
class _ListedTrials(TrialTemplate):
    """The trials of a sweep file. Tune gets only each one's index: it would run a value like `{eval: ...}` as code."""

    records_stops = False  # only the scheduler's stops are final, and `SweepProgress` records those
    trials: list[Trial] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    def name(self, parameters: Mapping[str, Any], trial_id: str) -> str:
        return self.trials[parameters["trial"]].name

    def swept_keys(self, parameters: Mapping[str, Any]) -> list[str]:
        return self.keys

    def settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return json_settings(self.config(parameters))

    def config(self, parameters: Mapping[str, Any]) -> Config:
        config = self.trials[parameters["trial"]].config
        assert config is not None
        return config

    def handle_warning(self, text: str) -> str:
        return text  # `SweepProgress` shows it


class _SaveOnSignal(tune.Callback):
    """After Ctrl-C or SIGTERM, asks the trials to save, and raises the interrupt once all that run have answered."""

    def __init__(self, trials: list[Trial], request: StopRequest, display: Display) -> None:
        self._trials = trials
        self.request = request
        self._display = display
        self._signals = DeferredSignals()

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # as for `SweepProgress`

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Leave the first signal within this block to `on_step_end`. A second one is raised at once."""
        with self._signals.deferred():
            try:
                yield
            except KeyboardInterrupt:
                if self._signals.caught is None:  # Otherwise that is raised: Ray would hide which signal it was.
                    raise

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if self._signals.caught is None:
            return
        if not self.request.is_made:
            self._display.info("Stopping once the running trials have saved. A second signal stops at once.")
            self.request.make()
        running = {self._trials[trial.config["trial"]].name for trial in trials if trial.status == "RUNNING"}
        notes_by_trial = self.request.read_answers()
        if running <= notes_by_trial.keys():
            for name, notes in notes_by_trial.items():
                for note in notes:
                    self._display.warn(f"{name}: {note}")
            raise self._signals.caught


def run_trials(
    space: SearchSpace, trials: list[Trial], pending: list[Trial], folder: SweepFolder, display: Display
) -> None:
    """Check the `pending` ones of `trials`, record those that can't run, and run the others."""
    checker = TrialChecker(pending, display)
    checker.check_models_and_data()
    folder.check_fingerprints(checker.fingerprints)
    check_any_can_run(trials)
    if all(trial.skip_reason is not None for trial in pending):
        _start_sweep(space, trials, pending, folder, display)
        return

    display.start_phase("Starting Ray")
    with connect() as cluster, TemporaryDirectory(dir=cache_folder("tune"), ignore_cleanup_errors=True) as scratch:
        checker.check_devices(cluster)
        check_any_can_run(trials)
        _start_sweep(space, trials, pending, folder, display)
        runnable = [trial for trial in pending if trial.skip_reason is None]
        if runnable:
            stopper = _SaveOnSignal(runnable, StopRequest(Path(scratch)), display)
            with patch.dict(os.environ, _TUNE_ENVIRONMENT), _ending_trials_on_interrupt(), stopper.catching_signals():
                _make_tuner(space, runnable, folder, scratch, display, stopper).fit()


def _start_sweep(
    space: SearchSpace, trials: list[Trial], pending: list[Trial], folder: SweepFolder, display: Display
) -> None:
    """Claim the folder, record the skipped trials, and say what is about to run."""
    folder.start(shared_settings(trials, space))
    skipped = [trial for trial in pending if trial.skip_reason is not None]
    for trial in skipped[:_MAX_SKIP_WARNINGS]:
        display.warn(f"{trial.name} is skipped: {trial.skip_reason}")
    rows = []
    for trial in skipped:
        rows.append(make_trial_rows(trial.name, folder.path / trial.name, trial.settings, "skipped", trial.skip_reason))
    if rows:
        folder.tables.record_trials(rows, space.swept_keys)

    counts = {
        "to run": len(pending) - len(skipped),
        "ended before": len(trials) - len(pending),
        "skipped": len(skipped),
    }
    summary = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
    display.info(f"Trials: {summary}. Writing to out={folder.path}")
    display.start_phase("Running the trials")


def _make_tuner(
    space: SearchSpace, trials: list[Trial], folder: SweepFolder, scratch: str, display: Display, stopper: _SaveOnSignal
) -> Any:
    scheduler = None
    stopping_metric = None
    if space.search.scheduler:
        scheduler = ResumableAsha(space.search, folder.tables, trials)
        stopping_metric = space.search.metric
    progress = SweepProgress(trials, space.swept_keys, folder, stopping_metric, display)
    template = _ListedTrials(
        base={}, out=str(folder.path), stop_request=stopper.request, trials=trials, keys=space.swept_keys
    )
    return tune.Tuner(
        make_trainable(template),
        param_space={"trial": tune.grid_search(list(range(len(trials))))},
        tune_config=tune.TuneConfig(
            scheduler=scheduler, max_concurrent_trials=space.search.parallel, reuse_actors=True
        ),
        run_config=tune.RunConfig(storage_path=scratch, verbose=0, callbacks=[progress, stopper]),
    )


@contextmanager
def _ending_trials_on_interrupt() -> Iterator[None]:
    """Tune leaves its trials running after an interrupt. Removing their placement groups ends all their actors."""
    earlier_groups = trial_placement_groups()
    try:
        yield
    except KeyboardInterrupt:
        for group_id in trial_placement_groups().keys() - earlier_groups.keys():
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))
        raise
