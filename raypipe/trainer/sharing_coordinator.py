"""The stages that several trials share: their plan, their restarts, and which trials are on them."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Self

from raypipe.config import Config, Devices
from raypipe.console.display import Display
from raypipe.engine.job import Job, Workload
from raypipe.engine.pipeline import Notify, SharablePipeline
from raypipe.errors import LinkSetupError, RunError, SharingError
from raypipe.io.storage import Location
from raypipe.messages import plural
from raypipe.planner.hardware import MeasuredHardware
from raypipe.planner.sharing import SharedPlan, SharingPlanner
from raypipe.schedules.combined import TrialPlan
from raypipe.trainer.planning import check_cuts
from raypipe.trainer.shared_pipeline import SharedPipeline
from raypipe.trainer.stages import fall_back_to_gloo, send_workload
from raypipe.trainer.trial_pipeline import TrialPipeline

StartWorkers = Callable[[Config, Devices, Notify], AbstractContextManager[SharablePipeline]]
"""Starts the processes of all stages, as `Launcher.start` does."""


class SharingCoordinator:
    """Starts and plans one set of stages for several trials, and starts it again after a loss.

    The thread that opens this must go on calling `restart_if_needed`. Each trial runs in another thread, within `turn`.

    Args:
        workloads: One for each kind of trial.
        devices: The devices of the stages.
        start_workers: Where the stages' processes come from.
        out: The folder for the stages' logs.
    """

    def __init__(
        self,
        workloads: Sequence[Workload],
        devices: Devices,
        start_workers: StartWorkers,
        out: Location | None,
        display: Display,
    ) -> None:
        self.devices = devices
        self.jobs: dict[int, Job] = {}
        """The job of each kind of trial that fits, by its index in `workloads`."""
        self.plan: SharedPlan | None = None
        self.workloads = list(workloads)
        self._start_workers = start_workers
        self._out = out
        self._display = display
        self._workers = ExitStack()
        self._pipeline: SharedPipeline | None = None

        self._turn = threading.Lock()
        self._reference_pass = threading.Lock()
        self._changed = threading.Condition()
        self._joined_count = 0
        self._waiting_count = 0
        self._final_error: SharingError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._give_up(SharingError("The sweep is stopping."))
        self._end_workers()

    def open(self, trial_counts: Mapping[int, int], max_trials: int) -> None:
        """Start the stages and plan. `trial_counts` has the number of trials of each kind.

        Kinds are left out, largest first, until two trials fit at once.
        """
        try:
            self._start_and_plan(trial_counts, max_trials)
        except LinkSetupError as error:
            self._end_workers()
            self.workloads[0] = fall_back_to_gloo(error, self.workloads[0], self._display)
            self.devices = replace(self.devices, transport="gloo")
            self._start_and_plan(trial_counts, max_trials)

    def restart_if_needed(self, notify: Notify) -> None:
        """If the stages are lost and a trial waits for new ones, start those."""
        assert self._pipeline is not None or self._final_error is not None
        if self._pipeline is None or self._pipeline.failure is None or not self._waiting_count:
            return
        failure = self._pipeline.failure
        self._end_workers()
        try:
            if isinstance(failure, SharingError):
                raise failure
            self._share(self._start(notify))
        except RunError as error:
            self._give_up(SharingError(str(error)))
            self._end_workers()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Be the one trial that runs in this process, except while waiting for the stages.

        Building a model changes global state of torch, transformers and peft.
        """
        with self._turn:
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Within `turn`, let other trials run during this block."""
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    @contextmanager
    def alone_in_reference_pass(self) -> Iterator[None]:
        """Keep other trials out of their reference passes. They would wait for its lock without giving up the turn."""
        with self.waiting():
            self._reference_pass.acquire()
        try:
            yield
        finally:
            self._reference_pass.release()

    def get_plan(self, kind: int) -> TrialPlan:
        """Return the plan for one kind of trial."""
        assert self.plan is not None
        return self.plan.plans[list(self.jobs).index(kind)]

    @contextmanager
    def join(self, kind: int) -> Iterator[TrialPipeline]:
        """Wait until the stages are up and have room for one more trial, and yield its pipeline."""
        with self.waiting(), self._changed:
            self._waiting_count += 1
            self._changed.wait_for(lambda: self._final_error is not None or self._has_room())
            self._waiting_count -= 1
            if self._final_error is not None:
                raise SharingError(str(self._final_error))
            assert self._pipeline is not None
            pipeline = TrialPipeline(self._pipeline, self.get_plan(kind), self.waiting)
            self._joined_count += 1
        try:
            yield pipeline
        finally:
            pipeline.unload()
            with self._changed:
                self._joined_count -= 1
                self._changed.notify_all()

    def _has_room(self) -> bool:
        assert self.plan is not None
        is_up = self._pipeline is not None and self._pipeline.failure is None
        return is_up and self._joined_count < self.plan.trials_at_once

    def _start(self, notify: Notify) -> SharablePipeline:
        return self._workers.enter_context(self._start_workers(self.workloads[0].config, self.devices, notify))

    def _start_and_plan(self, trial_counts: Mapping[int, int], max_trials: int) -> None:
        self._display.start_phase(f"Starting {plural(self.devices.workers, 'stage')}")
        pipeline = self._start(self._display.info)
        for kind, workload in enumerate(self.workloads):
            self.jobs[kind] = send_workload(workload, self.devices, pipeline, self._display)

        self._display.start_phase("Planning")
        while self.jobs:
            jobs = list(self.jobs.values())
            planner = SharingPlanner(jobs, partial(MeasuredHardware, pipeline=pipeline))
            max_trials = min(max_trials, sum(trial_counts[kind] for kind in self.jobs))
            self.plan = planner.plan(max_trials, min_trials=min(2, max_trials))
            if self.plan is not None:
                self._share(pipeline).preload(jobs[0], self.plan.plans[0].plan)
                for job, trial in zip(jobs, self.plan.plans, strict=True):
                    check_cuts(job, trial.plan, self._display)
                return
            del self.jobs[list(self.jobs)[planner.largest]]

    def _share(self, pipeline: SharablePipeline) -> SharedPipeline:
        assert self.plan is not None
        pipeline.share(next(iter(self.jobs.values())).config, [trial.plan for trial in self.plan.plans], self._out)
        with self._changed:
            self._pipeline = SharedPipeline(pipeline, self.plan)
            self._changed.notify_all()
        return self._pipeline

    def _give_up(self, error: SharingError) -> None:
        with self._changed:
            self._final_error = self._final_error or error
            self._changed.notify_all()
        if self._pipeline is not None:
            self._pipeline.stop(error)

    def _end_workers(self) -> None:
        with self._changed:
            pipeline, self._pipeline = self._pipeline, None
        self._workers.close()
        if pipeline is not None:
            pipeline.join()
