"""The planner's entry point: from a job and its hardware to a plan."""

from dataclasses import replace
from functools import partial
from operator import attrgetter

from raypipe.config import ResolvedConfig
from raypipe.config.schema import Recompute
from raypipe.data.batching import BatchShape
from raypipe.engine.cpu_heap import choose_heap
from raypipe.engine.devices import LinkSpeed
from raypipe.engine.job import Job
from raypipe.planner.costs import NOMINAL_SPEEDS, CostModel, UnitCounts, count_weight_bytes
from raypipe.planner.describe import draw_chart
from raypipe.planner.forecast import compute_excess_bytes, make_forecaster
from raypipe.planner.hardware import DescribedHardware, Hardware
from raypipe.planner.images import (
    compute_tower_factor,
    make_measurable,
    scale_tower_timings,
    scale_tower_work,
    take_tower,
)
from raypipe.planner.layout import Layout, check_layout, uses_delayed_weights
from raypipe.planner.search import PlanSearch
from raypipe.planner.shapes import list_costly_shapes, sample_shapes
from raypipe.schedules import SCHEDULES
from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.build import build_evaluation_program, build_training_program
from raypipe.schedules.check import check_program
from raypipe.schedules.plan import PassCosts, Plan
from raypipe.tasks.preference.policy_task import PolicyTask

_MIN_DEFAULT_AGG = 4
_MAX_TIMED_SECONDS = 2.0  # of one unit, at the nominal speed
_MIN_TIMED_LENGTH = 64
_NOMINAL_LINK = LinkSpeed(latency=0.0, bytes_per_second=1e10)


def choose_plan(job: Job, hardware: Hardware) -> Plan:
    """Return the fastest plan that fits in memory, or else the one that comes nearest to fitting.

    The plan's programs are checked for deadlocks before it is returned.
    """
    config = job.config
    agg = config.agg or choose_agg(job, hardware)
    check_layout(config.with_changes(agg=agg), job.graph, config.pipeline_stages)

    counted_costs = costs = offload_as_needed(count_costs(job, hardware, agg))
    if costs.weights_fit:  # otherwise even a single unit may be too large to time
        costs = add_device_timings(costs, hardware)
    plan = search_plan(costs, _list_schedules(config), config.recompute, config.segments, refine=costs.weights_fit)
    if costs.weights_fit and not _fits(plan, costs):  # the search for speed may have missed what `can_fit` finds
        lean = _search_lean_plan(counted_costs)
        search = PlanSearch(costs, config.recompute)
        plan = search.pick_best([plan, search.finish(search.evaluate(lean.schedule, Layout.of(lean)))])

    check_program(build_training_program(plan))
    check_program(build_evaluation_program(plan))
    _, simulation = make_forecaster(plan, costs).forecast(plan)
    plan = replace(plan, chart=draw_chart(simulation))
    return add_speeds(plan, costs, hardware)


def add_speeds(plan: Plan, costs: CostModel, hardware: Hardware) -> Plan:
    """Return `plan` with the two figures from which a run tells what share of its devices' speed it reaches."""
    flops = sum(work.flops for unit in costs.typical_counts for work in unit.passes) * costs.typical_scale
    tokens = costs.typical_shape.tokens
    return replace(plan, flops_per_token=flops / tokens, matrix_flops_per_second=sum(hardware.matrix_speeds()))


def can_fit(job: Job, hardware: Hardware, max_length: int | None = None) -> bool:
    """Return whether `choose_plan` would find a plan that fits, if need be with the rows cut to `max_length`.

    It looks for no fast plan, and so takes much less time.
    """
    config = job.config
    graph = job.graph
    host_weights = list_offloadable_weights(job)
    on_device = [weight for name, weight in graph.weights.items() if name not in host_weights]
    if sum(sum(count_weight_bytes(job, weight)) for weight in on_device) > sum(hardware.memory):
        return False
    agg = config.agg or _list_agg_candidates(config)[-1]
    check_layout(config.with_changes(agg=agg), graph, config.pipeline_stages)
    costs = offload_as_needed(count_costs(job, hardware, agg, max_length))
    return _fits(_search_lean_plan(costs), costs)


