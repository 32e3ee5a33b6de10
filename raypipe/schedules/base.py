"""What a schedule is."""

from collections.abc import Callable
from dataclasses import dataclass

from raypipe.plan import Plan
from raypipe.program import Op

Order = list[tuple[Op, int]]
"""The passes of one segment in one step, as (operation, micro-batch)."""


@dataclass(frozen=True)
class Schedule:
    order: Callable[[Plan, int], Order]
    """From the plan and a segment's index to that segment's passes."""
    pipelined: bool = True
    """Whether `alg: sync` may choose it."""


def alternate(slots: int, ahead: int) -> Order:
    """Run `ahead` forward passes, then one forward and one backward in turn, then the remaining backward passes."""
    ahead = min(ahead, slots)
    order = [(Op.FORWARD, micro) for micro in range(ahead)]
    for micro in range(slots):
        if micro + ahead < slots:
            order.append((Op.FORWARD, micro + ahead))
        order.append((Op.BACKWARD, micro))
    return order
