"""One stage of a pipeline that several trials share.

Each trial has a `Stage` of its own, with its adapters, optimizer and data. Those stages hold the same frozen weights,
and use the same links. The driver writes their combined program (schedules/combined.py), and hands it over in parts.
"""

import gc
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from raypipe.engine.batches import Batch
from raypipe.engine.executor import SkippedWorkError
from raypipe.engine.job import Job
from raypipe.engine.stage import Stage, StageProgress
from raypipe.engine.stage_weights import FrozenWeights
from raypipe.engine.step_meter import Period, record_event
from raypipe.errors import PeerLostError
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op
from raypipe.transports.base import StageCoroutine, Transport
from raypipe.transports.replica_groups import ReplicaGroup

_log = logging.getLogger(__name__)

_STAGE_FAULTS = (PeerLostError, torch.distributed.DistError, torch.AcceleratorError)
"""After these, no trial can go on: a link is broken, or the GPU's context is."""


class Call(NamedTuple):
    """A function for every stage to run. If it returns a generator, that is run to its end."""

    function: Callable[["SharedStage"], Any]
    number: int | None = None
    """The number under which its outcome is reported, if it is."""


class SharedProgress(NamedTuple):
    """What a shared stage has done since the driver last asked."""

    results: dict[int, Any]
    """What each call has returned, by its number."""
    failed_calls: list[int]
    """The calls that have raised an error. `raise_failure` raises it again."""
    failed_trials: list[int]
    """The trials whose steps are being skipped, after an error."""
    trials: dict[int, StageProgress]


@dataclass
class _Stretch:
    """A trial's stretch of steps."""

    batches: Iterator[Batch]
    begun: dict[int, Batch] = field(default_factory=dict)
    """The batches of the steps that have begun and not ended, by their index in the combined program."""
    error: Exception | None = None


