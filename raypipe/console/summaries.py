"""Plans and results in words."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from raypipe.engine.job import Job
from raypipe.messages import format_list_setting
from raypipe.planner.chart import LEGEND
from raypipe.planner.memory_shortage import format_bytes
from raypipe.results.result import Result
from raypipe.schedules.plan import Plan, Segment

_LISTED = 9


def plan_line(job: Job, plan: Plan) -> str:
    config = job.config
    devices = f"{plan.stages} stage{'s' * (plan.stages > 1)}" + (f" x {plan.replicas} replicas" * (plan.replicas > 1))
    link = f" over {config.transport}" if plan.workers > 1 else ""
    layout = f", cuts {_bracketed(plan.cuts)}, placement {_bracketed(plan.placement)}" if plan.cuts else ""
    recompute = f", recompute {_bracketed(plan.recomputed)}" if plan.recomputed else ""
    order = f"{config.alg} with no flush" if config.is_asynchronous else f"schedule {plan.schedule}"
    return (
        f"Plan: {devices} on {config.device}{link}, {config.precision}, {order}, "
        f"batch {config.batch}, agg {plan.agg}{layout}{recompute}"
    )


def _bracketed(items: Sequence[object]) -> str:
    shown = items if len(items) <= _LISTED else [*items[:3], f"... {len(items) - 4} more ...", items[-1]]
    return f"[{', '.join(map(str, shown))}]"


def plan_table(job: Job, plan: Plan, described: bool) -> str:
    def span(segment: Segment) -> str:
        last = job.graph.units[segment.end - 1].last_name
        return last if last == segment.begins_at else f"{segment.begins_at} to {last}"

    table = [("stage", "parameters", "memory", "idle", "modules")]
    for stage, forecast in enumerate(plan.forecast):
        modules = "; ".join(span(plan.segments[index]) for index in plan.segments_on(stage))
        table.append(
            (str(stage), f"{forecast.parameters:,}", format_bytes(forecast.memory), f"{forecast.idle:.0%}", modules)
        )
    widths = [max(len(row[column]) for row in table) for column in range(4)]
    lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]) for row in table]
    ties = [f"Stages {list(tie.stages)} each hold a copy of {', '.join(tie.parameters)}." for tie in plan.ties]
    drawing = [f"{stage:>3} {line}" for stage, line in enumerate(plan.chart)]
    total = f", {_duration(plan.step_seconds * job.steps)} for {job.steps:,} steps" if job.config.data.train else ""
    basis = "Simulated from counted arithmetic, for devices that are not at hand" if described else "Predicted"
    time = f"{basis}: {plan.step_seconds:.3g} s a step{total}."
    lists: dict[str, Sequence[object]] = {"cuts": plan.cuts, "placement": plan.placement, "recompute": plan.recomputed}
    whole = " ".join(f"{key}={format_list_setting(items)}" for key, items in lists.items() if items)
    footer = [*ties, *[f"In full: {whole}"] * (len(plan.segments) > _LISTED), time]
    return "\n".join([plan_line(job, plan), "", *lines, "", *drawing, f"    {LEGEND}", "", *footer])


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in metrics.items() if name != "total_time")


def result_summary(result: Result) -> str:
    steps, seconds = len(result.steps), result.metrics["total_time"]
    speed = f" ({result.steps['tokens'].sum() / seconds:,.0f} tokens/s)" if seconds else ""
    return "\n".join(
        [
            f"Trained {steps:,} step{'s' * (steps != 1)} in {_duration(seconds)}{speed}: {format_metrics(result.metrics)}",
            f"Model:   {result.path / 'model'}",
            *([f"Adapter: {result.path / 'adapter'}"] if (result.path / "adapter").is_dir() else []),
            f"Results: {result.path} (steps.parquet, evals.parquet, config.yaml, logs/)",
        ]
    )


def evaluation_summary(result: Result) -> str:
    table = result.evals.drop(columns=["epoch", "total_time"])
    cells = [
        [each if isinstance(each, str) else f"{each:.5g}" if each % 1 else f"{each:.0f}" for each in row]
        for row in table.values
    ]
    predictions = result.path / "predictions"
    places = [f"Results: {result.path / 'evals.parquet'}", *[f"Predictions: {predictions}"] * predictions.is_dir()]
    return "\n".join([*align_columns([list(table.columns), *cells]), *places])


def align_columns(table: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
