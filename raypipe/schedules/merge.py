"""Putting each stage's passes in one order, by playing the step through on counted costs."""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import NamedTuple

from raypipe.schedules.check import ProgramError
from raypipe.schedules.program import Instruction


class TimedInstruction(NamedTuple):
    instruction: Instruction
    start: float
    end: float


def merge(
    instructions: list[Instruction],
    orders: Iterable[tuple[int, int]],
    duration: Callable[[Instruction], float],
    rank: Callable[[Instruction], tuple[int, ...]],
) -> list[TimedInstruction]:
    """Time every instruction, in the order of their starts. A free stage never waits if it has one that can start.

    An instruction follows those whose parcels it takes, and each of `orders` puts one position before another.
    """
    giver = {parcel: index for index, each in enumerate(instructions) for parcel in each.outputs}
    parcels = ((giver[parcel], index) for index, each in enumerate(instructions) for parcel in each.inputs)
    followers: list[list[int]] = [[] for _ in instructions]
    awaited = [0] * len(instructions)
    for before, after in (*orders, *parcels):
        followers[before].append(after)
        awaited[after] += 1

    ready: dict[int, list[tuple[tuple[int, ...], int]]] = {each.stage: [] for each in instructions}
    free, running, timeline = set(ready), list[tuple[float, int]](), list[TimedInstruction]()
    now, released = 0.0, [index for index, count in enumerate(awaited) if not count]
    while True:
        for index in released:
            heappush(ready[instructions[index].stage], (rank(instructions[index]), index))
        for stage in sorted(stage for stage in free if ready[stage]):
            _, index = heappop(ready[stage])
            timeline.append(TimedInstruction(instructions[index], now, now + duration(instructions[index])))
            heappush(running, (timeline[-1].end, index))
            free.remove(stage)
        if not running:
            break
        now, released = running[0][0], []
        while running and running[0][0] == now:
            _, index = heappop(running)
            free.add(instructions[index].stage)
            for follower in followers[index]:
                awaited[follower] -= 1
                if not awaited[follower]:
                    released.append(follower)
    if len(timeline) < len(instructions):
        stuck = next(each for each, count in zip(instructions, awaited, strict=True) if count)
        raise ProgramError(f"The schedule's passes wait for each other, starting with {stuck}")
    return timeline
