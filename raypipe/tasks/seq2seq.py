"""From a source to a target, as text or as tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from raypipe.data.cells import as_text, is_missing
from raypipe.data.files import DataKind
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row, RowFormat
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.errors import ConfigError
from raypipe.tasks.base import EvalOutput, Scores
from raypipe.tasks.encoder_decoder import EncoderDecoder
from raypipe.tasks.generated import generation_scores
from raypipe.tasks.hub_task import Columns, EncodeOptions
from raypipe.tasks.token_task import trimmed
from raypipe.tasks.tokenized import token_ids


class Seq2Seq(EncoderDecoder):
    row_formats = (
        RowFormat.of("input_ids", "labels", may=["attention_mask", "decoder_input_ids"]),
        RowFormat.of("source=instruction", "target|output|response", may=["input|context"]),
        RowFormat.of(
            "source|input|document|article|text|prompt|question|dialogue|src",
            "target|output|summary|highlights|completion|answer|tgt",
            by_elimination=True,
        ),
    )
    columns = dict.fromkeys(("input_ids", "attention_mask", "decoder_input_ids", "labels"), np.int32)
    data_kinds = (DataKind.ROWS,)
    task_settings = ("data.pack", "data.prefix", "data.max_target_length", "label_smoothing", "generate")
    reports_accuracy = False

    def assumed_targets(self, length: int) -> int:
        return self.config.data.max_target_length or length

    def examples(self, row: Row, reading: EncodeOptions) -> Iterator[Example]:
        if "input_ids" in row.values:
            yield self._example(self.read_aligned(row), row, reading)
            return
        source, more, target = (
            as_text(row.values.get(each), row.where, each) for each in ("source", "input", "target")
        )
        source = f"{source}\n\n{more}" if more.strip() else source
        if not source.strip() or not target.strip():
            return
        source, tokenizer = (self.config.data.prefix or "") + source, reading.tokenizer
        columns, length = self.encode(row.where, tokenizer, reading.max_length, source)
        labels = whole = tokenizer(text_target=target, verbose=False)["input_ids"]  # type: ignore[misc]
        if len(whole) > self._target_limit(len(whole)):
            limit = self._target_limit(len(whole))
            labels = tokenizer(text_target=target, truncation=True, max_length=limit)["input_ids"]  # type: ignore[misc]
        example = self._example({"input_ids": columns["input_ids"]}, Row(row.where, {"labels": labels}), reading)
        note = {"input": source, "references": [target.strip()]}
        note |= {key: row.values[key] for key in ("references", "group", "label") if key in row.values}
        truncated = length > example.length or len(whole) > len(labels)
        yield example._replace(
            truncated=truncated, untruncated=(length, len(whole)), note=None if reading.is_training else note
        )

    def generates(self, rows: ExampleTable) -> bool:
        return rows.has_notes if self.config.generate is None else bool(self.config.generate)

    def prompts(self, rows: ExampleTable, indices: Array) -> list[Array]:
        found = (rows.row(index, ("input_ids", "attention_mask")) for index in indices)
        return [each["input_ids"][each.get("attention_mask", 1 + 0 * each["input_ids"]) == 1] for each in found]

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        scores = super().score(rows, outcome, tokenizer)
        if not outcome.generated:
            return scores
        targets = (rows.row(index, ["labels"])["labels"] for index in range(len(rows)))
        pairs = list(zip(self.prompts(rows, np.arange(len(rows))), targets, strict=True))
        metrics, files = generation_scores(self.config, rows, outcome, pairs, tokenizer)
        return Scores(scores.metrics | metrics, files)

    def _example(self, inputs: Columns, row: Row, reading: EncodeOptions) -> Example:
        where, vocabulary = row.where, self.target_vocabulary
        columns, real, length = trimmed(inputs, reading.max_length)
        labels = token_ids(row.values["labels"], where, "labels", vocabulary, may_ignore=True)
        used = np.flatnonzero(labels != IGNORE_INDEX)
        if not len(used):
            labels, decoder = np.full(1, IGNORE_INDEX), np.full(1, self.pad_id)
        elif is_missing(row.values.get("decoder_input_ids")):
            decoder = self.shifted(labels[: used[-1] + 1])
        else:
            decoder = token_ids(row.values["decoder_input_ids"], where, "decoder_input_ids", vocabulary)
            if len(decoder) != len(labels):
                raise ConfigError(f"{where} has {len(labels)} labels but {len(decoder)} decoder_input_ids. Match them.")
        needed = int(used[-1]) + 1 if len(used) else 1
        width = self._target_limit(needed)
        columns |= {"labels": labels[:width], "decoder_input_ids": decoder[:width]}
        count, truncated = int((labels[:width] != IGNORE_INDEX).sum()), length > len(real) or needed > width
        return Example(columns, len(real), width, real.sum() + count, count, truncated, (length, needed))

    def _target_limit(self, needed: int) -> int:
        return min(needed, self.config.data.max_target_length or needed, self.model.positions or needed)
