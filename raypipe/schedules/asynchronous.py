"""The schedule of the asynchronous algorithms: 1F1B that never flushes.

Time goes in beats. Segment s takes slot i forward at beat 2i + s, and back at beat 2i + 2S - 1 - s, just after it has
taken slot i + S - 1 - s forward. Nothing depends on another segment's work of the same beat. The beats only fix each
stage's order: no stage waits for anything but its parcels.
"""

from collections.abc import Iterator

from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Op


def beats(plan: Plan) -> Iterator[list[tuple[Op, int, int]]]:
    """For each beat of one round, its (operation, segment, slot). Slots below zero belong to earlier rounds."""
    last = len(plan.segments) - 1

    def back(segment: int, slot: int) -> list[tuple[Op, int, int]]:
        # The gradients of the inputs leave before those of the weights are computed, which gives the pipeline slack.
        operations = [Op.BACKWARD, Op.WEIGHT_GRADS]
        if (slot + 1) % plan.agg == 0:
            operations += [Op.START_ALL_REDUCE, Op.WAIT_ALL_REDUCE, Op.STEP] if plan.replicas > 1 else [Op.STEP]
        return [(op, segment, slot) for op in operations]

    for beat in range(2 * plan.agg):
        work = []
        for segment in range(beat % 2, last + 1, 2):
            slot = (beat - segment) // 2
            work += [(Op.FORWARD, segment, slot), *(back(segment, slot) if segment == last else ())]
        for segment in reversed(range(1 - beat % 2, last, 2)):
            work += back(segment, (beat - 2 * last - 1 + segment) // 2)
        yield work
