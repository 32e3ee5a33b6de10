"""Families of placements, each with cuts to start the search from."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from raypipe.planner.balance import Balancer, Layout

_MOST_ROUNDS = 4

Family = Callable[[Balancer, int, int], Iterator[Layout]]
"""Given the number of stages, yields its layouts with a given number of segments."""


def _straight(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    if segments == stages:
        yield balancer.spread(range(stages))


def _loop(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """The last segment returns to the first stage, which keeps a tied embedding and head together."""
    if segments == stages + 1:
        yield from (balancer.spread([*range(stages), 0], fixed_last) for fixed_last in (True, False))


def _v(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """Down the stages and back up. Where the turn is one segment, it is the same layout with one cut less."""
    if segments > 1 and segments in (2 * stages, 2 * stages - 1):
        placement = [*range(stages), *reversed(range(segments - stages))]
        yield from (balancer.spread(placement, fixed_last) for fixed_last in (True, False))


def _rounds(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """Round the stages two or more times, and perhaps back to the first."""
    if segments >= 2 * stages and segments % stages <= 1:
        yield balancer.spread([index % stages for index in range(segments)], fixed_last=segments % stages == 1)


def _mixed(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    if segments > stages:
        yield balancer.heaviest_first(segments)


def _between_ties(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """The first stage has all tied units, and the others share one of the stretches between them."""
    tied = sorted({unit for group in balancer.tied for unit in group})
    for before, after in pairwise([*tied, balancer.units]):
        points = [point for point in balancer.points if before < point <= after]
        count = stages - (after == balancer.units)
        if stages > 1 and len(points) >= count == segments - 1:
            cuts = (points[index * (len(points) - 1) // max(count - 1, 1)] for index in range(count))
            yield Layout(tuple(cuts), (*range(stages), 0)[: count + 1])


PLACEMENTS: dict[str, Family] = {
    "straight": _straight,
    "loop": _loop,
    "v": _v,
    "rounds": _rounds,
    "mixed": _mixed,
    "between ties": _between_ties,
}


def segment_counts(stages: int, most: int) -> list[int]:
    """The numbers of segments that are worth trying."""
    multiples = [stages * rounds for rounds in range(2, _MOST_ROUNDS + 1)]
    counts = {stages, stages + 1, stages + stages // 2, 2 * stages - 1, 2 * stages + 1, *multiples}
    return sorted(count for count in counts if count <= most) if stages > 1 else [1]
