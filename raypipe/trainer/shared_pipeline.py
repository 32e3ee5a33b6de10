"""The driver's side of a pipeline that several trials share. engine/shared_stage.py has the stages' side.

Each trial has a `Trainer` in a thread of its own, and a `TrialPipeline` that looks to it like stages of its own. One
more thread does all the talking to the stages. It writes their combined program a little ahead of them.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

from raypipe.data.batching import MicroBatcher
from raypipe.engine.job import Job
from raypipe.engine.pipeline import SharablePipeline
from raypipe.engine.shared_stage import Call, SharedProgress, SharedStage
from raypipe.engine.stage import StageProgress
from raypipe.errors import SharingError, StageLostError, StageMemoryError
from raypipe.planner.sharing import SharedPlan
from raypipe.schedules.combined import CombinedSchedule, TrialPlan, TrialStep
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction

T = TypeVar("T")

PART_SECONDS = 0.25
"""The least predicted duration of one part of the program."""
_PARTS_AHEAD = 6
# Each exchange takes time from the stages, so they become rarer while nothing happens.
_MIN_POLL_SECONDS = 0.005
_MAX_POLL_SECONDS = 0.4


@dataclass
class _StretchRequest:
    """A trial's request to train some steps."""

    steps: range
    job: Job
    plan: TrialPlan
    batcher: MicroBatcher
    outcome: Future[Any] = field(default_factory=Future)
    last_begun: int = 0
    last_allowed: float = math.inf
    is_held: bool = False

    @property
    def next_step(self) -> int | None:
        """The step to begin next, or None if there is to be no other."""
        step = max(self.last_begun + 1, self.steps.start)
        return step if step in self.steps and step <= self.last_allowed else None

    def measure_micro_batches(self, step: int) -> list[float]:
        """Return the size of each of a step's micro-batches, on the replica on which it is largest."""
        micro_batches = self.batcher.split_step(self.job.order.get_step_indices(step))
        sizes = [self.batcher.shape(indices).tokens / self.plan.typical_tokens for indices in micro_batches]
        replicas = self.plan.plan.replicas
        return [max(sizes[start : start + replicas]) for start in range(0, len(sizes), replicas)]


@dataclass
class _SentCall:
    """A call whose outcome some stages have yet to report."""

    outcome: Future[Any]
    results: dict[int, Any] = field(default_factory=dict)
    has_failed: bool = False


