"""The search for the fastest cuts and placement that fit."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate

from raypipe.plan import Plan
from raypipe.planner.forecast import Setting

Cuts = tuple[int, ...]
Candidate = Callable[[Cuts, tuple[int, ...]], Plan]
"""From cuts and a placement to a plan with its forecast."""

_WORTHWHILE = 0.99  # a later, less simple candidate must beat this share of the time


def best_cuts(candidate: Candidate, setting: Setting, stages: int, memory: int) -> Plan:
    """Try a segment per stage, and then a loop whose last segment returns to the first stage.

    The loop keeps a tied embedding and head together, and the stage with the heavy head gets work from the start.
    """
    points = setting.graph.cut_points
    loads = [unit.forward + unit.backward for unit in setting.costs.units]
    starts = [(_balanced(loads, points, stages, 0.0), tuple(range(stages)))]
    if 1 < stages <= len(points):
        last = points[-1]
        starts.append(((*_balanced(loads[:last], points[:-1], stages, sum(loads[last:])), last), (*range(stages), 0)))
    return best(
        [_improve(cuts, points, partial(_placed, candidate, placement), memory) for cuts, placement in starts], memory
    )


def best(plans: Sequence[Plan], memory: int) -> Plan:
    """The fastest plan that fits, or else the one that comes nearest. Of near equals, the first."""
    chosen = plans[0]
    for plan in plans[1:]:
        if (excess(plan, memory), plan.step_seconds) < (excess(chosen, memory), chosen.step_seconds * _WORTHWHILE):
            chosen = plan
    return chosen


def excess(plan: Plan, memory: int) -> int:
    """The bytes by which the stages, together, exceed `memory` each."""
    return sum(max(0, stage.memory - memory) for stage in plan.forecast)


def _placed(candidate: Candidate, placement: tuple[int, ...], cuts: Cuts) -> Plan:
    return candidate(cuts, placement)


def _balanced(loads: Sequence[float], points: Sequence[int], parts: int, head_start: float) -> Cuts:
    """Cuts into `parts` of about equal load, the first of which already carries `head_start`."""
    before = list(accumulate(loads, initial=head_start))
    cuts: list[int] = []
    for left in range(parts - 1, 0, -1):
        done = before[cuts[-1]] if cuts else 0.0
        target = done + (before[-1] - done) / (left + 1)
        free = [point for point in points[: len(points) - left + 1] if not cuts or point > cuts[-1]]
        cuts.append(min((abs(before[point] - target), point) for point in free)[1])
    return tuple(cuts)


def _improve(cuts: Cuts, points: Sequence[int], plan_of: Callable[[Cuts], Plan], memory: int) -> Plan:
    """Move borders for as long as the simulated step gets faster."""

    @cache
    def score(cuts: Cuts) -> tuple[int, float]:
        plan = plan_of(cuts)
        return excess(plan, memory), plan.step_seconds

    while (better := min([cuts, *_neighbours(cuts, points)], key=score)) != cuts:
        cuts = better
    return plan_of(cuts)


def _neighbours(cuts: Cuts, points: Sequence[int]) -> Iterator[Cuts]:
    """Shift one border, or all up to it, or all from it on. Two places at once gets past a unit that costs nothing."""
    places, count = [points.index(cut) for cut in cuts], len(cuts)
    spans = {span for i in range(count) for span in ((i, i + 1), (0, i + 1), (i, count))}
    for first, end in sorted(spans):
        for shift in (-1, 1, -2, 2):
            moved = [place + shift * (first <= i < end) for i, place in enumerate(places)]
            if moved == sorted(set(moved)) and moved[0] >= 0 and moved[-1] < len(points):
                yield tuple(points[place] for place in moved)
