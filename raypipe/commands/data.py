"""`raypipe data`: how long the examples are, how many are truncated, what padding costs, and what is learnt."""

import numpy as np
import pyarrow.compute as pc

from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.console.marked_text import CLOSING_MARK, OPENING_MARK, format_spans
from raypipe.console.summaries import align_columns
from raypipe.data.batching import MicroBatcher, sample_steps
from raypipe.data.examples import ExampleTable
from raypipe.messages import plural
from raypipe.tasks.hub_task import HubTask
from raypipe.tasks.preference.policy_task import PolicyTask
from raypipe.trainer.preparation import Purpose, prepare

_PERCENTILES = (50, 75, 90, 99, 100)
_SAMPLED_STEPS = 256
_ASSUMED_AGG = 4
_CLASSES_AT_EACH_END = 8


def describe_splits(config: Config, display: Display, show: int = 0, colour: bool = False) -> str:
    """Prepare the training and evaluation data, and describe each split, with its first `show` examples."""
    is_packing_asked_for = config.data.pack
    unpacked = config.data.with_changes(pack=False, auto_pack=config.data.auto_pack and not is_packing_asked_for)
    prepared = prepare(config.with_changes(data=unpacked), display, Purpose.INSPECT)
    workload = prepared.workload
    config = workload.config
    can_pack = "data.pack" in getattr(workload.task, "task_settings", ())
    shares_prompts = isinstance(workload.task, PolicyTask) and workload.task.shares_prompts

    splits = []
    if config.data.train:
        splits.append((workload.train, config.data.max_length))
    for examples in workload.evals.values():
        splits.append((examples, config.data.eval_max_length or config.data.max_length))

    descriptions = []
    for (key, counts), (examples, max_length) in zip(prepared.source_counts.items(), splits, strict=True):
        source_size = ", ".join(plural(count, unit) for unit, count in counts.items())
        title = (
            f"{key} has {source_size}: {plural(len(examples), 'example')}, "
            f"{examples.truncated_count:,} ({examples.truncated_count / len(examples):.1%}) truncated"
        )
        if max_length:
            title += f" at {max_length}"
        lines = _length_table(examples)
        if shares_prompts:
            saved = 1 - examples.lengths.sum() / examples.token_counts.sum()
            lines.append(f"There is no padding, and sharing the prompts spares {saved:.0%} of the tokens.")
        else:
            lines += _padding_table(config, examples, max_length, can_pack)
        if examples is workload.train and workload.auto_packed_width and not shares_prompts:
            lines.append("Training packs these examples by itself (data.auto_pack).")
        if prepared.class_names:
            lines += _class_table(examples, prepared.class_names, config.task == "token_classification")
        descriptions.append("\n  ".join([title, *lines]))
        for index in range(min(show, len(examples))):
            assert isinstance(workload.task, HubTask)
            spans = workload.task.show_example(examples, index, prepared.processor)
            title = f"{key}, example {index + 1}, with what is learnt between {OPENING_MARK} and {CLOSING_MARK}:"
            descriptions.append(f"{title}\n{format_spans(spans, colour)}")
    return "\n\n".join(descriptions)


def _with_packing(config: Config, pack: bool) -> Config:
    return config.with_changes(data=config.data.with_changes(pack=pack))


def _length_table(examples: ExampleTable) -> list[str]:
    """Return the percentiles of the lengths before truncation."""
    table = [["tokens", "50%", "75%", "90%", "99%", "max"]]
    for name, lengths in zip(("input", "target"), examples.untruncated_lengths, strict=True):
        if lengths.max() > 1:
            percentiles = np.percentile(lengths, _PERCENTILES, method="inverted_cdf")
            table.append([name, *(f"{int(length):,}" for length in percentiles)])
    return align_columns(table)


def _padding_table(config: Config, examples: ExampleTable, max_length: int | None, can_pack: bool) -> list[str]:
    """Return the share of real tokens under each way of filling the rows."""
    width = max_length or examples.max_length
    table = [
        ["rows", "density", "examples per row"],
        [f"padded to {width:,}", f"{examples.lengths.mean() / width:.1%}", "1.00"],
        ["padded by micro-batch", *_measure_density(_with_packing(config, False), examples)],
    ]
    if can_pack:
        table.append(["packed", *_measure_density(_with_packing(config, True), examples)])
    return align_columns(table)


def _measure_density(config: Config, examples: ExampleTable) -> tuple[str, str]:
    """Return the share of real tokens, and the examples in a row, in micro-batches as training would make them."""
    batcher = MicroBatcher(config, examples, (config.agg or _ASSUMED_AGG) * config.replicas)
    example_count = 0
    real_tokens = 0
    padded_tokens = 0
    row_count = 0
    for step in sample_steps(len(examples), config.batch, _SAMPLED_STEPS):
        example_count += len(step)
        real_tokens += int(examples.lengths[step].sum())
        for micro_batch in batcher.split_step(step):
            shape = batcher.shape(micro_batch)
            padded_tokens += shape.tokens
            row_count += shape.rows
    return f"{real_tokens / padded_tokens:.1%}", f"{example_count / row_count:.2f}"


def _class_table(examples: ExampleTable, names: list[str], are_tags: bool) -> list[str]:
    """Return the count of each class. Of many, show the commonest and the rarest: a misspelt one is rare."""
    labels = pc.list_flatten(examples.table["labels"]).to_numpy()
    counts = np.bincount(labels[labels >= 0], minlength=len(names))
    table = [[names[index], f"{counts[index]:,}"] for index in np.argsort(-counts, kind="stable")]
    if len(table) > 2 * _CLASSES_AT_EACH_END:
        table = [*table[:_CLASSES_AT_EACH_END], ["...", ""], *table[-_CLASSES_AT_EACH_END:]]
    return align_columns([["tag", "words"] if are_tags else ["class", "examples"], *table])
