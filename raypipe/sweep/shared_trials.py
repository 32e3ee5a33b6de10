"""The runs of trials that share stages. They live in the sweep's process, where Tune's actors call them."""

import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

from raypipe.config import Config, Devices
from raypipe.console.display import Display
from raypipe.engine.pipeline import Notify, SharablePipeline
from raypipe.errors import RaypipeError, SharingError, Terminated
from raypipe.io.storage import Location
from raypipe.messages import plural
from raypipe.planner.describe import format_bytes
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.launcher import start_actor_pipeline
from raypipe.runtime.resources import choose_devices, choose_stage_resources
from raypipe.schedules.program import ProgramError
from raypipe.sweep.shared_trainable import UNSHARED_KEY
from raypipe.sweep.sharing import SharingGroup
from raypipe.sweep.trial_run import TrialRun
from raypipe.trackers.sender import TrackerGroup
from raypipe.trainer.shared_trainer import SharedTrainer
from raypipe.trainer.sharing_coordinator import SharingCoordinator


def open_shared_stages(group: SharingGroup, cluster: Cluster, out: Location, display: Display) -> SharingCoordinator:
    """Return a group's stages, not yet started. They take as many cores as those of a single run would."""
    request = group.workloads[0].config.with_changes(cpus_per_stage=group.trials[0].settings["cpus_per_stage"])
    devices = choose_devices(request, cluster)
    resources = choose_stage_resources(devices, cluster)

    def start_workers(config: Config, devices: Devices, notify: Notify) -> AbstractContextManager[SharablePipeline]:
        return start_actor_pipeline(config, devices, resources, notify)

    return SharingCoordinator(
        group.workloads, replace(devices, cpus_per_stage=resources["CPU"]), start_workers, out, display
    )


def plan_group(
    group: SharingGroup, stages: SharingCoordinator, parallel: int | None, display: Display
) -> dict[str, str]:
    """Start and plan the stages, and show the plan. Return the reason for each trial that they can't take."""
    max_trials = group.limit_trials_at_once(stages.devices.stages, parallel)
    try:
        stages.open(Counter(group.kinds.values()), max_trials)
    except (RaypipeError, ProgramError) as error:
        return dict.fromkeys(group.kinds, f"The shared stages could not be started. {error}")
    no_room = "The stages are predicted to have no room for two such trials at once."
    reasons = {name: no_room for name, kind in group.kinds.items() if kind not in stages.jobs}
    if stages.plan is not None:
        plan = stages.plan
        display.info(
            f"Sharing: {len(group.kinds) - len(reasons)} trials on {plural(stages.devices.workers, 'stage')}, "
            f"{plan.trials_at_once} at a time. Predicted: at most {format_bytes(max(plan.memory))} on a stage, and "
            f"{fmean(plan.idle):.0%} of the time idle."
        )
    return reasons


@dataclass
class _SharedRun:
    """One trial, from its first call to its end."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    """It is held during each call."""
    run: TrialRun | None = None
    warnings: list[str] = field(default_factory=list)
    has_ended: bool = False


class SharedTrials:
    """Starts, advances and ends the runs of a group's trials. Any thread may call this, and calls may overlap."""

    def __init__(
        self, group: SharingGroup, stages: SharingCoordinator, out: Location, tracker_group: TrackerGroup
    ) -> None:
        self.unshared: dict[str, str] = {}
        """For the name of each trial that is to go on alone, the reason."""
        self._kinds = group.kinds
        self._configs = {trial.name: trial.config for trial in group.trials if trial.config is not None}
        self._stages = stages
        self._out = out
        self._tracker_group = tracker_group
        self._runs: Mapping[str, _SharedRun] = {name: _SharedRun() for name in self._configs}

    def advance(self, name: str) -> dict[str, Any]:
        """Train a trial up to its next result, and return that with its warnings. The first call starts the run."""
        state = self._runs[name]
        with state.lock, self._stages.turn():
            try:
                result = self._advance(name, state)
            except SharingError as error:
                if not state.has_ended:
                    self.unshared[name] = str(error)
                result = {"done": True, UNSHARED_KEY: str(error)}
            except BaseException:
                self._close(state)
                raise
            if result["done"]:
                self._close(state)
            warnings = list(state.warnings)
            state.warnings.clear()
        return result | {"warnings": warnings}

    def request_stop(self, name: str) -> bool:
        """Have a trial save and raise `Terminated`. Return whether it may have steps to save."""
        run = self._runs[name].run
        return run is not None and run.request_stop()

    def end(self, name: str) -> None:
        """End a trial's run, and give its place to the next. One that is training saves first."""
        state = self._runs[name]
        state.has_ended = True
        self.request_stop(name)
        with state.lock, self._stages.turn():
            self._close(state)

    def _advance(self, name: str, state: _SharedRun) -> dict[str, Any]:
        if state.has_ended:
            raise Terminated
        if state.run is None:
            config = self._configs[name]
            make_trainer = partial(SharedTrainer, self._stages, self._kinds[name], config, group=self._tracker_group)
            state.run = TrialRun(self._out / name, make_trainer, state.warnings.append, has_own_process=False)
        with state.run.log_capture.taking_this_thread():
            return state.run.advance()

    def _close(self, state: _SharedRun) -> None:
        run, state.run = state.run, None
        state.has_ended = True
        if run is not None:
            run.close()