def _fits(plan: Plan, costs: CostModel) -> bool:
    return not any(compute_excess_bytes(plan, costs.memory))


def _search_lean_plan(costs: CostModel) -> Plan:
    """Return a plan that fits, if a short search finds one, under the schedule that takes the least memory."""
    config = costs.job.config
    search = partial(search_plan, costs, _list_schedules(config)[:1], config.recompute, _count_lean_segments(config))
    plan = search(refine=False)
    is_near = sum(stage.memory for stage in plan.forecast) < sum(costs.memory)
    return search(refine=True) if is_near and not _fits(plan, costs) else plan


def _count_lean_segments(config: ResolvedConfig) -> int | None:
    if config.segments is None and not config.is_asynchronous:  # there, tied weights may need more segments than stages
        return config.pipeline_stages
    return config.segments


def list_offloadable_weights(job: Job) -> tuple[str, ...]:
    """Return the weights that a plan may keep in host memory."""
    if job.config.device != "cuda" or job.config.offload_embedding is False:
        return ()
    weights = job.graph.weights
    return tuple(name for name, weight in weights.items() if weight.may_stay_on_host and not weight.trained)


def offload_as_needed(costs: CostModel) -> CostModel:
    """Return `costs` with a frozen embedding in host memory, if that is asked for or would spare recomputation."""
    config = costs.job.config
    host_weights = list_offloadable_weights(costs.job)
    if host_weights and config.offload_embedding is None:
        plan = search_plan(costs, _list_schedules(config)[:1], False, _count_lean_segments(config), refine=False)
        if _fits(plan, costs):
            return costs
    return replace(costs, host_weights=host_weights)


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


def search_plan(
    costs: CostModel, schedules: list[str], recompute: Recompute | None, segments: int | None, refine: bool
) -> Plan:
    """Return the best plan under any of `schedules`, on the user's layout if there is one."""
    search = PlanSearch(costs, recompute)
    layout = check_layout(costs.job.config, costs.job.graph, costs.stages)
    if layout is None:
        return search.run(schedules, segments, refine)
    return search.pick_best([search.finish(search.evaluate(schedule, layout)) for schedule in schedules])


def choose_agg(job: Job, hardware: Hardware) -> int:
    """Return the smallest candidate for `agg` that fits with no more recomputation than is asked for, or the largest.

    No timing has a say in this, because `agg` decides what dropout draws.
    """
    config = job.config
    *candidates, max_agg = _list_agg_candidates(config)
    schedules = _list_schedules(config)
    schedule = schedules[0] if config.recompute else schedules[-1]
    for agg in candidates:
        costs = count_costs(job, hardware, agg)
        if not costs.weights_fit:
            break
        plan = search_plan(costs, [schedule], config.recompute or False, _count_lean_segments(config), refine=False)
        is_forced_to_nest = config.recompute != "nested" and any(segment.nested for segment in plan.segments)
        if _fits(plan, costs) and not (is_forced_to_nest and job.graph.recomputable_units):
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


