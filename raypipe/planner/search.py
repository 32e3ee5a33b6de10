"""The search for the fastest cuts, placement, schedule and recomputation that fit in memory."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

from raypipe.config.schema import Recompute
from raypipe.errors import ConfigError
from raypipe.planner.balance import Balancer, Load
from raypipe.planner.costs import CostModel
from raypipe.planner.forecast import Forecaster, average_over_steps, compute_excess_bytes, make_forecaster
from raypipe.planner.layout import Layout
from raypipe.planner.placements import PLACEMENT_FAMILIES, list_segment_counts
from raypipe.planner.recomputation import choose_recomputation, count_recomputed_work
from raypipe.planner.segment_costs import compute_segment_cost
from raypipe.schedules import SCHEDULES
from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.plan import Plan

# The search is bounded by a count of simulated passes, and not by a clock, so that its result repeats.
_PASS_BUDGET = 400_000
_PASSES_PER_SLOT = 3  # forward, backward and weight gradients
_SIMULATED_FILLS = 3  # an asynchronous plan is simulated for enough steps to fill the pipeline this often
_PASSES_PER_FORECAST = 200  # the fixed cost of a forecast, on top of the passes that it simulates

_MIN_REFINED = 3  # this many of the best candidates are always refined
_MAX_REFINED = 10
_LONG_STEP_SECONDS = 0.1  # a shorter step would take too long to repay refining more than the minimum

_REQUIRED_TIME_RATIO = 0.99  # a later, less simple plan must beat this fraction of the time of an earlier one
_SEGMENT_PENALTY = 0.01  # of the step time, per segment on a stage, for transfers and noise that no forecast sees

_ASYNC_FAMILIES = ("straight", "loop", "between ties", "v", "mixed")
_FALLBACK_FAMILIES = ("straight", "mixed")


class _PlanScore(NamedTuple):
    """How good a plan is. Scores compare as tuples, and the lower one is better."""

    excess_bytes: int
    """The bytes by which the stages exceed their memory, with the worst stage counted twice."""
    seconds: float
    """The predicted step time, with a small penalty for each segment, and in some runs one for memory."""


class _ScoredLayout(NamedTuple):
    """A candidate for refinement. Candidates sort by score, and then by the order of their schedules."""

    score: _PlanScore
    schedule_index: int
    schedule: str
    layout: Layout


class PlanSearch:
    """One search over plans, which remembers its forecasts and keeps to a budget.

    `recompute` is the setting of that name. With None, the plan recomputes as little as it can.
    """

    def __init__(self, costs: CostModel, recompute: Recompute | None) -> None:
        self.costs = costs
        self.recompute = recompute
        self._balancers = []
        """From the one that takes the least to be recomputed to the one that takes the most."""
        if not recompute:
            self._balancers.append(Balancer(costs, recompute=False))
        if recompute not in (False, "nested"):
            self._balancers.append(Balancer(costs, recompute=True))
        if recompute is not False:
            self._balancers.append(Balancer(costs, recompute="nested"))
        config = costs.job.config
        is_quantized = any(weight.is_quantized for weight in costs.job.graph.weights.values())
        self._counts_memory = is_quantized and config.device == "cpu" and config.memory is None
        """Quantized weights show that memory is scarce, and CPU stages have no limit of their own to plan for."""
        self._segment_costs = cache(partial(compute_segment_cost, costs=costs))
        self._plans: dict[tuple[str, Layout], Plan] = {}
        self._balanced_layouts: dict[tuple[str, int], list[tuple[Load, Layout]]] = {}
        self._passes_left = _PASS_BUDGET

    def run(self, schedules: Sequence[str], segments: int | None, refine: bool) -> Plan:
        """Return the best plan under any of `schedules`, with exactly `segments` segments if that is given.

        The search balances every family of placements, simulates the promising layouts, and then, with `refine`, moves
        the cuts of the best ones.
        """
        layouts_by_schedule = self._propose_layouts(schedules, segments)
        ranking = self._rank_layouts(layouts_by_schedule)
        finalists = sorted(ranking[:_MIN_REFINED], key=attrgetter("schedule_index"))
        if not refine:
            return self.pick_best([self.evaluate(finalist.schedule, finalist.layout) for finalist in finalists])

        plans = [self._refine(finalist) for finalist in finalists]
        for candidate in ranking[_MIN_REFINED:_MAX_REFINED]:
            if candidate.score.seconds > _LONG_STEP_SECONDS and self._passes_left > _PASS_BUDGET // 2:
                plans.append(self._refine(candidate))

        memory_is_tight = self.recompute is None and any(plan.recompute_setting for plan in self._plans.values())
        if memory_is_tight and segments is None:
            plans = self._refine_contiguous(ranking) + plans
        return self.pick_best([self.finish(plan) for plan in plans])

    def evaluate(self, schedule: str, layout: Layout) -> Plan:
        """Return the plan for a schedule and a layout, with its recomputation decided and its forecast filled in."""
        if (schedule, layout) not in self._plans:
            costs = self.costs
            plan = costs.make_plan(schedule, layout)
            forecast = partial(self._forecast, make_forecaster(plan, costs, self._segment_costs))
            choices = choose_recomputation(plan, costs.job.graph, self.recompute, costs.memory, forecast)
            self._plans[schedule, layout] = min(choices, key=self._score_recomputation)
        return self._plans[schedule, layout]

    def finish(self, plan: Plan) -> Plan:
        """Return a finalist in its best order, and with the mean time of real steps."""
        return average_over_steps(self.reorder(plan), self.costs, self._segment_costs)

    def reorder(self, plan: Plan) -> Plan:
        """Return `plan` with its passes in an order that allows for the time of recomputing, if that is better."""
        if not plan.recompute_setting or plan.schedule == ASYNC_SCHEDULE:
            return plan
        reordered = count_recomputed_work(plan, self.costs)
        if reordered is None:
            return plan
        forecaster = make_forecaster(reordered, self.costs, self._segment_costs)
        return self.pick_best([plan, self._forecast(forecaster, reordered)])

    def pick_best(self, plans: Sequence[Plan]) -> Plan:
        """Return the fastest plan that fits, or else the one that comes nearest. Of near equals, the first wins."""
        best = plans[0]
        for plan in plans[1:]:
            best_score = self._score(best)
            score_to_beat = best_score._replace(seconds=best_score.seconds * _REQUIRED_TIME_RATIO)
            if self._score(plan) < score_to_beat:
                best = plan
        return best

    # Step 1: balanced layouts to start from.

    def _propose_layouts(self, schedules: Sequence[str], segments: int | None) -> dict[str, list[Layout]]:
        """Return the layouts to try with each schedule, the best balanced first."""
        layouts_by_schedule = {}
        for schedule in schedules:
            families = _ASYNC_FAMILIES if schedule == ASYNC_SCHEDULE else SCHEDULES[schedule].placements
            layouts_by_schedule[schedule] = self._collect_layouts(families, segments)
        if any(layouts_by_schedule.values()):
            return layouts_by_schedule

        # The model has too few cut points for the schedules' own families.
        layouts = self._collect_layouts(_FALLBACK_FAMILIES, segments)
        if layouts:
            return dict.fromkeys(schedules, layouts)
        request = f"stages={self.costs.stages}"
        if segments:
            request += f" and segments={segments}"
        raise ConfigError(
            f"alg={self.costs.job.config.alg} needs all uses of a tied weight on one stage, and no way was found "
            f"to do that with {request}. Use fewer stages, a higher agg with 2bw, or a synchronous alg."
        )

    def _collect_layouts(self, families: Iterable[str], segments: int | None) -> list[Layout]:
        """Return the distinct balanced layouts of these families, the best balanced first."""
        balanced = []
        for family in families:
            for segment_count in self._list_segment_counts(segments):
                balanced += self._balance_family(family, segment_count)

        layouts = [layout for _, layout in sorted(balanced)]
        if segments is not None:
            layouts = [layout for layout in layouts if len(layout.placement) == segments]
        elif self.costs.job.config.is_asynchronous:  # every cut adds staleness
            layouts = [layout.merge_neighbors() for layout in layouts]
        return list(dict.fromkeys(layouts))

    def _list_segment_counts(self, segments: int | None) -> list[int]:
        balancer = self._balancers[0]
        if segments is None:
            return list_segment_counts(self.costs.stages, max_segments=len(balancer.cut_points) + 1)
        if balancer.tied_groups:  # keeping tied weights together may add segments to a smaller layout
            return list(range(self.costs.stages, segments + 1))
        return [segments]

    def _balance_family(self, family: str, segment_count: int) -> list[tuple[Load, Layout]]:
        """Return a family's layouts with this many segments after balancing, each with its load."""
        if (family, segment_count) in self._balanced_layouts:
            return self._balanced_layouts[family, segment_count]

        layouts = []
        for balancer in self._balancers:
            for proposal in PLACEMENT_FAMILIES[family](balancer, self.costs.stages, segment_count):
                layout = balancer.fit_to_algorithm(proposal)
                if layout is not None:
                    layouts.append(balancer.balance(layout))
            # Balancing again for recomputation is worth its time only where memory had a say.
            is_last_needed = balancer.recompute or self._has_ample_memory(segment_count)
            if is_last_needed and all(_fits(balancer, layout) for layout in layouts):
                break

        balanced = []
        for layout in layouts:
            load, _ = self._balancers[-1].compute_load(layout)  # one balancer judges all, so that loads compare
            balanced.append((load, layout))
        self._balanced_layouts[family, segment_count] = balanced
        return balanced

    def _has_ample_memory(self, segment_count: int) -> bool:
        """Return whether the weights and all activations in flight would take less than half of the memory."""
        costs = self.costs
        micro_batch_bytes = sum(unit.saved_bytes for unit in costs.largest_counts)
        activation_bytes = micro_batch_bytes * min(costs.agg, segment_count)
        free_bytes = (min(costs.memory) - max(costs.baseline_bytes)) * costs.stages
        return sum(costs.resident_bytes.values()) + activation_bytes < free_bytes / 2

    # Step 2: simulating them.

    def _rank_layouts(self, layouts_by_schedule: dict[str, list[Layout]]) -> list[_ScoredLayout]:
        """Simulate layouts until two thirds of the budget are spent, and return them from the best to the worst.

        The schedules take turns, so that a large model's budget is spread over them. Each gets at least one turn.
        """
        ranking = []
        for turn in range(max(map(len, layouts_by_schedule.values()))):
            for schedule_index, (schedule, layouts) in enumerate(layouts_by_schedule.items()):
                is_affordable = turn == 0 or self._passes_left > _PASS_BUDGET // 3
                if turn < len(layouts) and is_affordable:
                    score = self._score(self.evaluate(schedule, layouts[turn]))
                    ranking.append(_ScoredLayout(score, schedule_index, schedule, layouts[turn]))
        return sorted(ranking)

    def _forecast(self, forecaster: Forecaster, plan: Plan) -> Plan:
        """Simulate one plan, and charge its passes to the budget."""
        segment_count = len(plan.segments)
        slots = self.costs.agg
        if plan.schedule == ASYNC_SCHEDULE:
            slots = _SIMULATED_FILLS * (segment_count + 2 * self.costs.agg)
        self._passes_left -= _PASSES_PER_SLOT * slots * segment_count + _PASSES_PER_FORECAST
        return forecaster.forecast(plan)[0]

    def _score(self, plan: Plan) -> _PlanScore:
        excess_bytes = compute_excess_bytes(plan, self.costs.memory)
        seconds = plan.step_seconds * (1 + _SEGMENT_PENALTY * len(plan.segments) / plan.stages)
        if self._counts_memory:
            least_bytes = (sum(self.costs.baseline_bytes) + sum(self.costs.resident_bytes.values())) / plan.stages
            seconds *= max(stage.memory for stage in plan.forecast) / least_bytes
        return _PlanScore(max(excess_bytes) + sum(excess_bytes), seconds)

    def _score_recomputation(self, plan: Plan) -> tuple[int, int, int]:
        """Of the choices that fit, the best recomputes least, even where a stage would only have waited meanwhile."""
        nested = sum(segment.nested for segment in plan.segments)
        return self._score(plan).excess_bytes, nested, sum(len(segment.recomputed_blocks) for segment in plan.segments)

    # Step 3: refining the best.

    def _refine(self, candidate: _ScoredLayout) -> Plan:
        """Move a candidate's cuts for as long as its score improves, on at most half of the remaining budget.

        A move shifts one cut, or all cuts up to it, or all cuts from it on.
        """
        cut_count = len(candidate.layout.cuts)
        cut_ranges = set()
        for index in range(cut_count):
            cut_ranges.update([(index, index + 1), (0, index + 1), (index, cut_count)])
        reserved_passes = self._passes_left - max(self._passes_left, 0) // 2

        best_layout = candidate.layout
        best_score = candidate.score
        improved = True
        while improved:
            improved = False
            for neighbor in self._balancers[0].iter_neighbors(best_layout, sorted(cut_ranges)):
                if self._passes_left <= reserved_passes:
                    break
                score = self._score(self.evaluate(candidate.schedule, neighbor))
                if score < best_score:
                    best_layout = neighbor
                    best_score = score
                    improved = True
        return self.evaluate(candidate.schedule, best_layout)

    def _refine_contiguous(self, ranking: list[_ScoredLayout]) -> list[Plan]:
        """Refine the best candidates that have one segment on each stage, on a budget of their own.

        A layout that recomputes looks slow, although moving a cut may free it from that. With so few segments, it is
        cheap to find out.
        """
        contiguous = [candidate for candidate in ranking if len(candidate.layout.placement) == self.costs.stages]
        self._passes_left = _PASS_BUDGET // 2
        return [self._refine(candidate) for candidate in contiguous[:_MIN_REFINED]]


def _fits(balancer: Balancer, layout: Layout) -> bool:
    load, _ = balancer.compute_load(layout)
    return load.excess_bytes == 0
