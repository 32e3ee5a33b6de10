"""Running the listed trials of a sweep on Tune."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.util.placement_group import PlacementGroup

from raypipe.console.display import Display
from raypipe.engine.pipeline import Notify
from raypipe.runtime.cluster import Cluster
from raypipe.sweep.early_stopping import ResumableAsha
from raypipe.sweep.folder import SweepFolder
from raypipe.sweep.progress import SweepProgress
from raypipe.sweep.run_calls import RunServer
from raypipe.sweep.shared_trainable import make_shared_trainable
from raypipe.sweep.shared_trials import SharedTrials, open_shared_stages, plan_group
from raypipe.sweep.sharing import SharingGroup
from raypipe.sweep.space import SearchSpace
from raypipe.sweep.stop_request import StopRequest
from raypipe.sweep.templates import ListedTrials
from raypipe.sweep.trainable import make_trainable, trial_placement_groups
from raypipe.sweep.trials import Trial
from raypipe.trackers.sender import TrackerGroup
from raypipe.trainer.loop import DeferredSignals
from raypipe.trainer.sharing_coordinator import SharingCoordinator

# raypipe writes its own logs and progress, and handles Ctrl-C itself.
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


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

    def raise_any_signal(self) -> None:
        """Raise the interrupt that has been caught, if there is one."""
        if self._signals.caught is not None:
            raise self._signals.caught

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


class _KeepSharedStages(tune.Callback):
    """Ends the run of each shared trial that Tune has ended, and starts the stages again when they are lost."""

    def __init__(self, trials: list[Trial], stages: SharingCoordinator, server: RunServer, notify: Notify) -> None:
        self._trials = trials
        self._stages = stages
        self._server = server
        self._notify = notify

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # as for `SweepProgress`

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._server.end_in_background(self._trials[trial.config["trial"]].name)

    on_trial_error = on_trial_complete

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._stages.restart_if_needed(self._notify)


class TuneRunner:
    """Runs a sweep's trials, with one `Tuner` for each group that shares stages, and one for those that run alone."""

    def __init__(
        self, space: SearchSpace, trials: list[Trial], folder: SweepFolder, scratch: str, display: Display
    ) -> None:
        self._search = space.search
        self._trials = trials
        self._folder = folder
        self._scratch = scratch
        self._display = display
        stopping_metric = space.search.metric if space.search.scheduler else None
        self._progress = SweepProgress(trials, space.swept_keys, folder, stopping_metric, display)
        self._stopper = _SaveOnSignal(trials, StopRequest(Path(scratch)), display)
        self._template = ListedTrials(
            base={}, out=str(folder.path), stop_request=self._stopper.request, trials=trials, keys=space.swept_keys
        )

    def run_alone(self, names: Collection[str]) -> None:
        """Run the trials with these names, each on stages of its own."""
        self._fit(make_trainable(self._template), names, self._search.parallel)

    def run_shared(self, group: SharingGroup, cluster: Cluster) -> dict[str, str]:
        """Run a group's trials on one set of stages. Return the reason for each that has to go on alone."""
        stages = open_shared_stages(group, cluster, self._folder.path, self._display)
        tracker_group = TrackerGroup(str(self._folder.path), self._template.working_directory)
        runs = SharedTrials(group, stages, self._folder.path, tracker_group)
        server = RunServer(runs)
        try:
            with stages, server.listening() as address:
                reasons = plan_group(group, stages, self._search.parallel, self._display)
                if stages.plan is not None and len(reasons) < len(group.trials):
                    keeper = _KeepSharedStages(self._trials, stages, server, self._notify_while_waiting)
                    trainable = make_shared_trainable(self._template, address)
                    self._fit(trainable, group.kinds.keys() - reasons.keys(), stages.plan.trials_at_once, keeper)
                    server.join(partial(stages.restart_if_needed, self._display.info))
        finally:
            server.join()
            for trial in group.trials:
                runs.end(trial.name)
        return reasons | runs.unshared

    def _notify_while_waiting(self, text: str) -> None:
        """With no stages there is nothing to save, so a signal need not wait for them."""
        self._stopper.raise_any_signal()
        self._display.info(text)

    def _fit(self, trainable: type, names: Collection[str], parallel: int | None, *callbacks: tune.Callback) -> None:
        indices = [index for index, trial in enumerate(self._trials) if trial.name in names]
        if not indices:
            return
        self._display.start_phase("Running the trials")
        scheduler = ResumableAsha(self._search, self._folder.tables, self._trials) if self._search.scheduler else None
        tuner = tune.Tuner(
            trainable,
            param_space={"trial": tune.grid_search(indices)},
            tune_config=tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=parallel, reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=self._scratch, verbose=0, callbacks=[self._progress, self._stopper, *callbacks]
            ),
        )
        with patch.dict(os.environ, _TUNE_ENVIRONMENT), _ending_trials_on_interrupt(), self._stopper.catching_signals():
            tuner.fit()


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
