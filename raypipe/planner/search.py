"""The search for the fastest cuts, placement, schedule and recomputation that fit."""

from collections.abc import Iterable, Sequence

from raypipe.errors import ConfigError
from raypipe.planner.balance import Balancer, Layout, Load
from raypipe.planner.forecast import CostModel, forecast
from raypipe.planner.placements import PLACEMENTS, segment_counts
from raypipe.planner.tying import without_inner_cuts
from raypipe.schedules import SCHEDULES
from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.plan import Plan

# The effort is bounded by a count and not by a clock, so that the result repeats.
_SIMULATED_PASSES = 400_000
_POLISHED, _MOST_POLISHED = 3, 10
_LONG_STEP = 0.1  # seconds. A shorter one would take too long to repay a wider search.
_UNFLUSHED = ("straight", "loop", "between ties", "v", "mixed")
_WORTHWHILE = 0.99  # a later, less simple candidate must beat this share of the time
_SEGMENT_TAX = 0.01  # for each further segment a stage: they add transfers and noise that no forecast sees


class PlanSearch:
    def __init__(self, setting: CostModel, recompute: bool | list[int] | None) -> None:
        self.setting, self.recompute = setting, recompute
        self._plans: dict[tuple[str, Layout], Plan] = {}
        self._balanced: dict[tuple[str, int], list[tuple[Load, Layout]]] = {}
        self._balancers = [
            Balancer(setting, each) for each in ([False, True] if recompute is None else [bool(recompute)])
        ]
        self._budget = _SIMULATED_PASSES

    def run(self, schedules: Sequence[str], segments: int | None, polish: bool = True) -> Plan:
        """Balance every family of placements, simulate the promising ones, and polish the best of those."""
        counts = (
            [segments] if segments else segment_counts(self.setting.stages, len(self.setting.job.graph.cut_points) + 1)
        )
        families = {name: _UNFLUSHED if name == ASYNC_SCHEDULE else SCHEDULES[name].placements for name in schedules}
        starts = {name: self._starts(families[name], counts, segments) for name in schedules}
        if not any(starts.values()):  # too few pieces for this schedule's own placements
            starts = {name: self._starts(["straight", "mixed"], counts, segments) for name in schedules}
        if not any(starts.values()):
            raise ConfigError(
                f"alg={self.setting.job.config.alg} needs all uses of a tied weight on one stage, and no way was found "
                f"to do that with stages={self.setting.stages}{f' and segments={segments}' * bool(segments)}. "
                "Use fewer stages, a higher agg with 2bw, or a synchronous alg."
            )
        # Each schedule's best-balanced layout comes first, so that a large model's budget is spread over them.
        queue = sorted(
            (turn, at, name, each) for at, name in enumerate(schedules) for turn, each in enumerate(starts[name])
        )
        tried = []
        for turn, at, name, layout in queue:
            if turn == 0 or self._budget > _SIMULATED_PASSES // 3:
                tried.append((self.score(self.plan(name, layout)), at, name, layout))
        finalists = sorted(sorted(tried)[:_POLISHED], key=lambda each: each[1])
        plans = [(self._polish if polish else self.plan)(name, layout) for *_, name, layout in finalists]
        for (_, seconds), _, name, layout in sorted(tried)[_POLISHED:_MOST_POLISHED] if polish else ():
            if seconds > _LONG_STEP and self._budget > _SIMULATED_PASSES // 2:
                plans.append(self._polish(name, layout))
        pinched = self.recompute is None and any(each.recomputed for each in self._plans.values())
        if polish and segments is None and pinched:
            # A start that recomputes looks slow, though moving a cut may free it. Few segments are cheap to polish.
            contiguous = [each for each in sorted(tried) if len(each[-1].placement) == self.setting.stages]
            self._budget = _SIMULATED_PASSES // 2
            plans[:0] = [self._polish(name, layout) for *_, name, layout in contiguous[:_POLISHED]]
        return self.best(plans)

    def plan(self, schedule: str, layout: Layout) -> Plan:
        """If recomputation is open, each stage that is short of memory turns it on, a segment at a time."""
        if (schedule, layout) not in self._plans:
            every = range(len(layout.placement))
            chosen = set(self.recompute if isinstance(self.recompute, list) else every if self.recompute else ())
            plan = best = self._forecast(schedule, layout, chosen)
            while self.recompute is None and (more := set(self._to_recompute(plan))):
                plan = self._forecast(schedule, layout, chosen := chosen | more)
                best = min(best, plan, key=self.score)
            self._plans[schedule, layout] = best
        return self._plans[schedule, layout]

    def best(self, plans: Sequence[Plan]) -> Plan:
        """The fastest plan that fits, or else the one that comes nearest. Of near equals, the first."""
        chosen = plans[0]
        for plan in plans[1:]:
            over, seconds = self.score(chosen)
            chosen = plan if self.score(plan) < (over, seconds * _WORTHWHILE) else chosen
        return chosen

    def score(self, plan: Plan) -> tuple[int, float]:
        over = excess(plan, self.setting.memory)
        return max(over) + sum(over), plan.step_seconds * (1 + _SEGMENT_TAX * len(plan.segments) / plan.stages)

    def _starts(self, families: Iterable[str], counts: list[int], segments: int | None) -> list[Layout]:
        if segments and self._balancers[0].tied:  # keeping tied weights together may add some
            counts = list(range(self.setting.stages, segments + 1))
        found = sorted(each for family in families for count in counts for each in self._balance(family, count))
        if segments is None and self.setting.job.config.is_asynchronous:  # every cut adds staleness
            found = [(load, Layout(*without_inner_cuts(*layout))) for load, layout in found]
        return list(dict.fromkeys(layout for _, layout in found if segments in (None, len(layout.placement))))

    def _balance(self, family: str, count: int) -> list[tuple[Load, Layout]]:
        if (family, count) not in self._balanced:
            found = self._balanced[family, count] = []
            for balancer in self._balancers:
                for start in filter(
                    None, map(balancer.allowed, PLACEMENTS[family](balancer, self.setting.stages, count))
                ):
                    layout, _ = balancer.improve(start)
                    found.append((self._balancers[-1].load(layout)[0], layout))
                # Recomputation is worth a search of its own only where memory had a say.
                if all(balancer.load(layout)[0].excess == 0 for _, layout in found) and self._roomy(count):
                    break
        return self._balanced[family, count]

    def _roomy(self, count: int) -> bool:
        setting = self.setting
        activations = sum(each.kept for each in setting.largest) * setting.bulk * min(setting.agg, count)
        return (
            sum(setting.resident.values()) + activations
            < (min(setting.memory) - max(setting.baseline)) * setting.stages / 2
        )

    def _polish(self, schedule: str, layout: Layout) -> Plan:
        """Move borders for as long as the simulated step gets faster: one, or all up to it, or all from it on."""
        count, floor = len(layout.cuts), self._budget - max(self._budget, 0) // 2
        spans = sorted({span for i in range(count) for span in ((i, i + 1), (0, i + 1), (i, count))})
        improved = True
        while improved:
            improved = False
            for other in list(self._balancers[0].shifts(layout, spans)):
                if self._budget > floor and self.score(self.plan(schedule, other)) < self.score(
                    self.plan(schedule, layout)
                ):
                    layout, improved = other, True
        return self.plan(schedule, layout)

    def _forecast(self, schedule: str, layout: Layout, recompute: set[int]) -> Plan:
        slots = self.setting.agg if schedule != ASYNC_SCHEDULE else 3 * (len(layout.placement) + 2 * self.setting.agg)
        self._budget -= 3 * slots * len(layout.placement) + 200
        return forecast(self.setting.plan(schedule, *layout, recompute), self.setting)[0]

    def _to_recompute(self, plan: Plan) -> Iterable[int]:
        """A stage's earliest segment has the most micro-batches in flight."""
        for stage, over in enumerate(excess(plan, self.setting.memory)):
            if over:
                yield from [index for index in plan.segments_on(stage) if not plan.segments[index].recompute][:1]


def excess(plan: Plan, memory: Sequence[int]) -> list[int]:
    """The bytes by which each stage exceeds its memory."""
    return [max(0, stage.memory - room) for stage, room in zip(plan.forecast, memory, strict=True)]
