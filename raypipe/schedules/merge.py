"""Interleaving the passes of segments that share a stage, by playing the step through on counted costs."""

from collections import deque
from typing import NamedTuple

from raypipe.plan import Plan
from raypipe.program import Instruction, Op, Parcel

_INSTANT = 1e-6  # of the model's work. Nothing takes no time, so that times alone order what depends on what.


class Timed(NamedTuple):
    instruction: Instruction
    start: float
    end: float


def merge(lanes: list[list[Instruction]], plan: Plan, closing: list[Instruction]) -> list[Timed]:
    """Time every instruction. Each lane keeps its order, and `closing` follows all of them.

    A free stage takes whatever can start first. Of several it takes a backward pass, which frees memory, and then the
    earliest segment's, which feeds the other stages.
    """
    total = sum(segment.work for segment in plan.segments) or 1.0
    free = [0.0] * plan.stages
    ready: dict[Parcel, float] = {}
    timeline: list[Timed] = []

    def start_of(instruction: Instruction) -> float:
        return max([free[instruction.stage], *(ready[parcel] for parcel in instruction.takes)])

    def place(instruction: Instruction) -> None:
        work = 0.0 if instruction.segment is None else plan.segments[instruction.segment].work / total
        start = start_of(instruction)
        end = start + _INSTANT + work * {Op.FORWARD: 1, Op.BACKWARD: 2}.get(instruction.op, 0)
        free[instruction.stage] = end
        ready.update(dict.fromkeys(instruction.gives, end))
        timeline.append(Timed(instruction, start, end))

    queues = [deque(lane) for lane in lanes]
    while any(queues):
        possible = [queue for queue in queues if queue and all(parcel in ready for parcel in queue[0].takes)]
        if not possible:
            waiting = ", ".join(str(queue[0]) for queue in queues if queue)
            raise ValueError(f"The passes of schedule {plan.schedule} wait for each other: {waiting}")
        place(min(possible, key=lambda queue: (start_of(queue[0]), queue[0].op is Op.FORWARD)).popleft())
    for instruction in closing:
        place(instruction)
    return timeline
