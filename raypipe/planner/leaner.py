"""Finding a plan that needs less memory than one that has run out of it, and that gives the same result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raypipe.engine.job import Job
from raypipe.planner.choose import choose_plan, list_offloadable_weights
from raypipe.planner.hardware import DescribedHardware
from raypipe.schedules.plan import Plan

_LEANEST_SCHEDULE = "1f1b"


def find_leaner_layout(job: Job, plan: Plan, stage: int | None) -> dict[str, Any] | None:
    """Return the settings of the next plan that is predicted to need less memory, or None if there is none.

    `stage` is the one that was full, or None for all of them together. No device is needed, since memory is counted.
    """

    def predict_bytes(layout: dict[str, Any]) -> int:
        changed_job = replace(job, config=job.config.with_changes(agg=plan.agg, **layout))
        forecast = choose_plan(changed_job, DescribedHardware(changed_job)).forecast
        if stage is None:
            return sum(stage_forecast.memory for stage_forecast in forecast)
        return forecast[stage].memory

    current: dict[str, Any] = {
        "cuts": plan.cuts,
        "placement": plan.placement,
        "recompute": plan.recompute_setting,
        "schedule": plan.schedule,
        "offload_embedding": bool(plan.host_weights),
    }
    current_bytes = predict_bytes(current)
    for changes in _list_changes(job, plan, stage):
        if predict_bytes(current | changes) < current_bytes:
            return current | changes
    return None


def _list_changes(job: Job, plan: Plan, stage: int | None) -> Iterator[dict[str, Any]]:
    """Yield changes of the layout settings, from the one that costs the least time to the one that saves the most."""
    if stage is not None:
        recomputing = {index for index, segment in enumerate(plan.segments) if segment.recomputed_blocks}
        yield {"recompute": sorted({*recomputing, *plan.recomputed, *plan.segments_on(stage)})}

    changes: dict[str, Any] = {"recompute": True}
    if job.config.alg == "sync" and plan.schedule != "seq":
        changes["schedule"] = _LEANEST_SCHEDULE
    yield changes

    yield changes | {"recompute": "nested", "offload_embedding": bool(list_offloadable_weights(job))}
