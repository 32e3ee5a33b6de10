"""Simulates a step, to predict its duration and each stage's idle time and peak of activations."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from raypipe.schedules.program import Instruction, MessageKey, TimedInstruction


@dataclass(frozen=True)
class Simulation:
    """The outcome of playing instructions through on predicted costs."""

    timeline: list[TimedInstruction]
    seconds: float
    """The time from the first start to the last end."""
    idle: tuple[float, ...]
    """For each stage, the fraction of `seconds` that it spends waiting."""
    peak_bytes: tuple[float, ...]
    """For each stage, the peak of the memory that the instructions allocate."""


def simulate(
    instructions: Iterable[Instruction],
    stages: int,
    seconds: Callable[[Instruction], float],
    transfer_seconds: Callable[[MessageKey, int, int], float] = lambda key, sender, receiver: 0.0,
    memory: Callable[[Instruction], tuple[float, float]] = lambda instruction: (0, 0),
) -> Simulation:
    """Play through `instructions`, which are in running order and include no sends or receives.

    `seconds(instruction)` is an instruction's duration. `transfer_seconds(key, sender, receiver)` is a message's time
    on its link, during which both stages go on working. `memory(instruction)` returns the bytes that an instruction
    adds at its peak, and the bytes that it has added when it ends.
    """
    clocks = [0.0] * stages
    busy_seconds = [0.0] * stages
    held_bytes = [0.0] * stages
    peak_bytes = [0.0] * stages
    producers: dict[MessageKey, TimedInstruction] = {}
    link_free_at: dict[tuple[int, int], float] = {}
    timeline = []

    for instruction in instructions:
        stage = instruction.stage
        start = clocks[stage]
        for key in instruction.inputs:
            producer = producers.pop(key)
            sender = producer.instruction.stage
            arrival = producer.end
            if sender != stage:
                # A link carries one message at a time.
                departure = max(producer.end, link_free_at.get((sender, stage), 0.0))
                arrival = departure + transfer_seconds(key, sender, stage)
                link_free_at[sender, stage] = arrival
            start = max(start, arrival)

        end = start + seconds(instruction)
        clocks[stage] = end
        busy_seconds[stage] += end - start
        timed = TimedInstruction(instruction, start, end)
        timeline.append(timed)
        for key in instruction.outputs:
            producers[key] = timed

        added_at_peak, added_at_end = memory(instruction)
        peak_bytes[stage] = max(peak_bytes[stage], held_bytes[stage] + added_at_peak)
        held_bytes[stage] += added_at_end

    total_seconds = max(clocks)
    idle = [0.0] * stages
    if total_seconds:
        idle = [1 - busy / total_seconds for busy in busy_seconds]
    return Simulation(timeline, total_seconds, tuple(idle), tuple(peak_bytes))
