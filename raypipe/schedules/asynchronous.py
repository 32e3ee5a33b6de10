"""The schedule of the asynchronous algorithms: 1F1B that never flushes the pipeline.

Time is divided into beats. Of S segments, segment s runs the forward pass of slot i at beat 2i + s. It runs the
backward pass at beat 2i + 2S - 1 - s, just after the forward pass of slot i + S - 1 - s. The last segment runs both
passes in one beat. With `agg=2`, where U is a segment's optimizer step:

    beat       0      1      2      3      4      5      6      7      8      9
    segment 0  F0            F1            F2     B0     F3     B1U    F4     B2
    segment 1         F0            F1     B0     F2     B1U    F3     B2     F4
    segment 2                F0B0          F1B1U         F2B2          F3B3U

No work depends on another segment's work of the same beat. The beats only fix the order within each stage: at run
time, a stage waits for nothing but its messages.
"""

from collections.abc import Iterator
from typing import NamedTuple

from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Op


class SlotOp(NamedTuple):
    """One operation of one segment on one slot. A negative slot belongs to an earlier round."""

    op: Op
    segment: int
    slot: int


def iter_beats(plan: Plan) -> Iterator[list[SlotOp]]:
    """Yield the operations of each beat in one round."""
    last = len(plan.segments) - 1
    for beat in range(2 * plan.agg):
        operations = []
        for segment in range(beat % 2, last + 1, 2):
            slot = (beat - segment) // 2
            operations.append(SlotOp(Op.FORWARD, segment, slot))
            if segment == last:
                operations += _list_backward_ops(plan, segment, slot)
        for segment in reversed(range(1 - beat % 2, last, 2)):
            slot = (beat - 2 * last - 1 + segment) // 2
            operations += _list_backward_ops(plan, segment, slot)
        yield operations


def _list_backward_ops(plan: Plan, segment: int, slot: int) -> list[SlotOp]:
    """Return the backward pass of a slot, followed by the optimizer step if the slot is the last of its step."""
    # The gradients of the inputs leave before those of the weights are computed, which gives the pipeline slack.
    ops = [Op.BACKWARD, Op.WEIGHT_GRADS]
    if (slot + 1) % plan.agg == 0:
        if plan.replicas > 1:
            ops += [Op.START_ALL_REDUCE, Op.WAIT_ALL_REDUCE]
        ops.append(Op.STEP)
    return [SlotOp(op, segment, slot) for op in ops]