def count_costs(job: Job, hardware: Hardware, agg: int, max_length: int | None = None) -> CostModel:
    """Return a cost model that rests on counts alone: its devices and links run at nominal speeds."""
    config = job.config
    stages = config.pipeline_stages
    shapes = sample_shapes(job, agg, config.workers // stages)
    typical_shape, largest_shape = shapes.typical, shapes.largest
    if max_length is not None:
        shares_prompts = isinstance(job.task, PolicyTask) and job.task.shares_prompts  # a row then has both answers
        length = min(largest_shape.length, max_length * (2 if shares_prompts else 1))
        typical_shape = largest_shape = largest_shape._replace(
            length=length, targets=min(largest_shape.targets, length)
        )

    counted_typical_shape = _limit_shape(job, hardware, typical_shape)
    typical_scale = typical_shape.tokens / counted_typical_shape.tokens
    tower_scale = compute_tower_factor(shapes.mean_image_tokens / typical_scale, counted_typical_shape)
    typical_counts = scale_tower_work(job, hardware.count_units(counted_typical_shape), tower_scale)
    nominal_timings = NOMINAL_SPEEDS[config.device].estimate_timings(typical_counts)

    return CostModel(
        job=job,
        agg=agg,
        typical_shape=typical_shape,
        largest_shape=largest_shape,
        typical_counts=typical_counts,
        typical_scale=typical_scale,
        tower_scale=tower_scale,
        largest_counts=_count_memory(job, hardware, largest_shape, shapes.most_images),
        unit_work=nominal_timings.units,
        timings=[nominal_timings] * stages,
        memory=hardware.memory,
        baseline_bytes=hardware.baseline_bytes,
        bytes_per_link=hardware.bytes_per_link,
        link_speed=lambda first, second: _NOMINAL_LINK,
        sampled_step_sizes=tuple(shapes.step_sizes),
    )


def _limit_shape(job: Job, hardware: Hardware, shape: BatchShape) -> BatchShape:
    """Return the shape that is measured in the place of `shape`."""
    return hardware.limit_rows(make_measurable(job, shape))


def _count_memory(job: Job, hardware: Hardware, shape: BatchShape, most_images: BatchShape | None) -> list[UnitCounts]:
    """Return each unit's counts on a micro-batch of this shape, scaled up from as many rows as can be measured.

    Those of a vision tower are for the shape `most_images`.
    """
    fragmentation = choose_heap(job.config).fragmentation if job.config.device == "cpu" else 1.0

    def count(other_shape: BatchShape) -> list[UnitCounts]:
        counted_shape = _limit_shape(job, hardware, other_shape)
        factor = fragmentation * shape.tokens / counted_shape.tokens
        *others, head = hardware.count_units(counted_shape)
        head_scratch_factor = fragmentation if job.task.lazy_logits else factor  # the loss takes chunks of one size
        return [*(unit.scale_memory(factor, factor) for unit in others), head.scale_memory(factor, head_scratch_factor)]

    counts_by_shape = map(count, [shape, *list_costly_shapes(job, shape)])
    largest = [max(counts, key=attrgetter("saved_bytes")) for counts in zip(*counts_by_shape, strict=True)]
    if most_images is None:
        return scale_tower_work(job, largest, 0.0)
    counted_shape = _limit_shape(job, hardware, most_images)
    factor = fragmentation * compute_tower_factor(most_images.image_tokens, counted_shape)
    return take_tower(job, largest, scale_tower_work(job, hardware.count_units(counted_shape), factor))


def add_device_timings(costs: CostModel, hardware: Hardware) -> CostModel:
    """Return `costs` with the hardware's own timings and links in place of the nominal ones."""
    shape = _limit_shape(costs.job, hardware, costs.typical_shape)
    excess = max(map(sum, costs.unit_work)) / _MAX_TIMED_SECONDS
    length = max(_MIN_TIMED_LENGTH, round(shape.length / max(excess, 1)))
    if length >= shape.length or isinstance(hardware, DescribedHardware):
        timings = [scale_tower_timings(costs.job, device, costs.tower_scale) for device in hardware.time_units(shape)]
        return replace(costs, timings=timings, link_speed=hardware.link_speed)

    # Long rows would take minutes to time. Shorter ones are timed, and scaled by the counted work.
    shape = BatchShape(shape.rows, length, max(1, shape.targets * length // shape.length), shape.images[-1:])
    short_work = NOMINAL_SPEEDS[costs.job.config.device].estimate_timings(hardware.count_units(shape)).units
    timings = []
    for measured in hardware.time_units(shape):
        units = list(map(scale_timing, measured.units, short_work, costs.unit_work))
        timings.append(measured._replace(units=units))
    return replace(costs, timings=timings, link_speed=hardware.link_speed)


def scale_timing(seconds: PassCosts, timed_work: PassCosts, work: PassCosts) -> PassCosts:
    """Return the time that `work` would take, given that `timed_work` took `seconds`."""
    passes = zip(seconds, timed_work, work, strict=True)
    return PassCosts._make(measured * full / timed if timed else measured for measured, timed, full in passes)