class SharedPipeline:
    """Runs the steps and the other calls of several trials on one set of stages, until it is closed or fails.

    After a failure, every call raises `StageLostError`. That is a `SharingError` if new stages might fail alike.
    """

    def __init__(self, pipeline: SharablePipeline, plan: SharedPlan) -> None:
        self.devices = pipeline.devices
        self.failure: StageLostError | None = None
        self._pipeline = pipeline
        self._workers = plan.plans[0].plan.workers
        self._schedule = CombinedSchedule(plan.placement, plan.limits, self._take_step)
        longest_pass = max(load.backward_seconds for trial in plan.plans for load in trial.loads)
        self._part_seconds = max(PART_SECONDS, longest_pass)
        self._numbers = itertools.count()

        # The trials' threads use these, under the lock.
        self._lock = threading.Lock()
        self._has_request = threading.Event()
        self._unsettled: set[Future[Any]] = set()
        self._stretches: dict[int, _StretchRequest] = {}
        """By trial, in the order in which they get their turns."""
        self._driver_calls: deque[tuple[Callable[[SharablePipeline], Any], Future[Any]]] = deque()
        self._local_calls: list[Call] = []
        self._exclusive_calls: deque[Call] = deque()
        self._sent_calls: dict[int, _SentCall] = {}
        self._progress: dict[int, list[StageProgress]] = {}

        self._unsent: list[Instruction | Call] = []
        self._part_ends: deque[int] = deque()
        """The numbers of the calls that end the parts that no stage has finished."""
        self._thread = threading.Thread(target=self._serve, name="raypipe-shared", daemon=True)
        self._thread.start()

    # From the trials' threads

    def new_trial(self) -> int:
        """Return a number that stands for one trial on these stages."""
        return next(self._numbers)

    def preload(self, job: Job, plan: Plan) -> None:
        """Have the stages read the frozen weights while the trials get ready. An error is left for those to meet."""
        trial = self.new_trial()
        self.call(methodcaller("add_trial", trial, job, plan))
        self.call(methodcaller("remove_trial", trial))

    def submit(self, function: Callable[[SharablePipeline], Any]) -> Future[Any]:
        """Have `function` called on the pipeline itself."""
        with self._lock:
            outcome: Future[Any] = self._track(Future())
            self._driver_calls.append((function, outcome))
        return outcome

    def call(self, function: Callable[[SharedStage], Any], is_exclusive: bool = False) -> Future[list[Any]]:
        """Have every stage call `function` between two instructions.

        One that `is_exclusive` waits until no step is under way, and so may use the links and the activations' memory.
        """
        with self._lock:
            outcome: Future[list[Any]] = self._track(Future())
            (self._exclusive_calls if is_exclusive else self._local_calls).append(self._make_call(function, outcome))
        return outcome

    def withdraw(self, outcome: Future[Any]) -> None:
        """Drop the exclusive call that has this outcome, unless the stages have been sent it."""
        with self._lock:
            for call in list(self._exclusive_calls):
                if call.number is not None and self._sent_calls[call.number].outcome is outcome:
                    self._exclusive_calls.remove(call)
                    self._settle(self._sent_calls.pop(call.number).outcome)

    def train(self, trial: int, steps: range, job: Job, plan: TrialPlan) -> Future[Any]:
        """Have a trial's steps join the program."""
        stretch = _StretchRequest(steps, job, plan, job.make_batcher(plan.plan.agg * plan.plan.replicas))
        with self._lock:
            self._stretches = {trial: stretch} | self._stretches
            return self._track(stretch.outcome)

    def hold_steps(self, trial: int) -> int | None:
        """Begin no further step of a trial, and return the last that has begun. Return None if it is not training."""
        with self._lock:
            stretch = self._stretches.get(trial)
            if stretch is None:
                return None
            stretch.is_held = True
            return stretch.last_begun

    def release_steps(self, trial: int, last_step: float) -> None:
        """Let a trial's steps begin again, up to `last_step`."""
        with self._lock:
            if trial in self._stretches:
                self._stretches[trial].is_held = False
                self._stretches[trial].last_allowed = last_step
        self._has_request.set()

    def pop_progress(self, trial: int) -> list[StageProgress]:
        """Return what each stage has done for a trial since the last call."""
        with self._lock:
            return self._progress.pop(trial, [])

    def stop(self, failure: StageLostError) -> None:
        """Fail all calls, now and later. The stages are left as they are."""
        with self._lock:
            self.failure = self.failure or failure
            for outcome in list(self._unsettled):
                self._settle(outcome, error=self.failure)
        self._has_request.set()

    def join(self) -> None:
        """After `stop`, wait for the thread. It may be in a call to the stages until those have been ended."""
        self._thread.join()

    def _track(self, outcome: Future[T]) -> Future[T]:
        self._unsettled.add(outcome)
        if self.failure is not None:
            self._settle(outcome, error=self.failure)
        self._has_request.set()
        return outcome

    def _settle(self, outcome: Future[Any], result: Any = None, error: Exception | None = None) -> None:
        if outcome not in self._unsettled:
            return
        self._unsettled.remove(outcome)
        if error is None:
            outcome.set_result(result)
        else:
            outcome.set_exception(error)

    def _make_call(self, function: Callable[[SharedStage], Any], outcome: Future[Any]) -> Call:
        number = next(self._numbers)
        self._sent_calls[number] = _SentCall(outcome)
        return Call(function, number)

    # The pipeline's own thread

    def _serve(self) -> None:
        last_event = time.monotonic()
        try:
            while self.failure is None:
                if self._has_request.is_set():
                    last_event = time.monotonic()
                    self._has_request.clear()
                while self._driver_calls:
                    self._run_and_settle(*self._driver_calls.popleft())
                if self._exchange():
                    last_event = time.monotonic()
                quiet_seconds = time.monotonic() - last_event
                self._has_request.wait(min(max(_MIN_POLL_SECONDS, quiet_seconds / 3), _MAX_POLL_SECONDS))
        except Exception as error:
            is_lost = isinstance(error, StageLostError) and not isinstance(error, StageMemoryError)
            self.stop(StageLostError(str(error)) if is_lost else SharingError(str(error)))

    def _run_and_settle(self, function: Callable[[SharablePipeline], Any], outcome: Future[Any]) -> None:
        """Give one trial the result or the error of `function`. The loss of a stage concerns all trials."""
        result, error = None, None
        try:
            result = function(self._pipeline)
        except StageLostError:
            raise
        except Exception as raised:
            error = raised
        with self._lock:
            self._settle(outcome, result, error)

    def _exchange(self) -> bool:
        """Send the stages more work, and take in their progress. Return whether it is worth asking again soon."""
        with self._lock:
            self._write_program()
            items, self._unsent = self._unsent, []
            calls, self._local_calls = self._local_calls, []
        progress = self._pipeline.run_on_shared(methodcaller("exchange", items, calls))

        parts_ahead = len(self._part_ends)
        with self._lock:
            for worker, report in enumerate(progress):
                self._note_progress(worker, report)
            answered = [number for number, call in self._sent_calls.items() if len(call.results) == self._workers]
            ended = {number: self._sent_calls.pop(number) for number in answered}
        for number, call in ended.items():
            self._run_and_settle(partial(self._collect_results, number, call), call.outcome)
        return bool(ended) or len(self._part_ends) < parts_ahead - _PARTS_AHEAD // 2

    def _collect_results(self, number: int, call: _SentCall, pipeline: SharablePipeline) -> list[Any]:
        if call.has_failed:
            pipeline.run_on_shared(methodcaller("raise_failure", number))
        return [call.results[worker] for worker in range(self._workers)]

    def _note_progress(self, worker: int, report: SharedProgress) -> None:
        while self._part_ends and self._part_ends[0] in report.results:
            self._part_ends.popleft()
        for number, result in report.results.items():
            if number in self._sent_calls:
                self._sent_calls[number].results[worker] = result
                self._sent_calls[number].has_failed |= number in report.failed_calls
        for trial in report.failed_trials:
            if trial in self._stretches:
                self._stretches[trial].last_allowed = 0
        for trial, latest in report.trials.items():
            earlier = self._progress.setdefault(trial, [StageProgress([], 0)] * self._workers)
            earlier[worker] = latest._replace(reports=earlier[worker].reports + latest.reports)

    def _write_program(self) -> None:
        """Write parts of the program until the stages have enough ahead of them, or there is nothing more to do."""
        while len(self._part_ends) < _PARTS_AHEAD:
            count_before = len(self._unsent)
            part = self._schedule.write_part(self._part_seconds)
            self._unsent += part
            self._end_stretches()
            while self._exclusive_calls and not self._schedule.open_trials:
                self._unsent.append(self._exclusive_calls.popleft())
            if len(self._unsent) == count_before:
                return
            self._part_ends.append(next(self._numbers))
            self._unsent.append(Call(_do_nothing, self._part_ends[-1]))

    def _take_step(self, index: int, waiting: Collection[Hashable]) -> TrialStep | None:
        """Begin the next step of the trial whose turn it is, unless the pipeline is to drain."""
        if self._exclusive_calls:
            return None
        for trial, stretch in self._stretches.items():
            step = stretch.next_step
            if step is None or stretch.is_held or trial in waiting:
                continue
            if step == stretch.steps.start:
                self._unsent.append(Call(methodcaller("begin_stretch", trial, stretch.steps)))
            self._unsent.append(Call(methodcaller("begin_step", trial, index)))
            stretch.last_begun = step
            self._stretches[trial] = self._stretches.pop(trial)
            return TrialStep(trial, stretch.plan, stretch.measure_micro_batches(step))
        return None

    def _end_stretches(self) -> None:
        for trial, stretch in list(self._stretches.items()):
            if stretch.next_step is not None or trial in self._schedule.open_trials:
                continue
            del self._stretches[trial]
            if stretch.last_begun:
                self._unsent.append(self._make_call(methodcaller("end_stretch", trial), stretch.outcome))
            else:
                self._settle(stretch.outcome)


def _do_nothing(stage: SharedStage) -> None:
    pass
