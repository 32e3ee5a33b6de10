"""The families of placements that the search starts from. The examples give each segment's stage, for three stages."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise

from raypipe.planner.balance import Balancer
from raypipe.planner.layout import Layout

_MAX_ROUNDS = 4

PlacementFamily = Callable[[Balancer, int, int], Iterator[Layout]]
"""Given a balancer and the numbers of stages and of segments, yields the family's layouts of that size, if any."""


def _propose_straight(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """Give each stage one segment: 0 1 2."""
    if segments == stages:
        yield balancer.cut_evenly(range(stages))


def _propose_loop(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """Return to the first stage at the end, which keeps a tied embedding and head together: 0 1 2 0."""
    if segments == stages + 1:
        placement = [*range(stages), 0]
        yield balancer.cut_evenly(placement, head_alone=True)
        yield balancer.cut_evenly(placement)


def _propose_v(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """Go down the stages and back up: 0 1 2 2 1 0, or with a single segment at the turn, 0 1 2 1 0."""
    if segments > 1 and segments in (2 * stages, 2 * stages - 1):
        placement = [*range(stages), *reversed(range(segments - stages))]
        yield balancer.cut_evenly(placement, head_alone=True)
        yield balancer.cut_evenly(placement)


def _propose_rounds(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """Go round the stages two or more times, and perhaps back to the first: 0 1 2 0 1 2, or 0 1 2 0 1 2 0."""
    rounds, extra_segments = divmod(segments, stages)
    if rounds >= 2 and extra_segments <= 1:
        placement = [index % stages for index in range(segments)]
        yield balancer.cut_evenly(placement, head_alone=extra_segments == 1)


def _propose_mixed(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """Put any segment on any stage, as the loads suggest: 1 0 2 2 0, for example."""
    if segments > stages:
        yield balancer.place_heaviest_first(segments)


def _propose_between_ties(balancer: Balancer, stages: int, segments: int) -> Iterator[Layout]:
    """Keep all tied units on the first stage, and share out one gap between them among the others: 0 1 2 0.

    The gap after the last tied unit needs no return to the first stage: 0 1 2.
    """
    if stages == 1:
        return
    tied_units = sorted(chain.from_iterable(balancer.tied_groups))
    for gap_start, gap_end in pairwise([*tied_units, balancer.unit_count]):
        placement = list(range(stages))
        if gap_end < balancer.unit_count:
            placement.append(0)
        cut_count = len(placement) - 1
        cut_points = [point for point in balancer.cut_points if gap_start < point <= gap_end]
        if len(placement) != segments or len(cut_points) < cut_count:
            continue
        # The cuts are evenly spaced, from the first cut point of the gap to its last.
        intervals = max(cut_count - 1, 1)
        cuts = [cut_points[index * (len(cut_points) - 1) // intervals] for index in range(cut_count)]
        yield Layout(tuple(cuts), tuple(placement))


PLACEMENT_FAMILIES: dict[str, PlacementFamily] = {
    "straight": _propose_straight,
    "loop": _propose_loop,
    "v": _propose_v,
    "rounds": _propose_rounds,
    "mixed": _propose_mixed,
    "between ties": _propose_between_ties,
}
"""The families by the names that `Schedule.placements` uses."""


def list_segment_counts(stages: int, max_segments: int) -> list[int]:
    """Return the numbers of segments that are worth trying, in ascending order."""
    if stages == 1:
        return [1]
    counts = {stages, stages + 1, stages + stages // 2, 2 * stages - 1, 2 * stages + 1}
    for rounds in range(2, _MAX_ROUNDS + 1):
        counts.add(stages * rounds)
    return sorted(count for count in counts if count <= max_segments)