class SharedStage:
    """Runs the combined program on one worker, and the trials' other calls between its instructions.

    One thread calls `work`. Another may call `exchange` and `call_on_trial` at any time.
    """

    def __init__(
        self, worker: int, stages: int, device: torch.device, transport: Transport, replica_group: ReplicaGroup | None
    ) -> None:
        self.trials: dict[int, Stage] = {}
        self._index = worker % stages
        self._device = device
        self._frozen_weights: FrozenWeights = {}
        self._make_stage = partial(
            Stage, worker=worker, device=device, transport=transport, replica_group=replica_group
        )
        self._has_replicas = replica_group is not None
        self._stretches: dict[int, _Stretch] = {}
        self._trial_of_step: dict[int, int] = {}

        self._changed = threading.Condition()
        self._program: deque[Instruction | Call] = deque()
        self._local_calls: deque[Call] = deque()
        self._results: dict[int, Any] = {}
        self._errors: dict[int, Exception] = {}
        self._fault: BaseException | None = None

    # From the driver, in any thread

    def exchange(self, program: Sequence[Instruction | Call], calls: list[Call]) -> SharedProgress:
        """Add to the work, and return what has been done. Raise the error that has ended all work, if one has.

        `program` is the next part for all stages. `calls` use no link, and so need not wait for their turn.
        """
        with self._changed:
            if self._fault is not None:
                raise self._fault
            self._program += [item for item in program if isinstance(item, Call) or item.stage == self._index]
            self._local_calls += calls
            self._changed.notify()
            results, self._results = self._results, {}
            failed_calls = list(self._errors)
        failed_trials = [trial for trial, stretch in list(self._stretches.items()) if stretch.error is not None]
        progress = {trial: stage.progress() for trial, stage in list(self.trials.items())}
        return SharedProgress(results, failed_calls, failed_trials, progress)

    def raise_failure(self, number: int) -> None:
        """Raise the error of a call, if it had one on this stage."""
        with self._changed:
            error = self._errors.pop(number, None)
        if error is not None:
            raise error

    def call_on_trial(self, trial: int, function: Callable[[Stage], Any]) -> Any:
        """Return `function` of a trial's stage."""
        return function(self.trials[trial])

    # The stage's own thread

    def wait_for_work(self) -> None:
        """Return once `work` has something to do."""
        with self._changed:
            self._changed.wait_for(lambda: self._program or self._local_calls)

    def work(self) -> StageCoroutine:
        """Do all that has been handed over."""
        try:
            while self._local_calls or self._program:
                if self._local_calls:
                    if next(self._run_call(self._local_calls.popleft()), None) is not None:
                        raise RuntimeError("A call that was to use no link waits for a transfer")
                    continue
                item = self._program.popleft()
                yield from self._run_call(item) if isinstance(item, Call) else self._execute(item)
        except Exception as error:
            self._fault = error
            raise

    def add_trial(self, trial: int, job: Job, plan: Plan) -> None:
        """Build a trial's stage. Only frozen weights that no earlier trial has needed are read."""
        stage = self._make_stage(job, plan, frozen_weights=self._frozen_weights)
        stage.meter.on_work = partial(self._count_work, trial)
        self.trials[trial] = stage

    def remove_trial(self, trial: int) -> None:
        """Let go of a trial's stage. The frozen weights stay."""
        self.trials.pop(trial, None)
        gc.collect()  # a stage has reference cycles, and the next trial needs its memory

    def begin_stretch(self, trial: int, steps: range) -> None:
        """Prepare a trial for some of `steps`, from the first on."""
        self._stretches[trial] = _Stretch(self.trials[trial].begin_stretch(steps))

    def begin_step(self, trial: int, index: int) -> None:
        """Note that the instructions whose `step` is `index` are those of a trial's next step."""
        self._trial_of_step[index] = trial

    def end_stretch(self, trial: int) -> StageCoroutine:
        """End a trial's stretch. Return the error at which it failed on this stage, if it did."""
        stage = self.trials[trial]
        yield from stage.executor.outbox.finish()
        stretch = self._stretches.pop(trial)
        stage.end_stretch()
        return None if isinstance(stretch.error, SkippedWorkError) else stretch.error

    def _execute(self, instruction: Instruction) -> StageCoroutine:
        """Run one instruction. After an error a trial only keeps up its transfers, so that the others can go on."""
        index = instruction.step
        trial = self._trial_of_step[index]
        stretch = self._stretches[trial]
        executor = self.trials[trial].executor
        if stretch.error is None:
            try:
                if index not in stretch.begun:
                    stretch.begun[index] = next(stretch.batches)
                yield from executor.execute(instruction, stretch.begun[index])
            except Exception as error:
                # A transfer may have failed halfway, and an all-reduce can't be skipped.
                if isinstance(error, _STAGE_FAULTS) or instruction.peer is not None or self._has_replicas:
                    raise
                _log.exception("A trial has failed at %s", instruction)
                stretch.error = error
        if stretch.error is not None:
            yield from executor.skip(instruction)
        if instruction.op is Op.STEP:
            stretch.begun.pop(index, None)
            del self._trial_of_step[index]

    def _run_call(self, call: Call) -> StageCoroutine:
        """Run a call, and keep its outcome. An error within a generator leaves the links in an unknown state."""
        start = record_event(self._device)
        try:
            outcome = call.function(self)
        except Exception as error:
            if isinstance(error, _STAGE_FAULTS) or call.number is None:
                raise
            outcome = error
        if isinstance(outcome, Generator):
            outcome = yield from outcome
        self._count_work(None, Period(start, record_event(self._device)))

        if call.number is not None:
            with self._changed:
                if isinstance(outcome, Exception):
                    self._errors[call.number] = outcome
                    outcome = None
                self._results[call.number] = outcome

    def _count_work(self, trial: int | None, period: Period) -> None:
        """Tell the trials that are training, other than `trial`, that the stage was not idle in this period."""
        for other in self._stretches:
            if other != trial:
                self.trials[other].meter.add_other_work(period)
