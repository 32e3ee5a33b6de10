"""Planning for trials that share a pipeline: one layout for all, how many run at once, and what each recomputes.

Other trials fill a step's bubbles, so the best layout is that of one very long step: it only has to balance the stages.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from raypipe.engine.job import Job
from raypipe.engine.stage_weights import find_sharable_weights
from raypipe.planner.choose import (
    add_device_timings,
    add_speeds,
    choose_agg,
    count_costs,
    offload_as_needed,
    scale_timing,
    search_plan,
)
from raypipe.planner.costs import CostModel
from raypipe.planner.forecast import compute_excess_bytes, make_forecaster
from raypipe.planner.hardware import Hardware
from raypipe.planner.layout import Layout
from raypipe.planner.search import PlanSearch
from raypipe.planner.segment_costs import compute_segment_cost
from raypipe.planner.shared_balance import even_out
from raypipe.planner.shared_memory import count_own_bytes, count_resident_bytes, divide_memory, measure_passes
from raypipe.schedules import SCHEDULES
from raypipe.schedules.combined import CombinedSchedule, SegmentLimit, SegmentLoad, TrialPlan, TrialStep
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, MessageKey, Op
from raypipe.schedules.simulate import simulate

_SCHEDULE = "1f1b"
_MICRO_BATCHES_PER_STAGE = 16
"""The long step has this many micro-batches for each stage, so its one bubble counts for little."""
_SIMULATED_MICRO_BATCHES_PER_STAGE = 96
_REQUIRED_TIME_RATIO = 0.98  # fewer trials at once must beat this fraction of the time of more


@dataclass(frozen=True)
class SharedPlan:
    """How trials share a pipeline."""

    trials_at_once: int
    plans: tuple[TrialPlan, ...]
    """A plan for each of the jobs. They all have the same layout."""
    limits: tuple[SegmentLimit, ...]
    """How far each segment may run ahead, with the micro-batches of all trials together."""
    memory: tuple[int, ...]
    """The predicted peak of each stage."""
    step_seconds: float = 0.0
    """The predicted time of the pipeline for each step of a trial."""
    idle: tuple[float, ...] = ()
    """The predicted share of that time that each stage spends waiting."""

    @property
    def placement(self) -> list[int]:
        """The stage of each segment."""
        return self.plans[0].plan.placement


class SharingPlanner:
    """Plans for trials whose jobs have the same frozen model, devices and layout settings.

    Args:
        jobs: A job for each kind of trial. Trials of one kind differ in nothing that changes their costs.
        get_hardware: Returns the devices, as they measure one job.
    """

    def __init__(self, jobs: Sequence[Job], get_hardware: Callable[[Job], Hardware]) -> None:
        self._hardware = [get_hardware(_find_highest_rank(job, jobs)) for job in jobs]
        self._costs = []
        for job, hardware in zip(jobs, self._hardware, strict=True):
            agg = job.config.agg or choose_agg(job, get_hardware(job))  # as it would be alone
            self._costs.append(count_costs(job, hardware, agg))
        self.largest = max(range(len(jobs)), key=lambda index: _estimate_bytes(self._costs[index]))
        """The index of the job that needs the most memory. It is timed, and the layout is made for it."""

    def plan(self, max_trials: int, min_trials: int) -> SharedPlan | None:
        """Return the fastest plan for at most `max_trials` at once, or None if not even `min_trials` fit."""
        if not self._costs[self.largest].weights_fit:
            return None
        all_costs = self._add_timings()
        best = None
        for count in _list_trial_counts(max_trials, min_trials):
            plan = self._plan_for(count, all_costs)
            if plan is None:
                continue
            if best is None or plan.step_seconds < best.step_seconds * _REQUIRED_TIME_RATIO:
                best = plan
            is_short_of_memory = any(trial.plan.recompute_setting for trial in plan.plans)
            if plan is not best or not is_short_of_memory:
                break
        return best

    def _add_timings(self) -> list[CostModel]:
        """Time the largest job, and scale its timings by counted work for the others."""
        timed = add_device_timings(offload_as_needed(self._costs[self.largest]), self._hardware[self.largest])
        all_costs = []
        for costs in self._costs:
            timings = []
            for measured in timed.timings:
                units = list(map(scale_timing, measured.units, timed.unit_work, costs.unit_work))
                timings.append(measured._replace(units=units))
            host_weights = _rename_weights(timed.host_weights, timed.job, costs.job)
            all_costs.append(replace(costs, timings=timings, link_speed=timed.link_speed, host_weights=host_weights))
        return all_costs

    def _plan_for(self, count: int, all_costs: list[CostModel]) -> SharedPlan | None:
        """Return the plan for `count` trials at once, or None if they don't fit."""
        largest = all_costs[self.largest]
        config = largest.job.config
        micro_batches = count * max(costs.agg for costs in all_costs)
        if micro_batches >= largest.stages:
            micro_batches = _MICRO_BATCHES_PER_STAGE * largest.stages

        # Until there is a layout, the other trials' adapters are taken to be spread evenly.
        own_bytes = max(count_own_bytes(costs, costs.job.graph.weights) for costs in all_costs)
        reserved = [(count - 1) * own_bytes // largest.stages] * largest.stages
        long_step = _with_long_step(_with_reserve(largest, reserved), micro_batches)
        found = search_plan(long_step, [_SCHEDULE], config.recompute, config.segments or largest.stages, refine=True)
        if config.cuts is None and found.recompute_setting:
            found = even_out(found, _with_long_step(long_step, min(micro_batches, 2 * len(found.segments))))
        layout = Layout.of(found)

        resident = [count_resident_bytes(all_costs, found, stage, count) for stage in range(found.stages)]
        plans = []
        for costs, hardware in zip(all_costs, self._hardware, strict=True):
            alone = [count_resident_bytes([costs], found, stage, 1) for stage in range(found.stages)]
            costs = _with_reserve(costs, [total - own for total, own in zip(resident, alone, strict=True)])
            streaming = PlanSearch(_with_long_step(costs, micro_batches), config.recompute).evaluate(_SCHEDULE, layout)
            plan = replace(streaming, agg=costs.agg)
            plan, _ = make_forecaster(plan, costs).forecast(plan)  # with the trial's own micro-batches for generating
            if any(compute_excess_bytes(streaming, costs.memory) + compute_excess_bytes(plan, costs.memory)):
                return None
            schedule = costs.job.config.alg if costs.job.config.alg in SCHEDULES else _SCHEDULE
            plans.append(add_speeds(replace(plan, schedule=schedule), costs, hardware))

        trial_plans = tuple(map(_add_loads, plans, all_costs))
        limits, memory = divide_memory(trial_plans, all_costs, resident)
        return _add_forecast(SharedPlan(count, trial_plans, limits, memory), all_costs)


def _find_highest_rank(job: Job, jobs: Sequence[Job]) -> Job:
    """Return the job of the highest rank among those that are otherwise like `job`. Its measurements serve them all."""

    def describe(other: Job) -> Any:
        config = other.config
        dropout = config.lora is not None and config.lora.dropout > 0
        layout = config.task, config.data, other.auto_packed_width, config.weight_precision, config.optimizer.name
        return layout, dropout, [(name, weight.trained) for name, weight in other.graph.weights.items()]

    description = describe(job)
    alike = [other for other in jobs if describe(other) == description]
    return max(alike, key=lambda other: sum(weight.numel for weight in other.graph.weights.values()))


def _list_trial_counts(most: int, fewest: int) -> list[int]:
    """Return the numbers of trials to try, each about three quarters of the one before."""
    counts = [most]
    while counts[-1] > fewest:
        counts.append(max(fewest, counts[-1] * 3 // 4))
    return counts


def _estimate_bytes(costs: CostModel) -> int:
    return sum(costs.resident_bytes.values()) + sum(unit.saved_bytes for unit in costs.largest_counts)


def _rename_weights(names: Collection[str], source: Job, target: Job) -> tuple[str, ...]:
    """Return the names in `target` of some frozen weights of `source`, which other adapters may have renamed."""
    keys = {key for name, key in find_sharable_weights(source.graph, ()).items() if name in names}
    return tuple(name for name, key in find_sharable_weights(target.graph, ()).items() if key in keys)


def _with_reserve(costs: CostModel, reserved: Sequence[int]) -> CostModel:
    """Return `costs` with some bytes of each stage taken by other trials."""
    return replace(costs, baseline_bytes=[sum(pair) for pair in zip(costs.baseline_bytes, reserved, strict=True)])


def _with_long_step(costs: CostModel, micro_batches: int) -> CostModel:
    return replace(costs, agg=micro_batches, sampled_step_sizes=((1.0,) * micro_batches,))


def _add_loads(plan: Plan, costs: CostModel) -> TrialPlan:
    loads = []
    for index, segment in enumerate(plan.segments):
        cost = compute_segment_cost(segment, costs)
        held_bytes, _ = measure_passes(plan, costs, index)
        loads.append(
            SegmentLoad(
                forward_seconds=cost.compute_seconds(Instruction(Op.FORWARD, segment.stage)),
                backward_seconds=cost.compute_seconds(Instruction(Op.BACKWARD, segment.stage)),
                held_bytes=held_bytes * costs.typical_shape.tokens / costs.largest_shape.tokens,
            )
        )
    update_seconds = []
    for stage, timings in enumerate(costs.timings):
        names = costs.job.graph.parameter_names(plan.segments[index] for index in plan.segments_on(stage))
        update_seconds.append(costs.count_trained(names) * timings.update_seconds)
    return TrialPlan(plan, tuple(loads), tuple(update_seconds), costs.typical_shape.tokens)


def _add_forecast(shared: SharedPlan, all_costs: Sequence[CostModel]) -> SharedPlan:
    """Simulate some steps of as many trials as run at once, and put the result into `shared` and into its plans."""
    kinds = list(islice(cycle(range(len(all_costs))), shared.trials_at_once))
    stages = all_costs[0].stages
    step_count = max(2, _SIMULATED_MICRO_BATCHES_PER_STAGE * stages // sum(all_costs[kind].agg for kind in kinds))
    begun = dict.fromkeys(range(len(kinds)), 0)
    steps: list[TrialStep] = []
    step_kinds: list[int] = []

    def take_step(index: int, waiting: Collection[Hashable]) -> TrialStep | None:
        ready = [trial for trial, count in begun.items() if count < step_count and trial not in waiting]
        if not ready:
            return None
        trial = min(ready, key=begun.__getitem__)
        samples = all_costs[kinds[trial]].sampled_step_sizes
        sizes = [size for size in samples[index % len(samples)] if size]
        begun[trial] += 1
        steps.append(TrialStep(trial, shared.plans[kinds[trial]], sizes))
        step_kinds.append(kinds[trial])
        return steps[-1]

    program = CombinedSchedule(shared.placement, shared.limits, take_step).write_part(float("inf"))
    forecasters = [make_forecaster(trial.plan, costs) for trial, costs in zip(shared.plans, all_costs, strict=True)]

    def compute_transfer_seconds(key: MessageKey, sender: int, receiver: int) -> float:
        return forecasters[step_kinds[key.step]].compute_transfer_seconds(key, sender, receiver)

    simulation = simulate(
        [instruction for instruction in program if instruction.peer is None],
        stages,
        seconds=lambda instruction: steps[instruction.step].compute_seconds(instruction),
        transfer_seconds=compute_transfer_seconds,
    )

    plans = []
    for trial, costs in zip(shared.plans, all_costs, strict=True):
        step = TrialStep(None, trial, costs.micro_batch_sizes)
        busy_seconds = sum(map(step.compute_seconds, trial.instructions))
        forecast = []
        for stage, memory, idle in zip(trial.plan.forecast, shared.memory, simulation.idle, strict=True):
            forecast.append(replace(stage, memory=memory, idle=idle))
        step_seconds = busy_seconds / sum(1 - idle for idle in simulation.idle)
        plans.append(replace(trial, plan=replace(trial.plan, forecast=tuple(forecast), step_seconds=step_seconds)))
    mean_seconds = sum(plans[kind].plan.step_seconds for kind in kinds) / len(kinds)
    return replace(shared, plans=tuple(plans), step_seconds=mean_seconds, idle=simulation.idle)
