"""What a program costs: its duration, and each stage's idle time and peak of activations."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raypipe.program import Instruction, Op, Parcel, Program
from raypipe.schedules.check import ProgramError


@dataclass(frozen=True)
class Simulation:
    seconds: float
    idle: tuple[float, ...]
    """Per stage, the share of `seconds` spent waiting."""
    peak_activations: tuple[int, ...]


def simulate(program: Program, seconds: Callable[[Instruction], float], kept: Sequence[int]) -> Simulation:
    """Play `program` through once.

    `seconds` gives an instruction's time on its stage. For a send it gives the time in transit, during which the
    stage works on. `kept[segment]` is the memory held from a forward pass until its backward pass.
    """
    queues = [deque(each for each in stage if each.op is not Op.RECEIVE) for stage in program.stages]
    clock, busy = [0.0] * len(queues), [0.0] * len(queues)
    held, peak = [0] * len(queues), [0] * len(queues)
    ready: dict[tuple[int, Parcel], float] = {}

    def advance(stage: int) -> bool:
        queue, before = queues[stage], len(queues[stage])
        while queue and all((stage, parcel) in ready for parcel in queue[0].takes):
            instruction = queue.popleft()
            start = max([clock[stage], *(ready[stage, parcel] for parcel in instruction.takes)])
            duration = seconds(instruction)
            if instruction.peer is not None:
                ready[instruction.peer, instruction.takes[0]] = start + duration
                continue
            clock[stage] = start + duration
            busy[stage] += duration
            ready.update({(stage, parcel): clock[stage] for parcel in instruction.gives})
            if instruction.segment is not None:
                held[stage] += kept[instruction.segment] * (1 if instruction.op is Op.FORWARD else -1)
                peak[stage] = max(peak[stage], held[stage])
        return len(queue) < before

    while any(queues):
        moved = [advance(stage) for stage in range(len(queues))]
        if not any(moved):
            raise ProgramError("The program does not run to its end")
    total = max(clock)
    return Simulation(total, tuple(1 - each / total if total else 0.0 for each in busy), tuple(peak))
