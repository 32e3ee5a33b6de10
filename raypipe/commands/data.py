"""`raypipe data`: how long the examples are, what truncation takes, and what padding costs."""

import numpy as np
import pyarrow.compute as pc

from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.console.summaries import align_columns
from raypipe.data.batching import MicroBatcher, sampled_steps
from raypipe.data.rows import ExampleTable
from raypipe.trainer.preparation import Purpose, prepare

_PERCENTILES = (50, 75, 90, 99, 100)
_SAMPLED_STEPS = 256
_USUAL_AGG = 4
_LISTED = 8


def describe(config: Config, display: Display, chatter: LogCapture) -> str:
    chatter.capture()
    prepared = prepare(
        config.with_changes(data=config.data.model_copy(update={"pack": False})), display, Purpose.INSPECT
    )
    job, parts = prepared.job, []
    config, data = job.config, job.config.data
    splits = [(job.train, data.max_length)] if data.train else []
    splits += [(rows, data.eval_max_length or data.max_length) for rows in job.evals.values()]
    can_pack = "data.pack" in getattr(job.task, "options", ())
    for (key, read), (rows, limit) in zip(prepared.read.items(), splits, strict=True):
        title = f"{key} has {', '.join(_counted(count, unit) for unit, count in read.items())}"
        parts.append(_split(config, title, rows, limit, can_pack) + _classes(rows, prepared.labels))
    return "\n\n".join(parts)


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"


def _split(config: Config, title: str, rows: ExampleTable, limit: int | None, can_pack: bool) -> str:
    lengths = [
        (name, *(f"{int(each):,}" for each in np.percentile(values, _PERCENTILES, method="inverted_cdf")))
        for name, values in zip(("input", "target"), rows.untruncated_lengths, strict=True)
        if values.max() > 1
    ]
    width = limit or rows.longest
    layouts = [(f"padded to {width:,}", f"{rows.lengths.mean() / width:.1%}", "1.00")]
    layouts += [("padded by micro-batch", *_density(config, rows, False))]
    layouts += [("packed", *_density(config, rows, True))] if can_pack else []
    cut = f"{rows.truncated:,} ({rows.truncated / len(rows):.1%}) truncated" + f" at {limit}" * bool(limit)
    tables = (
        [("tokens", "50%", "75%", "90%", "99%", "max"), *lengths],
        [("rows", "density", "examples per row"), *layouts],
    )
    lines = [f"  {line}" for table in tables for line in align_columns(table)]
    return "\n".join([f"{title}: {_counted(len(rows), 'example')}, {cut}", *lines])


def _classes(rows: ExampleTable, names: list[str] | None) -> str:
    """Of many, the commonest and the rarest: a misspelt label is a rare class."""
    if not names:
        return ""
    labels = pc.list_flatten(rows.table["labels"]).to_numpy()
    counts = np.bincount(labels[labels >= 0], minlength=len(names))
    table = [(names[each], f"{counts[each]:,}") for each in np.argsort(-counts, kind="stable")]
    shown = table if len(table) <= 2 * _LISTED else [*table[:_LISTED], ("...", ""), *table[-_LISTED:]]
    return "".join(f"\n  {line}" for line in align_columns([("class", "examples"), *shown]))


def _density(config: Config, rows: ExampleTable, pack: bool) -> tuple[str, str]:
    """The share of real tokens, and the examples in a row, in micro-batches as training would make them."""
    settings = config.with_changes(data=config.data.model_copy(update={"pack": pack}))
    batching = MicroBatcher(settings, rows, (config.agg or _USUAL_AGG) * config.replicas)
    steps = sampled_steps(len(rows), config.batch, _SAMPLED_STEPS)
    order = np.concatenate(steps)
    shapes = [batching.shape(group) for step in steps for group in batching.split_step(step)]
    density = rows.lengths[order].sum() / sum(each.tokens for each in shapes)
    return f"{density:.1%}", f"{len(order) / sum(each.rows for each in shapes):.2f}"
