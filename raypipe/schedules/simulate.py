"""What a step costs: its duration, and each stage's idle time and peak of activations."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from raypipe.schedules.merge import TimedInstruction
from raypipe.schedules.program import Instruction, MessageKey


@dataclass(frozen=True)
class Simulation:
    timeline: list[TimedInstruction]
    seconds: float
    idle: tuple[float, ...]
    """Per stage, the share of `seconds` spent waiting."""
    peak_bytes: tuple[float, ...]


def simulate(
    instructions: Iterable[Instruction],
    stages: int,
    seconds: Callable[[Instruction], float],
    transit: Callable[[MessageKey, int, int], float] = lambda *_: 0.0,
    memory: Callable[[Instruction], tuple[float, float]] = lambda _: (0, 0),
) -> Simulation:
    """Play through a step's instructions, which are in running order and hold no transfers.

    `transit(parcel, sender, receiver)` is a parcel's time on its way, during which both stages work on. `memory` gives
    the most bytes that an instruction adds while it runs, and those that it has added at its end.
    """
    clock, busy, held, peak = ([0.0] * stages for _ in range(4))
    made: dict[MessageKey, tuple[int, float]] = {}
    link_free: dict[tuple[int, int], float] = {}
    timeline = []
    for instruction in instructions:
        stage = instruction.stage
        start = clock[stage]
        for parcel in instruction.inputs:
            sender, arrival = made.pop(parcel)
            if sender != stage:
                arrival = max(arrival, link_free.get((sender, stage), 0.0)) + transit(parcel, sender, stage)
                link_free[sender, stage] = arrival
            start = max(start, arrival)
        clock[stage] = end = start + seconds(instruction)
        busy[stage] += end - start
        for parcel in instruction.outputs:
            made[parcel] = stage, end
        during, after = memory(instruction)
        peak[stage] = max(peak[stage], held[stage] + during)
        held[stage] += after
        timeline.append(TimedInstruction(instruction, start, end))
    total = max(clock)
    return Simulation(timeline, total, tuple(1 - each / total if total else 0.0 for each in busy), tuple(peak))
