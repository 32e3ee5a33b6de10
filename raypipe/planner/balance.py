"""Balancing cuts by each stage's total load. This is quick and blind to bubbles, so a simulation has the last word."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from raypipe.planner.forecast import PASS_SECONDS, SKIP_SECONDS, CostModel
from raypipe.planner.layout import is_delayed
from raypipe.planner.tying import parts_ties, reunited, tied_units


class Layout(NamedTuple):
    cuts: tuple[int, ...]
    placement: tuple[int, ...]


class Load(NamedTuple):
    """Lower is better."""

    excess: float
    """Bytes over the stages' memory."""
    seconds: tuple[float, ...]
    """Of each stage for one micro-batch, the busiest first."""


class Balancer:
    def __init__(self, setting: CostModel, recompute: bool) -> None:
        """With `recompute`, a stage needs room for the activations of just one micro-batch in one segment."""
        self.setting, self.recompute, graph = setting, recompute, setting.job.graph
        self.points, self.units = graph.cut_points, len(graph.units)
        self.tied = tied_units(graph) if setting.job.config.is_asynchronous else []
        """Groups of units that must share a stage."""
        uses = Counter(name for unit in graph.units for name in unit.parameters)
        private = [[name for name in unit.parameters if uses[name] == 1] for unit in graph.units]
        self._seconds = [
            _sums(
                [
                    sum(work) * setting.pace + setting.trained(names) * each.update / setting.agg
                    for work, names in zip(each.units, private, strict=True)
                ]
            )
            for each in setting.timings
        ]
        self._resident = _sums([sum(setting.resident[name] for name in names) for names in private])
        self._kept = _sums([each.kept * setting.bulk for each in setting.largest])
        self._scratch = [each.scratch * setting.bulk for each in setting.largest]
        groups: dict[tuple[int, ...], list[str]] = {}
        for name in (name for name, count in uses.items() if count > 1):
            groups.setdefault(tuple(i for i, unit in enumerate(graph.units) if name in unit.parameters), []).append(
                name
            )
        self._shared = [
            (users, sum(map(setting.resident.__getitem__, names)), setting.trained(names))
            for users, names in groups.items()
        ]

    def spread(self, placement: Sequence[int], fixed_last: bool = False) -> Layout:
        """Cuts that give each stage an equal time, divided equally among its segments.

        With `fixed_last` the last segment is the last piece alone, and its stage's other segments get what is left.
        """
        whole = [sums[-1] for sums in self._seconds]
        due = [1 / each / sum(1 / other for other in whole) for each in whole]  # each stage's share of the model
        sums, points, free = self._seconds[0], self.points, list(placement)
        if fixed_last:
            last = free.pop()
            due[last] = max(0.0, due[last] - 1 + sums[points[-1]] / sums[-1])
            points = points[:-1]
        shares = [due[stage] / free.count(stage) for stage in free]
        cuts: list[int] = []
        end, at = sums[self.points[-1]] if fixed_last else sums[-1], 0
        for index in range(len(free) - 1):
            done = sums[cuts[-1]] if cuts else 0.0
            target = done + (end - done) * shares[index] / (sum(shares[index:]) or 1)
            places = range(at, len(points) - (len(free) - 2 - index))
            at = min((abs(sums[points[place]] - target), place) for place in places)[1] + 1
            cuts.append(points[at - 1])
        return Layout((*cuts, *self.points[-1:] * fixed_last), tuple(placement))

    def heaviest_first(self, segments: int) -> Layout:
        """Equal pieces, each given to the stage that it leaves least loaded (mixed-pipe, Eliad et al. 2021)."""
        stages = range(self.setting.stages)
        cuts = self.spread([index % len(stages) for index in range(segments)]).cuts
        spans = list(pairwise([0, *cuts, self.units]))
        seconds, room, placement = [0.0 for _ in stages], [float(each) for each in self.setting.memory], [0] * segments
        order = sorted(range(segments), key=lambda index: -_between(self._seconds[0], spans[index]))
        for turn, index in enumerate(order):
            size = _between(self._resident, spans[index])
            *_, stage = min(
                (
                    turn < len(stages) and seconds[each] > 0,
                    size > room[each],
                    seconds[each] + _between(self._seconds[each], spans[index]),
                    each,
                )
                for each in stages
            )
            placement[index], room[stage] = stage, room[stage] - size
            seconds[stage] += _between(self._seconds[stage], spans[index]) + PASS_SECONDS
        return Layout(cuts, tuple(placement))

    def allowed(self, layout: Layout) -> Layout | None:
        """The nearest layout that the algorithm can run, if there is one."""
        config, setting = self.setting.job.config, self.setting
        layout = Layout(*reunited(setting.job.graph, self.tied, *layout))
        too_deep = is_delayed(config) and len(layout.cuts) > setting.agg
        return None if too_deep or len(set(layout.placement)) < setting.stages else layout

    def improve(self, layout: Layout) -> tuple[Layout, Load]:
        """Move work off the worst stage for as long as that helps."""
        load, worst = self.load(layout)
        while True:
            own = [index for index, stage in enumerate(layout.placement) if stage == worst]
            spans = {(min(i, j), max(i, j)) for i in own for j in range(len(layout.placement)) if i != j}
            best = min(((self.load(each), each) for each in self.shifts(layout, sorted(spans))), default=None)
            if best is None or best[0][0] >= load:
                return layout, load
            (load, worst), layout = best

    def shifts(self, layout: Layout, spans: Sequence[tuple[int, int]]) -> Iterator[Layout]:
        """Shift the borders of each span together. Two places at once gets past a unit that costs nothing."""
        places = [bisect_left(self.points, cut) for cut in layout.cuts]
        for first, end in spans:
            before, after = places[first - 1] if first else -1, places[end] if end < len(places) else len(self.points)
            for shift in (-1, 1, -2, 2):
                if before < places[first] + shift and places[end - 1] + shift < after:
                    moved = (self.points[place + shift] for place in places[first:end])
                    cuts = (*layout.cuts[:first], *moved, *layout.cuts[end:])
                    if not parts_ties(self.tied, cuts, layout.placement):
                        yield Layout(cuts, layout.placement)

    def load(self, layout: Layout) -> tuple[Load, int]:
        """Also returns the stage that is worst off."""
        setting, count = self.setting, len(layout.placement)
        seconds, passing, memory = [0.0] * setting.stages, [0.0] * setting.stages, [float(b) for b in setting.baseline]
        for index, (span, stage) in enumerate(
            zip(pairwise([0, *layout.cuts, self.units]), layout.placement, strict=True)
        ):
            kept = _between(self._kept, span)
            seconds[stage] += _between(self._seconds[stage], span) + PASS_SECONDS + SKIP_SECONDS * span[0]
            memory[stage] += _between(self._resident, span) + (
                0 if self.recompute else kept * min(setting.agg, count - index)
            )
            passing[stage] = max(passing[stage], max(self._scratch[span[0] : span[1]]) + kept * self.recompute)
        for users, resident, trained in self._shared:
            holders = sorted({layout.placement[bisect_left(layout.cuts, unit + 1)] for unit in users})
            exchange = 2 * setting.link(*holders[:2]).seconds(4 * trained) if holders[1:] and trained else 0.0
            for stage in holders:
                seconds[stage] += (exchange + trained * setting.timings[stage].update) / setting.agg
                memory[stage] += resident
        over = [max(0.0, need + peak - room) for need, peak, room in zip(memory, passing, setting.memory, strict=True)]
        worst = max(range(setting.stages), key=lambda stage: (over[stage], seconds[stage]))
        return Load(
            round(sum(each**2 for each in over) ** 0.5),
            tuple(sorted((round(each, 9) for each in seconds), reverse=True)),
        ), worst


def _sums(values: Sequence[float]) -> list[float]:
    return list(accumulate(values, initial=0.0))


def _between(sums: list[float], span: tuple[int, int]) -> float:
    return sums[span[1]] - sums[span[0]]
