"""The schedule of several trials that share one pipeline.

The trials take turns to put a step's micro-batches into the pipeline, which is never flushed. A trial's next step waits
for its update, as it does alone, and the other trials work meanwhile. With two micro-batches in a step, and trial B in
lower case:

    stage 0  F0 F1 f0 .  B0--- f1 .  B1--- U F0 b0--- F1 b1--- u f0
    stage 1  .  F0 B0--- F1 B1--- f0 b0--- f1 b1--- U F0 B0--- F1

Trials come and go, and micro-batches differ in size, so the program has no round that repeats. It is written a part at
a time, by playing it through on predicted costs. All stages' instructions are parts of one global sequence, as in
`build.py`, and each part passes the checker before it is handed out.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from heapq import heappop, heappush
from typing import NamedTuple

from raypipe.schedules.build import build_training_timeline, make_transfer
from raypipe.schedules.check import ProgramChecker
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, MessageKey, Op, ProgramError


class SegmentLoad(NamedTuple):
    """What a micro-batch of typical size costs in one segment."""

    forward_seconds: float
    backward_seconds: float
    held_bytes: float
    """The memory that it holds from its forward pass to its backward pass."""


class SegmentLimit(NamedTuple):
    """How many micro-batches may be between their forward and backward passes in one segment. One always may."""

    micro_batches: int
    max_bytes: float
    """The most that they may hold."""


@dataclass(frozen=True)
class TrialPlan:
    """One trial's plan on the shared stages, with its predicted costs."""

    plan: Plan
    loads: tuple[SegmentLoad, ...]
    """The load on each segment."""
    update_seconds: tuple[float, ...]
    """The duration of the optimizer step on each stage."""
    typical_tokens: int
    """The tokens in a micro-batch of typical size."""

    @cached_property
    def instructions(self) -> list[Instruction]:
        """The work of one step. Other trials fill its bubbles, so no backward pass is split for that."""
        return [timed.instruction for timed in build_training_timeline(replace(self.plan, schedule="1f1b"))]


class TrialStep(NamedTuple):
    """One step of one trial."""

    trial: Hashable
    plan: TrialPlan
    sizes: Sequence[float]
    """The size of each micro-batch, relative to a typical one. A short batch has fewer than `agg`."""

    def compute_seconds(self, instruction: Instruction) -> float:
        """Return the predicted duration of one of the step's instructions."""
        if instruction.op is Op.STEP:
            return self.plan.update_seconds[instruction.stage]
        if instruction.op not in (Op.FORWARD, Op.BACKWARD):
            return 0.0
        load = self.plan.loads[instruction.segment or 0]
        seconds = load.forward_seconds if instruction.op is Op.FORWARD else load.backward_seconds
        return seconds * self.sizes[instruction.micro or 0]

    def compute_held_bytes(self, instruction: Instruction) -> int:
        """Return the bytes that a forward pass takes and its backward pass frees."""
        return round(self.plan.loads[instruction.segment or 0].held_bytes * self.sizes[instruction.micro or 0])


StepSource = Callable[[int, Collection[Hashable]], TrialStep | None]
"""Gives the next step to begin, if there is one.

It is told the index that the step's instructions will have as their `step`, and which trials can't begin one now.
"""


@dataclass
class _OpenStep:
    """A step of which some instructions have yet to end."""

    step: TrialStep
    endings: list[deque[Instruction]]
    """For each stage, the instructions that follow its passes, up to its optimizer step."""
    passes_left: list[int]
    """For each stage, the forward and backward passes that have yet to end."""
    consumers: dict[MessageKey, int] = field(default_factory=dict)
    """The stage that takes each message."""
    updates_due_at: float = math.inf
    """Once the gradient norm is known, the index of the first step whose forward passes follow this one's updates."""


