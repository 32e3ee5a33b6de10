"""The synchronous schedules, which empty the pipeline before every optimizer step.

A schedule only says which passes of a segment must come before which. `build.py` works out the rest.

In the timelines, time runs to the right. F1 is the forward pass of micro-batch 1, and B1--- its backward pass, which
takes twice as long. A split backward pass is B1, for the gradients of the inputs, and W1, for those of the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op

PassOrder = list[tuple[Op, int]]
"""Passes of one segment, as (operation, micro-batch), that must run in this order. Others may come between them."""

Priority = tuple[int, ...]
"""A sort key for passes. Of those that can start, a free stage takes the one with the lowest key."""


def backward_first(instruction: Instruction, stages: int) -> Priority:
    """Prefer a backward pass, which frees memory, and then the earliest segment, which feeds the other stages."""
    return instruction.op is Op.FORWARD, instruction.segment or 0


@dataclass(frozen=True)
class Schedule:
    """The rules by which a stage orders its passes within a step."""

    orders: Callable[[Plan, int], list[PassOrder]]
    """Given the plan and a segment's index, returns the orders that the segment must keep to.

    Two rules always hold, and need not be listed: each operation takes the micro-batches in turn, and a micro-batch
    goes forward before it goes back. A backward pass is split if an order names its WEIGHT_GRADS pass.
    """
    priority: Callable[[Instruction, int], Priority] = backward_first
    """Given a pass and the number of stages, returns the key that decides what the orders leave open."""
    placements: tuple[str, ...] = ("straight", "loop")
    """The families in `planner.placements` that the planner tries. The schedule itself runs with any placement."""
    pipelined: bool = True
    """Whether stages work at the same time. `alg=sync` chooses only among such schedules."""


def sequential(plan: Plan, segment: int) -> list[PassOrder]:
    """Run one micro-batch at a time, so that only one stage ever works. This is the baseline.

    stage 0  F0 .  .  .  .  .  .  B0--- F1 .  .  .  .  .  .  B1---
    stage 1  .  F0 .  .  .  B0--- .  .  .  F1 .  .  .  B1--- .  .
    stage 2  .  .  F0 B0--- .  .  .  .  .  .  F1 B1--- .  .  .  .
    """
    return [_alternate_passes(plan.agg, warmup=0)]


def gpipe(plan: Plan, segment: int) -> list[PassOrder]:
    """Run all forward passes, then all backward passes (GPipe, Huang et al. 2019).

    stage 0  F0 F1 F2 F3 .  .  .  .  .  .  B0--- B1--- B2--- B3---
    stage 1  .  F0 F1 F2 F3 .  .  .  B0--- B1--- B2--- B3--- .  .
    stage 2  .  .  F0 F1 F2 F3 B0--- B1--- B2--- B3--- .  .  .  .
    """
    return [_alternate_passes(plan.agg, warmup=plan.agg)]


def one_f_one_b(plan: Plan, segment: int) -> list[PassOrder]:
    """After a warm-up, run one forward and one backward pass in turn (1F1B, Narayanan et al. 2021).

    It is as fast as GPipe, with a bounded number of micro-batches in flight.

    stage 0  F0 F1 F2 .  .  .  .  B0--- F3 B1--- .  B2--- .  B3---
    stage 1  .  F0 F1 .  .  B0--- F2 B1--- F3 B2--- .  B3--- .  .
    stage 2  .  .  F0 B0--- F1 B1--- F2 B2--- F3 B3--- .  .  .  .
    """
    placement = plan.placement
    if all(stage == placement[segment] for stage in placement[segment + 1 :]):
        warmup = 0
    elif len(plan.segments) == plan.stages:
        warmup = plan.depth(segment)
    else:
        # A stage with several segments may be busy with another one when a micro-batch arrives. Twice as many
        # micro-batches in flight cover that wait.
        warmup = 2 * plan.depth(segment)
    return [_alternate_passes(plan.agg, warmup)]


def interleaved(plan: Plan, segment: int) -> list[PassOrder]:
    """Run 1F1B with several segments on each stage, so that the pipeline fills sooner (Narayanan et al. 2021).

    Lower case marks a stage's second segment.

    stage 0  F0 F1 f0 f1 F2 F3 b0--- f2 f3 .  b1--- .  B0--- B1--- b2--- .  b3--- B2--- B3---
    stage 1  .  F0 F1 f0 b0--- f1 F2 F3 b1--- f2 B0--- B1--- b2--- f3 b3--- B2--- B3--- .  .
    """
    return _limit_in_flight(plan.agg, limit=2 * plan.depth(segment) + 1, until=Op.BACKWARD)


def interleaved_priority(instruction: Instruction, stages: int) -> Priority:
    """Prefer forward passes, and move the micro-batches through the segments in groups of `stages`."""
    group = (instruction.micro or 0) // stages
    segment = instruction.segment or 0
    if instruction.op is Op.FORWARD:
        return 0, group, segment
    return 1, group, -segment


def zero_bubble(plan: Plan, segment: int) -> list[PassOrder]:
    """Split every backward pass, and fill the gaps with weight gradients, for which no other stage waits.

    With one segment on each stage this is ZB-H1 of Qi et al. 2024, and with a V-shaped placement it is ZB-V. In both,
    a stage holds no more micro-batches than the first stage does under 1F1B.

    stage 0  F0 F1 F2 .  .  B0 W0 F3 B1 W1 B2 W2 B3 W3
    stage 1  .  F0 F1 .  B0 F2 B1 W0 F3 B2 W1 B3 W2 W3
    stage 2  .  .  F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3
    """
    segments = len(plan.segments)
    return [
        [(Op.WEIGHT_GRADS, micro) for micro in range(plan.agg)],
        *_limit_in_flight(plan.agg, limit=segments - segment, until=Op.BACKWARD),
        *_limit_in_flight(plan.agg, limit=segments, until=Op.WEIGHT_GRADS),
    ]


_ZERO_BUBBLE_RANKS = {Op.FORWARD: 0, Op.BACKWARD: 1, Op.WEIGHT_GRADS: 2}


def zero_bubble_priority(instruction: Instruction, stages: int) -> Priority:
    """Prefer a forward pass, then a backward pass. Weight gradients run when nothing else can."""
    return _ZERO_BUBBLE_RANKS[instruction.op], instruction.micro or 0, instruction.segment or 0


SCHEDULES: dict[str, Schedule] = {
    "seq": Schedule(sequential, pipelined=False),
    "1f1b": Schedule(one_f_one_b),
    "gpipe": Schedule(gpipe),
    "interleaved": Schedule(interleaved, interleaved_priority, placements=("rounds",)),
    "zero_bubble": Schedule(zero_bubble, zero_bubble_priority, placements=("straight", "loop", "v", "rounds", "mixed")),
}
"""The schedules by their `alg` name. Of two that are equally fast, `alg=sync` prefers the earlier."""


def _alternate_passes(agg: int, warmup: int) -> PassOrder:
    """Return `warmup` forward passes, then a forward and a backward pass in turn, then the last backward passes."""
    warmup = min(warmup, agg)
    order = [(Op.FORWARD, micro) for micro in range(warmup)]
    for micro in range(agg):
        if micro + warmup < agg:
            order.append((Op.FORWARD, micro + warmup))
        order.append((Op.BACKWARD, micro))
    return order


def _limit_in_flight(agg: int, limit: int, until: Op) -> list[PassOrder]:
    """Return orders that keep at most `limit` micro-batches between their forward pass and their `until` pass."""
    return [[(until, micro), (Op.FORWARD, micro + limit)] for micro in range(agg - limit)]
