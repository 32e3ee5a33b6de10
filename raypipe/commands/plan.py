"""`raypipe plan`: the plan for the devices that are connected, or for hardware that the config describes."""

from raypipe.config import Config, Devices, HardwareConfig
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.console.summaries import format_duration
from raypipe.engine.job import Job, Workload
from raypipe.errors import ConfigError, LinkSetupError
from raypipe.messages import format_list_setting
from raypipe.planner.describe import CHART_LEGEND, format_bytes
from raypipe.planner.hardware import DescribedHardware
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.launcher import Launcher, open_cluster_launcher
from raypipe.runtime.resources import DEFAULT_CPU_STAGES
from raypipe.schedules.plan import Plan, Segment
from raypipe.trainer.planning import MAX_LISTED_SEGMENTS, describe_plan_briefly, make_plan, plan_for_hardware
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.stages import fall_back_to_gloo, start_stages

_PROCESS_BYTES = 500 << 20
"""The memory of a stage's process before it holds any weight."""


def plan_and_describe(config: Config, display: Display) -> str:
    """Return the plan as text. The devices are measured if the cluster has them, and simulated otherwise."""
    workload = prepare(config, display, Purpose.INSPECT).workload
    if config.hardware == HardwareConfig():
        display.start_phase("Starting Ray")
        with open_cluster_launcher() as launcher:
            if _has_devices_for(workload, launcher.cluster):
                try:
                    return _measure_and_describe(workload, launcher, display)
                except LinkSetupError as error:
                    return _measure_and_describe(fall_back_to_gloo(error, workload, display), launcher, display)
    job, plan = plan_for_described_devices(workload, display)
    return _describe_plan(job, plan, is_simulated=True)


def _measure_and_describe(workload: Workload, launcher: Launcher, display: Display) -> str:
    devices = launcher.choose_devices(workload.config)
    with start_stages(launcher, workload, devices, display) as (job, pipeline):
        return _describe_plan(job, make_plan(job, pipeline, display), is_simulated=False)


def plan_for_described_devices(workload: Workload, display: Display) -> tuple[Job, Plan]:
    """Plan for the devices that `stages`, `memory` and `hardware.*` describe."""
    config = workload.config
    display.start_phase("Planning for simulated devices")
    list_lengths = [len(value) for value in (config.memory, config.hardware.tflops) if isinstance(value, list)]
    stages = config.stages or max(list_lengths, default=0)
    if stages == 0:
        raise ConfigError(
            "This run needs devices that are not available here. Describe them, as in stages=8 memory=11GiB."
        )
    job = workload.to_job(resolve(config, Devices.of(config, config.device or "cuda", stages)))
    return job, plan_for_hardware(job, DescribedHardware(job), display)


def _has_devices_for(workload: Workload, cluster: Cluster) -> bool:
    """Return whether the nodes that are up could hold the run. Planning launches no node."""
    config = workload.config
    if cluster.limits is not None and sum(cluster.cpus_by_node) == 0:
        return False

    gpus = sum(cluster.gpus_by_node)
    if config.device == "cuda" or (config.device is None and gpus > 0):
        stages = config.stages or gpus / config.replicas
        return 0 < stages * config.replicas * config.gpus_per_stage <= gpus

    workers = (config.stages or DEFAULT_CPU_STAGES) * config.replicas
    weight_bytes = 0
    for weight in workload.graph.weights.values():
        copies = 2 if weight.trained else 1  # with its gradient
        weight_bytes += copies * weight.nbytes
    if weight_bytes * config.replicas + workers * _PROCESS_BYTES > cluster.memory:
        return False

    if isinstance(config.memory, list):
        requested_bytes = sum(config.memory) * config.replicas
    else:
        requested_bytes = (config.memory or 0) * workers
    return requested_bytes <= cluster.memory  # otherwise it describes other machines


def _describe_plan(job: Job, plan: Plan, is_simulated: bool) -> str:
    lines = [describe_plan_briefly(job, plan), "", *_stage_table(job, plan), ""]
    for stage, timeline in enumerate(plan.chart):
        lines.append(f"{stage:>3} {timeline}")
    lines += [f"    {CHART_LEGEND}", ""]

    for tie in plan.ties:
        lines.append(f"Stages {list(tie.stages)} each hold a copy of {', '.join(tie.parameters)}.")
    if len(plan.segments) > MAX_LISTED_SEGMENTS:
        settings = f"cuts={format_list_setting(plan.cuts)} placement={format_list_setting(plan.placement)}"
        lines.append(f"In full: {settings}")

    basis = f"Simulated from counted arithmetic, at {_describe_speeds(job)}" if is_simulated else "Predicted"
    forecast = f"{basis}: {_format_seconds(plan.step_seconds)} s a step, {_describe_throughput(job, plan)}"
    if job.config.data.train:
        forecast += f", {format_duration(plan.step_seconds * job.steps)} for {job.steps:,} steps"
    lines.append(f"{forecast}.")
    return "\n".join(lines)


def _describe_speeds(job: Job) -> str:
    tflops = [f"{speed.flops_per_second / 1e12:g}" for speed in DescribedHardware(job).speeds]
    return f"hardware.tflops={tflops[0] if len(set(tflops)) == 1 else format_list_setting(tflops)}"


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.3g}" if seconds < 100 else f"{seconds:.0f}"


def _describe_throughput(job: Job, plan: Plan) -> str:
    rows_per_second = min(job.config.batch, job.order.epoch_size) / plan.step_seconds
    if job.task.large_inputs:
        return f"{rows_per_second:,.1f} rows a second"
    return f"{rows_per_second * job.train.token_counts.mean():,.0f} tokens a second"


def _stage_table(job: Job, plan: Plan) -> list[str]:
    """Return a line for each stage, with its numbers aligned to the right and its modules last."""
    numbers = [["stage", "parameters", "memory", "idle", "weights", "gradients", "optimizer", "activations"]]
    modules = ["modules"]
    for stage, forecast in enumerate(plan.forecast):
        totals = [str(stage), f"{forecast.parameters:,}", format_bytes(forecast.memory), f"{forecast.idle:.0%}"]
        parts = [forecast.weight_memory, forecast.gradient_memory, forecast.optimizer_memory]
        numbers.append([*totals, *map(format_bytes, [*parts, forecast.activation_memory])])
        segments = [_describe_segment(job, plan.segments[index]) for index in plan.segments_on(stage)]
        modules.append("; ".join(segments))

    widths = [max(map(len, column)) for column in zip(*numbers, strict=True)]
    lines = []
    for cells, module_names in zip(numbers, modules, strict=True):
        lines.append("  ".join([*map(str.rjust, cells, widths), module_names]))
    return lines


def _describe_segment(job: Job, segment: Segment) -> str:
    last_module = job.graph.units[segment.end - 1].last_name
    text = last_module if last_module == segment.begins_at else f"{segment.begins_at} to {last_module}"
    if segment.recomputed_blocks:
        text += f" ({len(segment.recomputed_blocks)} recomputed)"
    return text
