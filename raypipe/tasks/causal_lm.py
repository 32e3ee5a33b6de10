"""Next-token prediction, on plain text, on rows of text or on tokenized rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from raypipe.data.batching import Shape
from raypipe.data.files import holds_records
from raypipe.data.records import Record
from raypipe.data.rows import Array, Example, Rows
from raypipe.data.text import token_blocks
from raypipe.errors import ConfigError
from raypipe.tasks.base import MicroBatch
from raypipe.tasks.token_task import Columns, Reading, TokenTask, micro_batch, padded, trimmed
from raypipe.tasks.tokenized import IGNORED, token_ids

_LONGEST_DEFAULT_BLOCK = 1024


class CausalLM(TokenTask):
    model_classes = MODEL_FOR_CAUSAL_LM_MAPPING
    columns = ("input_ids", "attention_mask", "labels")
    roles = ("text", *columns)
    causal_input = "input_ids"
    peft_type = "CAUSAL_LM"

    def default_length(self, files: list[Path], positions: int | None) -> int | None:
        if files and holds_records(files[0]):
            return positions
        return min(positions or _LONGEST_DEFAULT_BLOCK, _LONGEST_DEFAULT_BLOCK)

    def examples(self, reading: Reading) -> Iterator[Example]:
        files, vocabulary = reading.files, self.model.vocabulary
        if holds_records(files[0]):
            yield from super().examples(reading)
            return
        blocks = token_blocks(files, self._needed(reading.tokenizer), reading.max_length or _LONGEST_DEFAULT_BLOCK)
        for number, block in enumerate(blocks, start=1):
            if len(block) > 1:  # a last token on its own has nothing to predict
                yield _example({"input_ids": token_ids(block, f"{files[0]}, block {number}", "the text", vocabulary)})

    def example(self, record: Record, row: Columns, reading: Reading) -> Example:
        if row["input_ids"] is None or "text" in self.config.data.columns:
            tokens = self._tokenize(row["text"], record, reading.tokenizer)
            columns = {"input_ids": token_ids(tokens, record.where, "the text", self.model.vocabulary)}
        else:
            columns = self.read_aligned(record, row, with_labels=True)
        return _example(columns, reading.max_length)

    def collate(self, rows: Rows, indices: Array, labelled: bool) -> MicroBatch:
        inputs = self.padded_inputs(rows, indices)
        if not labelled:
            return micro_batch(inputs, None, use_cache=False)
        labels = padded(rows.take("labels", indices), np.where(inputs["attention_mask"], inputs["input_ids"], IGNORED))
        return micro_batch(inputs, _following(labels), use_cache=False)

    def sample(self, shape: Shape, padded: bool) -> MicroBatch:
        inputs = self.sample_inputs(shape, padded)
        labels = np.where(np.arange(shape.length) <= shape.targets, inputs["input_ids"], IGNORED)
        return micro_batch(inputs, _following(labels), use_cache=False)

    def _needed(self, tokenizer: Any) -> Any:
        if tokenizer is None:
            raise ConfigError(
                f"model={self.model.name} has no tokenizer that loads, and text needs one. "
                "Save its tokenizer beside it, or give rows that hold input_ids."
            )
        return tokenizer

    def _tokenize(self, text: Any, record: Record, tokenizer: Any) -> Array:
        if not isinstance(text, str):
            raise ConfigError(
                f"{record.where} has no text and no input_ids. Its columns are: {', '.join(record.columns) or 'none'}. "
                "Fill the row in, or name the column of text with data.columns.text=NAME."
            )
        if not text.strip():
            return np.empty(0, np.int64)
        whole_characters = text.encode("utf-8", "replace").decode()  # JSON can hold half of a surrogate pair
        ids = self._needed(tokenizer)(whole_characters, verbose=False)["input_ids"]
        end = tokenizer.eos_token_id
        return np.array(ids if end is None or ids[-1:] == [end] else [*ids, end], np.int64)


def _example(columns: Columns, limit: int | None = None) -> Example:
    columns, real, truncated = trimmed(columns, limit)
    labels = int((columns["labels"] != IGNORED if "labels" in columns else real)[1:].sum())
    return Example(columns, len(real), labels, real.sum(), labels, truncated)


def _following(labels: Array) -> Array:
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
