"""The planner's entry point: from a job and its hardware to a plan."""

from dataclasses import replace

import numpy as np

from raypipe.config import ResolvedConfig
from raypipe.data.batching import BatchShape, MicroBatcher
from raypipe.engine.devices import LinkSpeed
from raypipe.engine.job import Job
from raypipe.planner.costs import NOMINAL_SPEEDS, CostModel
from raypipe.planner.describe import draw_chart
from raypipe.planner.forecast import compute_excess_bytes, forecast_plan
from raypipe.planner.hardware import Hardware
from raypipe.planner.layout import check_layout, uses_delayed_weights
from raypipe.planner.search import PlanSearch
from raypipe.schedules import SCHEDULES
from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.build import build_evaluation_program, build_training_program
from raypipe.schedules.check import check_program
from raypipe.schedules.plan import Plan

_MIN_DEFAULT_AGG = 4
_SAMPLED_STEPS = 64  # the steps from which the shapes of micro-batches are estimated
_CPU_FRAGMENTATION = 1.15  # activations come and go, and leave holes in the heap
_NOMINAL_LINK = LinkSpeed(latency=0.0, bytes_per_second=1e10)


def choose_plan(job: Job, hardware: Hardware) -> Plan:
    """Return the fastest plan that fits in memory, or else the one that comes nearest to fitting.

    The plan's programs are checked for deadlocks before it is returned.
    """
    config = job.config
    agg = config.agg or _choose_agg(job, hardware)
    check_layout(config.with_changes(agg=agg), job.graph, config.pipeline_stages)

    costs = _count_costs(job, hardware, agg)
    if costs.weights_fit:  # otherwise even a single unit may be too large to time
        costs = _add_device_timings(costs, hardware)
    plan = _search_plan(costs, _list_schedules(config), config.recompute, config.segments, refine=True)

    check_program(build_training_program(plan))
    check_program(build_evaluation_program(plan))
    _, simulation = forecast_plan(plan, costs)
    return replace(plan, chart=draw_chart(simulation))


def _list_schedules(config: ResolvedConfig) -> list[str]:
    """Return the schedules that the config allows, from the leanest in memory to the fastest."""
    if config.is_asynchronous:
        return [ASYNC_SCHEDULE]
    if config.alg in SCHEDULES:
        return [config.alg]
    if config.schedule in SCHEDULES:
        return [config.schedule]
    if config.pipeline_stages == 1:
        return ["1f1b"]
    return [name for name, schedule in SCHEDULES.items() if schedule.pipelined]


def _search_plan(
    costs: CostModel, schedules: list[str], recompute: bool | list[int] | None, segments: int | None, refine: bool
) -> Plan:
    """Return the best plan under any of `schedules`, on the user's layout if there is one."""
    search = PlanSearch(costs, recompute)
    layout = check_layout(costs.job.config, costs.job.graph, costs.stages)
    if layout is None:
        return search.run(schedules, segments, refine)
    return search.pick_best([search.evaluate(schedule, layout) for schedule in schedules])


def _choose_agg(job: Job, hardware: Hardware) -> int:
    """Return the smallest candidate for `agg` with which a plan fits, without recomputation if that is possible.

    No timing has a say in this, because `agg` decides what dropout draws.
    """
    config = job.config
    candidates = _list_agg_candidates(config)
    max_agg = candidates[-1]
    if len(candidates) == 1:
        return max_agg

    segments = config.segments
    if segments is None and not config.is_asynchronous:  # there, tied weights may need more segments than stages
        segments = config.pipeline_stages
    recompute_choices: list[bool | list[int]] = [False, True]
    if config.recompute is not None:
        recompute_choices = [config.recompute]
    schedules = _list_schedules(config)
    leanest_schedule = schedules[0]
    fastest_schedule = schedules[-1]

    for recompute in recompute_choices:
        schedule = leanest_schedule if recompute else fastest_schedule
        for agg in candidates:
            costs = _count_costs(job, hardware, agg)
            if not costs.weights_fit:
                return max_agg
            plan = _search_plan(costs, [schedule], recompute, segments, refine=False)
            if not any(compute_excess_bytes(plan, costs.memory)):
                return agg
    return max_agg