class CombinedSchedule:
    """Writes the program of the shared stages. In its instructions, `step` counts the steps of all trials together.

    Args:
        placement: The stage of each segment, which all trials have in common.
        limits: How far each segment may run ahead.
        source: Where the steps come from.
    """

    def __init__(self, placement: Sequence[int], limits: Sequence[SegmentLimit], source: StepSource) -> None:
        self.seconds = 0.0
        """The predicted time up to which the program has been written."""
        self._placement = placement
        self._limits = limits
        self._source = source
        self._stages = max(placement) + 1
        self._checker = ProgramChecker(self._stages)

        self._open_steps: dict[int, _OpenStep] = {}
        self._next_index = 0
        # Every segment takes the micro-batches in the order in which they entered the pipeline.
        self._forwards: list[deque[Instruction]] = [deque() for _ in placement]
        self._backwards: list[deque[Instruction]] = [deque() for _ in placement]
        self._held_bytes: list[deque[int]] = [deque() for _ in placement]
        self._messages: set[MessageKey] = set()
        self._running: list[tuple[float, int, Instruction]] = []
        """A heap of the end time, the stage and the instruction of each stage that is busy."""

    @property
    def open_trials(self) -> set[Hashable]:
        """The trials that have a step whose instructions are not all written."""
        return {open_step.step.trial for open_step in self._open_steps.values()}

    def write_part(self, seconds: float) -> list[Instruction]:
        """Return the instructions of the next `seconds`, in their global order. With none, the pipeline is empty."""
        part: list[Instruction] = []
        deadline = self.seconds + seconds
        while True:
            self._start_instructions(part)
            if not self._running or (part and self.seconds >= deadline):
                break
            self._finish_instructions(part)

        self._checker.check_part([[item for item in part if item.stage == stage] for stage in range(self._stages)])
        if not self._running:
            self._checker.check_end()
            if self._open_steps:
                raise ProgramError(f"The passes of steps {list(self._open_steps)} wait for each other")
        return part

    def _start_instructions(self, part: list[Instruction]) -> None:
        busy_stages = {stage for _, stage, _ in self._running}
        if self._placement[0] not in busy_stages and not self._forwards[0]:
            self._begin_step()
        for stage in range(self._stages):
            queue = None if stage in busy_stages else self._choose_queue(stage)
            if queue is None:
                continue
            instruction = queue.popleft()
            step = self._open_steps[instruction.step].step
            if instruction.op is Op.FORWARD:
                self._held_bytes[instruction.segment or 0].append(step.compute_held_bytes(instruction))
            self._messages.difference_update(instruction.inputs)
            heappush(self._running, (self.seconds + step.compute_seconds(instruction), stage, instruction))
            part.append(instruction)

    def _begin_step(self) -> None:
        """Take a step from the source, and queue its instructions."""
        waiting = {other.step.trial for other in self._open_steps.values() if other.updates_due_at == math.inf}
        step = self._source(self._next_index, waiting)
        if step is None:
            return
        open_step = _OpenStep(step, [deque() for _ in range(self._stages)], [0] * self._stages)
        for unnumbered in step.plan.instructions:
            if unnumbered.micro is not None and unnumbered.micro >= len(step.sizes):
                continue
            instruction = unnumbered.shifted(self._next_index)
            open_step.consumers.update(dict.fromkeys(instruction.inputs, instruction.stage))
            if instruction.op in (Op.FORWARD, Op.BACKWARD):
                queues = self._forwards if instruction.op is Op.FORWARD else self._backwards
                queues[instruction.segment or 0].append(instruction)
                open_step.passes_left[instruction.stage] += 1
            else:
                open_step.endings[instruction.stage].append(instruction)
        self._open_steps[self._next_index] = open_step
        self._next_index += 1

    def _choose_queue(self, stage: int) -> deque[Instruction] | None:
        """Return the queue whose first instruction a free stage is to run, or None if the stage has to wait.

        An optimizer step waits for a message from another stage, and that may be late. So it is put off until a forward
        pass is ready that was sent after that message, or until there is nothing else to do.
        """
        updates = []
        for open_step in self._open_steps.values():
            ending = open_step.endings[stage]
            if open_step.passes_left[stage] or not self._has_inputs(ending):
                continue
            if ending[0].op is not Op.STEP:
                return ending
            updates.append(open_step)

        segments = [segment for segment, holder in enumerate(self._placement) if holder == stage]
        for segment in reversed(segments):
            forwards = self._forwards[segment]
            if self._has_inputs(forwards) and self._has_room(segment, forwards[0]):
                due = [open_step for open_step in updates if open_step.updates_due_at <= forwards[0].step]
                return due[0].endings[stage] if due else forwards
        for segment in reversed(segments):
            if self._held_bytes[segment] and self._has_inputs(self._backwards[segment]):
                return self._backwards[segment]
        return updates[0].endings[stage] if updates else None

    def _has_inputs(self, queue: deque[Instruction]) -> bool:
        return bool(queue) and self._messages.issuperset(queue[0].inputs)

    def _has_room(self, segment: int, forward: Instruction) -> bool:
        held = self._held_bytes[segment]
        limit = self._limits[segment]
        total = sum(held) + self._open_steps[forward.step].step.compute_held_bytes(forward)
        return not held or (len(held) < limit.micro_batches and total <= limit.max_bytes)

    def _finish_instructions(self, part: list[Instruction]) -> None:
        """Go on to the time at which the next instructions end, and send their messages."""
        self.seconds = self._running[0][0]
        while self._running and self._running[0][0] == self.seconds:
            _, stage, instruction = heappop(self._running)
            open_step = self._open_steps[instruction.step]
            self._messages.update(instruction.outputs)
            for key in instruction.outputs:
                if open_step.consumers[key] != stage:
                    part += make_transfer(instruction, key, open_step.consumers[key])

            if instruction.op in (Op.FORWARD, Op.BACKWARD):
                open_step.passes_left[stage] -= 1
            if instruction.op is Op.BACKWARD:
                self._held_bytes[instruction.segment or 0].popleft()
            if instruction.op is Op.SUM_NORMS:
                open_step.updates_due_at = self._next_index
            is_running = any(other.step == instruction.step for _, _, other in self._running)
            if not is_running and not any(open_step.endings):
                del self._open_steps[instruction.step]
