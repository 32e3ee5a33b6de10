"""Merges the passes of a stage's segments into one order, by playing a step through on counted costs."""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush

from raypipe.schedules.program import Instruction, ProgramError, TimedInstruction
from raypipe.schedules.synchronous import Priority


def merge_passes(
    instructions: list[Instruction],
    constraints: Iterable[tuple[int, int]],
    duration: Callable[[Instruction], float],
    priority: Callable[[Instruction], Priority],
) -> list[TimedInstruction]:
    """Give every instruction a start and an end, and return them in the order of their starts.

    An instruction can start once those that produce its inputs have ended. Each of `constraints` is a pair of indices
    into `instructions`, of which the first must also end before the second starts. A free stage never waits while one
    of its instructions can start, and takes the one with the lowest `priority`.
    """
    successors, unmet_counts = _build_dependency_graph(instructions, constraints)
    # Both kinds of heap hold indices into `instructions`: `ready` by priority, and `running` by the time of their end.
    ready: dict[int, list[tuple[Priority, int]]] = {instruction.stage: [] for instruction in instructions}
    running: list[tuple[float, int]] = []
    free_stages = set(ready)
    timeline: list[TimedInstruction] = []

    def mark_ready(index: int) -> None:
        instruction = instructions[index]
        heappush(ready[instruction.stage], (priority(instruction), index))

    def start_ready_instructions(now: float) -> None:
        for stage in sorted(free_stages):
            if ready[stage]:
                _, index = heappop(ready[stage])
                end = now + duration(instructions[index])
                timeline.append(TimedInstruction(instructions[index], now, end))
                heappush(running, (end, index))
                free_stages.remove(stage)

    def finish_instructions(now: float) -> None:
        while running and running[0][0] == now:
            _, index = heappop(running)
            free_stages.add(instructions[index].stage)
            for successor in successors[index]:
                unmet_counts[successor] -= 1
                if unmet_counts[successor] == 0:
                    mark_ready(successor)

    for index, unmet_count in enumerate(unmet_counts):
        if unmet_count == 0:
            mark_ready(index)
    start_ready_instructions(0.0)
    while running:
        next_end, _ = running[0]
        finish_instructions(next_end)
        start_ready_instructions(next_end)

    if len(timeline) < len(instructions):
        first_stuck = next(index for index, unmet_count in enumerate(unmet_counts) if unmet_count)
        raise ProgramError(f"The schedule's passes wait for each other, starting with {instructions[first_stuck]}")
    return timeline


def _build_dependency_graph(
    instructions: list[Instruction], constraints: Iterable[tuple[int, int]]
) -> tuple[list[list[int]], list[int]]:
    """Return, for each instruction, the indices of those that wait for it, and the number that it waits for."""
    producers = {}
    for index, instruction in enumerate(instructions):
        for key in instruction.outputs:
            producers[key] = index

    edges = list(constraints)
    for index, instruction in enumerate(instructions):
        for key in instruction.inputs:
            edges.append((producers[key], index))

    successors: list[list[int]] = [[] for _ in instructions]
    predecessor_counts = [0] * len(instructions)
    for before, after in edges:
        successors[before].append(after)
        predecessor_counts[after] += 1
    return successors, predecessor_counts