def _list_agg_candidates(config: ResolvedConfig) -> list[int]:
    """Return values of `agg` that start at twice the number of stages, and double up to one row per micro-batch."""
    stages = config.pipeline_stages
    replicas = config.workers // stages
    max_agg = max(1, config.batch // replicas)

    agg = max(_MIN_DEFAULT_AGG, 2 * stages)
    if uses_delayed_weights(config):
        cut_count = len(config.cuts) if config.cuts else (config.segments or 1) - 1
        agg = max(agg, cut_count)
    candidates = []
    while agg < max_agg:
        candidates.append(agg)
        agg *= 2
    return [*candidates, max_agg]


def _count_costs(job: Job, hardware: Hardware, agg: int) -> CostModel:
    """Return a cost model that rests on counts alone: its devices and links run at nominal speeds."""
    config = job.config
    stages = config.pipeline_stages
    typical_shape, largest_shape = _estimate_shapes(job, agg * config.workers // stages)

    counted_typical_shape = hardware.limit_rows(typical_shape)
    typical_counts = hardware.count_units(counted_typical_shape)
    nominal_timings = NOMINAL_SPEEDS[config.device].estimate_timings(typical_counts)

    counted_largest_shape = hardware.limit_rows(largest_shape)
    largest_scale = largest_shape.rows / counted_largest_shape.rows
    if config.device == "cpu":
        largest_scale *= _CPU_FRAGMENTATION

    return CostModel(
        job=job,
        agg=agg,
        typical_counts=typical_counts,
        typical_scale=typical_shape.rows / counted_typical_shape.rows,
        largest_counts=hardware.count_units(counted_largest_shape),
        largest_scale=largest_scale,
        unit_work=nominal_timings.units,
        timings=[nominal_timings] * stages,
        memory=hardware.memory,
        baseline_bytes=hardware.baseline_bytes,
        bytes_per_link=hardware.bytes_per_link,
        link_speed=lambda first, second: _NOMINAL_LINK,
    )


def _add_device_timings(costs: CostModel, hardware: Hardware) -> CostModel:
    """Return `costs` with the hardware's own timings and links in place of the nominal ones."""
    typical_shape, _ = _estimate_shapes(costs.job, costs.agg * costs.replicas)
    timings = hardware.time_units(hardware.limit_rows(typical_shape))
    return replace(costs, timings=timings, link_speed=hardware.link_speed)


def _estimate_shapes(job: Job, micro_batches_per_step: int) -> tuple[BatchShape, BatchShape]:
    """Return the shapes of a typical micro-batch and of the largest one.

    The seed plays no part, so runs that differ only in their seed share a plan.
    """
    examples = job.train
    batcher = MicroBatcher(job.config, examples, micro_batches_per_step)
    full_step_size = min(job.config.batch, job.order.epoch_size)
    shapes = []
    for step in job.order.sample_steps(_SAMPLED_STEPS):
        if len(step) == full_step_size:
            shapes += [batcher.shape(micro_batch) for micro_batch in batcher.split_step(step)]

    rows, lengths, targets = np.array(shapes, np.int64).T
    mean_rows = max(1, round(rows.mean()))
    typical = BatchShape(
        rows=mean_rows,
        length=min(round((rows * lengths).mean() / mean_rows), int(lengths.max())),
        targets=min(round((rows * targets).mean() / mean_rows), int(targets.max())),
    )

    # The sampled steps may have missed the longest example.
    longest_example = BatchShape(rows=1, length=examples.max_length, targets=int(examples.target_counts.max()))
    largest = max([*shapes, longest_example], key=lambda shape: shape.rows * (shape.length + shape.targets))
    return _make_runnable(typical), _make_runnable(largest)


def _make_runnable(shape: BatchShape) -> BatchShape:
    """Return `shape` with the two tokens and one target that a dummy batch needs at least."""
    return BatchShape(rows=int(shape.rows), length=max(int(shape.length), 2), targets=max(int(shape.targets), 1))
