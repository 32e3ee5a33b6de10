"""Getting a checked plan for stages that are up, or for `raypipe plan` one for hardware that is not at hand."""

from dataclasses import replace

from raypipe.config import Config, HardwareConfig
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.console.summaries import plan_table
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import ConfigError
from raypipe.io.cache import cached_json
from raypipe.planner.choose import choose_plan
from raypipe.planner.hardware import DescribedHardware, Hardware, MeasuredHardware
from raypipe.planner.layout import check_layout
from raypipe.planner.memory_shortage import describe_shortage
from raypipe.preflight.split import is_small_enough_to_verify, verify_split
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.launcher import Launcher, cluster_launcher
from raypipe.runtime.resources import with_transport
from raypipe.schedules.plan import Plan
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.python_objects import CUSTOM_TASK
from raypipe.version import VERSION

_PROCESS_BYTES = 500 << 20


def with_site(job: Job, site: Launcher) -> Job:
    """The job with its devices decided. Cuts that don't suit them are refused before any stage starts."""
    config = site.decided(job.config)
    check_layout(config, job.graph, config.pipeline_stages)
    return replace(job, config=config)


def plan_on(job: Job, pipeline: Pipeline, display: Display) -> tuple[Job, Plan]:
    """The plan, and the job with that plan's choices written into its config."""
    pipeline.send_files(job.manifest, display.say)
    display.status("Planning")
    half = job.config.device == "cuda" and all(device.has_bf16 for device in pipeline.devices)
    job = replace(job, config=job.config.with_changes(precision=job.config.precision or ("bf16" if half else "fp32")))
    job, plan = _fitted(job, MeasuredHardware(job, pipeline), display)
    _check_split(job, plan, display)
    return job, plan


def _check_split(job: Job, plan: Plan, display: Display) -> None:
    if not is_small_enough_to_verify(job):
        display.say("The model is too large to rehearse, so only its dry run vouches for these cuts.")
        return
    display.status("Checking the split")
    config = job.config
    model = job.model.identity, config.lora, config.freeze, bool(job.graph.units_needing_grad)
    key = "rehearsed", VERSION, model, plan.cuts, plan.placement, config.task, config.data.pack
    # A user's own code may have changed since the last time.
    if not (
        verify_split(job, plan)
        if config.task == CUSTOM_TASK
        else cached_json(key, lambda: verify_split(job, plan) or None)
    ):
        display.warn("The model does not run on stand-in weights, so only its dry run vouches for these cuts.")


def run_planning(config: Config, display: Display, chatter: LogCapture) -> str:
    chatter.capture()
    job = prepare(config, display, Purpose.INSPECT).job
    if config.hardware == HardwareConfig():
        display.status("Starting Ray")
        with cluster_launcher() as site:
            if _is_at_hand(job, site.cluster):
                job = with_site(job, site)
                with site.pipeline(job.config, display.say) as pipeline:
                    return plan_table(*plan_on(job, pipeline, display), described=False)
    return plan_table(*plan_described(job, display), described=True)


def plan_described(job: Job, display: Display) -> tuple[Job, Plan]:
    config = job.config
    display.status("Planning for devices that are not at hand")
    listed = [len(each) for each in (config.memory, config.hardware.tflops) if isinstance(each, list)]
    if not (stages := config.stages or max(listed, default=0)):
        raise ConfigError("This run needs devices that are not at hand. Describe them, as in stages=8 memory=11GiB.")
    settings = job.config.with_changes(
        stages=stages, device=config.device or "cuda", precision=config.precision or "fp32"
    )
    job = replace(job, config=with_transport(settings))
    return _fitted(job, DescribedHardware(job), display)


def _fitted(job: Job, hardware: Hardware, display: Display) -> tuple[Job, Plan]:
    """A forecast can be wrong, so only a cap that the user set makes it refuse."""
    plan = choose_plan(job, hardware)
    if problem := describe_shortage(plan, job, hardware.memory):
        if job.config.memory is not None:
            raise ConfigError(problem)
        display.warn(problem)
    choices = {"cuts": plan.cuts, "placement": plan.placement, "agg": plan.agg, "schedule": plan.schedule}
    recompute = len(plan.recomputed) == len(plan.segments) or plan.recomputed or False
    return replace(job, config=job.config.with_changes(**choices, recompute=recompute)), plan


def _is_at_hand(job: Job, cluster: Cluster) -> bool:
    config, gpus = job.config, sum(cluster.gpus)
    if cluster.limits is not None and not sum(cluster.cpus):  # planning launches no node
        return False
    if config.device == "cuda" or (config.device is None and gpus):
        return 0 < (config.stages or gpus / config.replicas) * config.replicas * config.gpus_per_stage <= gpus
    workers = (config.stages or 2) * config.replicas
    caps = sum(config.memory) * config.replicas if isinstance(config.memory, list) else (config.memory or 0) * workers
    weights = sum(each.numel * each.dtype.itemsize * (1 + each.trained) for each in job.graph.weights.values())
    too_large = weights * config.replicas + workers * _PROCESS_BYTES > cluster.memory
    return not too_large and not (caps > cluster.memory and workers > sum(cluster.cpus))
