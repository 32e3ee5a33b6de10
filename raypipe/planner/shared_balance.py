"""Evening out the stages of a shared pipeline. With no bubble, the slowest stage alone sets its pace."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product

from raypipe.planner.costs import CostModel
from raypipe.planner.forecast import compute_excess_bytes
from raypipe.planner.layout import Layout
from raypipe.planner.search import PlanSearch
from raypipe.schedules.plan import Plan

_MAX_MOVES = 50


def even_out(plan: Plan, costs: CostModel) -> Plan:
    """Move work from the slowest stage to others for as long as that helps.

    The early stages hold more micro-batches and so recompute more, which the first search sees too little of.
    """
    search = PlanSearch(costs, costs.job.config.recompute)

    def list_loads(candidate: Plan) -> list[float]:
        return [(1 - stage.idle) * candidate.step_seconds for stage in candidate.forecast]

    def score(candidate: Plan) -> tuple[int, list[float]]:
        return sum(compute_excess_bytes(candidate, costs.memory)), sorted(list_loads(candidate), reverse=True)

    best = search.evaluate(plan.schedule, Layout.of(plan))
    for _ in range(_MAX_MOVES):
        moved = _iter_moves(Layout.of(best), list_loads(best), costs.job.graph.cut_points)
        candidates = (search.evaluate(plan.schedule, layout) for layout in moved)
        better = next((candidate for candidate in candidates if score(candidate) < score(best)), None)
        if better is None:
            break
        best = better
    return best


def _iter_moves(layout: Layout, loads: Sequence[float], cut_points: Sequence[int]) -> Iterator[Layout]:
    """Yield the layouts in which one segment has handed a unit or two to another, from the fullest to the emptiest."""
    by_load = sorted(range(len(layout.placement)), key=lambda segment: loads[layout.placement[segment]])
    positions = [cut_points.index(cut) for cut in layout.cuts]
    for giver, taker, distance in product(reversed(by_load[-2:]), by_load[:-1], (1, 2)):
        moved = list(positions)
        for index in range(min(giver, taker), max(giver, taker)):
            moved[index] += -distance if giver < taker else distance
        bounds = [-1, *moved, len(cut_points)]
        if moved != positions and all(first < second for first, second in pairwise(bounds)):
            yield layout._replace(cuts=tuple(cut_points[position] for position in moved))
