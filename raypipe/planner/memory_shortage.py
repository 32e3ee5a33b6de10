"""Saying by how much a plan misses its memory, and what would help."""

from collections.abc import Sequence

from raypipe.engine.job import Job
from raypipe.planner.search import excess
from raypipe.schedules.plan import Plan


def describe_shortage(plan: Plan, job: Job, memory: Sequence[int]) -> str | None:
    over, stage = max((over, stage) for stage, over in enumerate(excess(plan, memory)))
    if not over:
        return None
    config = job.config
    frozen = config.lora is not None or config.freeze
    remedies = {
        "use a pipelined alg, such as sync": config.alg == "ddp",
        "use more stages": config.alg != "ddp" and plan.stages <= len(job.graph.cut_points),
        "set cuts=auto": config.cuts is not None and config.alg != "ddp",
        "leave out recompute": config.recompute not in (None, True),
        "leave out alg": config.alg in ("gpipe", "interleaved", "zero_bubble"),
        "use alg=stale, which holds no copies": config.is_asynchronous and config.alg != "stale",
        "raise agg": plan.agg * plan.replicas < config.batch,
        "train adapters (lora=true)": config.lora is None,
        "set frozen_precision=bf16": frozen and config.frozen_precision == "fp32",
        "set optimizer.name=adafactor": config.lora is None and "adam" in config.optimizer.name,
        "set precision=bf16": config.precision == "fp32",
        "lower data.max_length": config.data.max_length is not None,
    }
    helpful = [remedy for remedy, applies in remedies.items() if applies] or ["raise memory"]
    need, lack, room = map(format_bytes, (plan.forecast[stage].memory, over, memory[stage]))
    return (
        f"Stage {stage} is predicted to need {need}, which is {lack} more than its {room} of memory. "
        f"To fit, {', or '.join(helpful)}."
    )


def format_bytes(count: int) -> str:
    unit, size = next(
        ((unit, size) for unit, size in (("GiB", 2**30), ("MiB", 2**20)) if count >= size), ("KiB", 2**10)
    )
    return f"{count / size:.1f} {unit}"
