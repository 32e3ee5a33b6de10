"""Getting a plan for a job, and checking that it fits in memory and splits the model exactly."""

from collections.abc import Sequence

from raypipe.console.display import Display
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import MemoryShortageError
from raypipe.io.cache import cached_json
from raypipe.messages import plural
from raypipe.planner.choose import can_fit, choose_plan
from raypipe.planner.describe import describe_shortage
from raypipe.planner.hardware import DescribedHardware, Hardware, MeasuredHardware
from raypipe.preflight.cuts import is_small_enough_to_verify, verify_cuts
from raypipe.schedules.plan import Plan
from raypipe.trainer.python_objects import CUSTOM_TASK
from raypipe.trainer.remedies import RemedySearch, describe_remedies
from raypipe.version import VERSION

MAX_LISTED_SEGMENTS = 9
"""A longer list of cuts or stages is shortened on the screen."""

_MIN_KTO_ROWS = 4


def make_plan(job: Job, pipeline: Pipeline, display: Display, must_fit: bool = False, was_warned: bool = False) -> Plan:
    """Measure the devices of `pipeline`, and return a verified plan for them.

    `was_warned` says that the user knows already that it will not fit.
    """
    display.start_phase("Planning")
    hardware = MeasuredHardware(job, pipeline)
    is_known = was_warned and not must_fit
    plan = choose_plan(job, hardware) if is_known else plan_for_hardware(job, hardware, display, must_fit)
    check_cuts(job, plan, display)
    return plan


def check_fit(job: Job, pipeline: Pipeline, display: Display) -> bool:
    """Return whether the job fits, or else warn or refuse as `make_plan` would. This needs no weights."""
    display.start_phase("Checking that the model fits")
    hardware = DescribedHardware.like(job, MeasuredHardware(job, pipeline))
    return can_fit(job, hardware) or not describe_shortage(plan_for_hardware(job, hardware, display), hardware.memory)


def plan_for_hardware(job: Job, hardware: Hardware, display: Display, must_fit: bool = False) -> Plan:
    """Return the best plan.

    A forecast can be wrong, so a plan that does not fit is refused only if `memory` is set, or with `must_fit`.
    """
    plan = choose_plan(job, hardware)
    if job.config.offload_embedding and job.config.device == "cuda" and not plan.host_weights:
        display.warn("offload_embedding has no effect, since the embedding is trained, or is tied to the head.")
    shortage = describe_shortage(plan, hardware.memory)
    if shortage is None:
        return plan
    display.start_phase("Looking for settings that fit")
    shortage += f" {describe_remedies(RemedySearch(job, hardware).find_remedies())}"
    if job.config.memory is not None or must_fit:
        raise MemoryShortageError(shortage)
    display.warn(shortage)
    return plan


def check_cuts(job: Job, plan: Plan, display: Display) -> None:
    """Raise `ConfigError` if, on dummy weights, the split model differs from the whole one."""
    if not is_small_enough_to_verify(job):
        display.info("The model is too large to check on dummy weights, so only its dry run vouches for these cuts.")
        return
    display.start_phase("Checking the split")
    config = job.config
    if config.task == CUSTOM_TASK:  # a user's own code may have changed since the last time
        verified = verify_cuts(job, plan)
    else:
        lora = None if config.lora is None else config.lora.model_dump(exclude={"r", "alpha", "merge"})
        model = (job.model.identity, lora, config.freeze, config.train_towers, bool(job.graph.units_needing_grad))
        key = ("verified split", VERSION, model, plan.cuts, plan.placement, config.task, config.data.pack)
        verified = cached_json(key, lambda: verify_cuts(job, plan) or None)  # None is not cached
    if not verified:
        display.warn("The model does not run on dummy weights, so only its dry run vouches for these cuts.")


def warn_of_small_micro_batches(job: Job, plan: Plan, display: Display) -> None:
    """Warn if `agg` leaves KTO few rows for its reference point."""
    config = job.config
    micro_batches = plan.agg * plan.replicas
    if config.task == "kto" and config.batch < _MIN_KTO_ROWS * micro_batches:
        display.warn(
            f"task=kto estimates its reference point in each micro-batch, and batch={config.batch} with agg={plan.agg} "
            f"gives it fewer than {_MIN_KTO_ROWS} rows. For a steadier one, set batch={_MIN_KTO_ROWS * micro_batches} "
            "or a lower agg."
        )


def describe_plan_briefly(job: Job, plan: Plan) -> str:
    """Return the plan in one line."""
    config = job.config
    devices = plural(plan.stages, "stage")
    if plan.replicas > 1:
        devices += f" x {plan.replicas} replicas"
    devices += f" on {config.device}"
    if plan.workers > 1:
        devices += f" over {config.transport}"

    schedule = f"{config.alg} with no flush" if config.is_asynchronous else f"schedule {plan.schedule}"
    parts = [devices, config.precision, schedule, f"batch {config.batch}", f"agg {plan.agg}"]
    if job.auto_packed_width or config.data.pack:
        parts.append("packed" if config.data.pack else "auto-packed")
    if plan.cuts:
        parts.append(f"cuts {_shortened_list(plan.cuts)}")
        parts.append(f"placement {_shortened_list(plan.placement)}")
    blocks = {block for segment in plan.segments for block in segment.recomputed_blocks}
    if blocks:
        parts.append(f"recompute {len(blocks)} of {len(job.graph.find_blocks(0, len(job.graph.units)))} blocks")
    nested = [index for index, segment in enumerate(plan.segments) if segment.nested]
    if nested:
        parts.append(f"nested {_shortened_list(nested)}")
    if plan.host_weights:
        parts.append("embedding on the host")
    return f"Plan: {', '.join(parts)}"


def _shortened_list(items: Sequence[object]) -> str:
    if len(items) > MAX_LISTED_SEGMENTS:
        items = [*items[:3], f"... {len(items) - 4} more ...", items[-1]]
    return f"[{', '.join(map(str, items))}]"
