"""What a schedule is."""

from collections.abc import Callable
from dataclasses import dataclass

from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op

PassOrder = list[tuple[Op, int]]
"""Passes of one segment that must run one after the other, as (operation, micro-batch)."""

Rank = Callable[[Instruction, int], tuple[int, ...]]
"""From a pass and the number of stages to its place in line. A free stage takes the lowest that can start."""


def backward_first(instruction: Instruction, stages: int) -> tuple[int, ...]:
    """A backward pass frees memory, and the earliest segment feeds the other stages."""
    return instruction.op is Op.FORWARD, instruction.segment or 0


@dataclass(frozen=True)
class Schedule:
    orders: Callable[[Plan, int], list[PassOrder]]
    """From the plan and a segment's index to what that segment must keep to in a step.

    It goes without saying that each kind of pass takes the micro-batches in turn, and that a micro-batch goes forward
    before it goes back. A backward pass is split if its WEIGHTS pass is named.
    """
    rank: Rank = backward_first
    placements: tuple[str, ...] = ("straight", "loop")
    """The families in `planner.placements` to try it with. It runs with any placement."""
    pipelined: bool = True
    """Whether `alg: sync` may choose it."""


def alternate(slots: int, ahead: int) -> PassOrder:
    """Run `ahead` forward passes, then one forward and one backward in turn, then the remaining backward passes."""
    ahead = min(ahead, slots)
    order = [(Op.FORWARD, micro) for micro in range(ahead)]
    for micro in range(slots):
        if micro + ahead < slots:
            order.append((Op.FORWARD, micro + ahead))
        order.append((Op.BACKWARD, micro))
    return order


def at_most(count: int, slots: int, until: Op) -> list[PassOrder]:
    """Let no more than `count` micro-batches be between their forward pass and their pass `until`."""
    return [[(until, micro), (Op.FORWARD, micro + count)] for micro in range(slots - count)]
