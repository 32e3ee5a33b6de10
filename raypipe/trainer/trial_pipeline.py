"""What one trial's `Trainer` sees of shared stages: a `Pipeline` like any other."""

import inspect
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from operator import methodcaller
from typing import Any, TypeVar

import torch

from raypipe.engine.devices import LinkSpeed
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Notify, Pipeline, ProgressCallback
from raypipe.engine.stage import Stage
from raypipe.errors import StageLostError
from raypipe.io.cache import FileManifest
from raypipe.io.storage import Location
from raypipe.schedules.combined import TrialPlan
from raypipe.schedules.plan import Plan
from raypipe.trainer.shared_pipeline import SharedPipeline

T = TypeVar("T")
_PROGRESS_SECONDS = 0.5


class TrialPipeline(Pipeline):
    """One trial's `Pipeline` on shared stages.

    Args:
        shared: The stages.
        plan: The trial's plan on them.
        waiting: Returns the context in which this trial's thread waits for the stages.
    """

    def __init__(
        self, shared: SharedPipeline, plan: TrialPlan, waiting: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.devices = shared.devices
        self._shared = shared
        self._plan = plan
        self._waiting = waiting
        self._trial = shared.new_trial()
        self._job: Job | None = None
        self._last_step = 0
        self._last_call: Future[Any] | None = None

    def on_device(self, worker: int, function: Callable[[torch.device], T]) -> T:
        result: T = self._wait(self._shared.submit(methodcaller("on_device", worker, function)))
        return result

    def time_link(self, transport: str, first: int, second: int) -> LinkSpeed:
        speed: LinkSpeed = self._wait(self._shared.submit(methodcaller("time_link", transport, first, second)))
        return speed

    def send_files(self, manifests: list[FileManifest], notify: Notify) -> None:
        self._wait(self._shared.submit(methodcaller("send_files", manifests, notify)))

    def check_visible(self, file: Location) -> None:
        self._wait(self._shared.submit(methodcaller("check_visible", file)))

    def load(self, job: Job, plan: Plan, out: Location | None) -> None:
        self._job = job
        self._wait(self._shared.call(methodcaller("add_trial", self._trial, job, plan)))

    def unload(self) -> None:
        """Take the trial off the stages, if those are still there."""
        remove = methodcaller("remove_trial", self._trial)
        if self._last_call is not None:
            self._shared.withdraw(self._last_call)
        if self._last_call is None or self._last_call.done():
            with suppress(StageLostError):
                self._wait(self._shared.call(remove))
        else:  # The trial has left an evaluation, which every stage has to finish first.
            self._shared.call(remove, is_exclusive=True)
        self._shared.pop_progress(self._trial)

    def run_on_stages(self, function: Callable[[Stage], Any], on_progress: ProgressCallback | None = None) -> list[Any]:
        uses_links = inspect.isgeneratorfunction(function)
        return self._wait(self._call_on_trial(function, is_exclusive=uses_links), on_progress)

    def run_on_idle_stages(self, function: Callable[[Stage], Any]) -> list[Any]:
        return self._wait(self._call_on_trial(function, is_exclusive=True))

    def run_on_control_threads(self, function: Callable[[Stage], Any]) -> list[Any]:
        call = methodcaller("call_on_trial", self._trial, function)
        results: list[Any] = self._wait(self._shared.submit(methodcaller("run_on_shared", call)))
        return results

    def train(self, steps: range, on_progress: ProgressCallback) -> None:
        assert self._job is not None
        self._last_step = steps[-1]
        outcome = self._shared.train(self._trial, steps, self._job, self._plan)
        try:
            self._wait(outcome, on_progress)
        except BaseException:
            self._shared.release_steps(self._trial, last_step=0)
            with self._waiting():
                wait([outcome])  # the steps that have begun must end, or the links would hold their messages
            raise

    def hold_steps(self) -> int:
        last_begun = self._shared.hold_steps(self._trial)
        return self._last_step if last_begun is None else last_begun

    def release_steps(self, last_step: float) -> None:
        self._shared.release_steps(self._trial, last_step)

    def _call_on_trial(self, function: Callable[[Stage], Any], is_exclusive: bool) -> Future[list[Any]]:
        self._last_call = self._shared.call(methodcaller("call_on_trial", self._trial, function), is_exclusive)
        return self._last_call

    def _wait(self, outcome: Future[T], on_progress: ProgressCallback | None = None) -> T:
        while True:
            with self._waiting():
                is_done = bool(wait([outcome], None if on_progress is None else _PROGRESS_SECONDS).done)
            if on_progress is not None:
                on_progress(self._shared.pop_progress(self._trial))
            if is_done:
                return outcome.result()
