"""Results as text for the terminal."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from raypipe.console.answers import format_answers
from raypipe.messages import plural
from raypipe.results.tables import Result


def format_training_summary(result: Result) -> str:
    """Return the lines that end a training run: an answer before and after, its speed and metrics, and its files."""
    seconds = result.metrics["total_time"]
    steps = max([0, *result.steps["step"], *result.evals["step"]])  # steps.parquet may have lost rows
    headline = f"Trained {plural(steps, 'step')} in {format_duration(seconds)}"
    listed_seconds = result.steps["seconds"].sum()
    if listed_seconds:
        speed = f"{result.steps['tokens'].sum() / listed_seconds:,.0f} tokens/s"
        rated = result.steps.dropna(subset="mfu")
        if len(rated):
            mfu = (rated["mfu"] * rated["seconds"]).sum() / rated["seconds"].sum()
            speed += f", MFU {mfu:.0%} of the measured matrix speed"
        headline += f" ({speed})"
    lines = format_answers(result)
    which = f" (step {result.metrics['best_step']}, the best saved step)" if "best_step" in result.metrics else ""
    lines += [f"{headline}: {format_metrics(result.metrics)}", f"Model:   {result.path / 'model'}{which}"]
    if (result.path / "adapter").is_dir():
        lines.append(f"Adapter: {result.path / 'adapter'}")
    lines.append(f"Results: {result.path} (steps.parquet, evals.parquet, config.yaml, logs/)")
    return "\n".join(lines)


def format_evaluation_summary(result: Result) -> str:
    """Return a table of the evaluations, and where their files are."""
    evals = result.evals.drop(columns=["epoch", "total_time"])
    table = [list(evals.columns)]
    for row in evals.values:
        table.append([_format_cell(value) for value in row])
    lines = align_columns(table)
    lines.append(f"Results: {result.path / 'evals.parquet'}")
    if (result.path / "predictions").is_dir():
        lines.append(f"Predictions: {result.path / 'predictions'}")
    return "\n".join(lines)


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Return the metrics in one line, without the training time and the best step."""
    return ", ".join(
        f"{name} {value:.5g}" for name, value in metrics.items() if name not in ("total_time", "best_step")
    )


def format_duration(seconds: float) -> str:
    """Return "12.3 s", or from a minute on "0:12:34"."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    return str(timedelta(seconds=round(seconds)))


def align_columns(table: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table, with its first column aligned to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        lines.append("  ".join(cells))
    return lines


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value % 1 == 0:
        return f"{value:.0f}"
    return f"{value:.5g}"
