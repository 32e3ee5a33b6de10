"""Zero-bubble schedules (Qi et al. 2024): no other stage waits for a weight gradient, so those fill the gaps.

With a segment for each stage this is ZB-H1, and with a V-shaped placement ZB-V. In both, a stage holds no more
micro-batches than the first stage does under 1F1B.
"""

from raypipe.schedules.base import PassOrder, at_most
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op

_URGENCY = {Op.FORWARD: 0, Op.BACKWARD: 1, Op.WEIGHT_GRADS: 2}


def orders(plan: Plan, segment: int) -> list[PassOrder]:
    segments = len(plan.segments)
    return [
        [(Op.WEIGHT_GRADS, micro) for micro in range(plan.agg)],
        *at_most(segments - segment, plan.agg, until=Op.BACKWARD),
        *at_most(segments, plan.agg, until=Op.WEIGHT_GRADS),
    ]


def rank(instruction: Instruction, stages: int) -> tuple[int, ...]:
    return _URGENCY[instruction.op], instruction.micro or 0, instruction.segment or 0
