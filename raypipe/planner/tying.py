"""Keeping all uses of a trained tied weight on one stage, as the asynchronous algorithms need."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from raypipe.partition.graph import ModelGraph


def tied_units(graph: ModelGraph) -> list[set[int]]:
    """Groups of units that have to share a stage."""
    users: dict[str, set[int]] = {}
    for index, unit in enumerate(graph.units):
        for name in unit.parameters:
            if graph.weights[name].trained:
                users.setdefault(name, set()).add(index)
    return _joined([each for each in users.values() if len(each) > 1])


def parts_ties(groups: list[set[int]], cuts: Sequence[int], placement: Sequence[int]) -> bool:
    return any(len({placement[bisect_right(cuts, unit)] for unit in group}) > 1 for group in groups)


def tied_placement(groups: list[set[int]], cuts: Sequence[int], stages: int) -> list[int] | None:
    """A placement for these cuts that parts no tie, if there is one that uses every stage."""
    sets = _sets(groups, cuts)
    if len(sets) < stages:
        return None
    stage_of = {segment: index % stages for index, each in enumerate(sets) for segment in each}
    return [stage_of[segment] for segment in range(len(cuts) + 1)]


def reunited(
    graph: ModelGraph, groups: list[set[int]], cuts: Sequence[int], placement: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The same layout, except that each tied unit is cut out and moved to the stage of its weight's first use."""
    if not parts_ties(groups, cuts, placement):
        return tuple(cuts), tuple(placement)
    starts = [0, *graph.cut_points]
    stages = [placement[bisect_right(cuts, start)] for start in starts]
    for pieces in _sets(groups, graph.cut_points):
        for piece in pieces:
            stages[piece] = stages[min(pieces)]
    return without_inner_cuts(graph.cut_points, stages)


def without_inner_cuts(cuts: Sequence[int], placement: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The same layout, less the cuts that have one stage on both sides."""
    kept = [index for index, (before, after) in enumerate(pairwise(placement)) if before != after]
    return tuple(cuts[index] for index in kept), (placement[0], *(placement[index + 1] for index in kept))


def _sets(groups: list[set[int]], cuts: Sequence[int]) -> list[set[int]]:
    """All segments, in sets that have to share a stage, in running order."""
    tied = [{bisect_right(cuts, unit) for unit in group} for group in groups]
    return sorted(_joined([*tied, *({segment} for segment in range(len(cuts) + 1))]), key=min)


def _joined(sets: list[set[int]]) -> list[set[int]]:
    joined: list[set[int]] = []
    for each in sets:
        joined = [*(other for other in joined if not other & each), each.union(*(x for x in joined if x & each))]
    return joined
