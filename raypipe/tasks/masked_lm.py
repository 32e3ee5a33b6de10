"""Predicting masked tokens. Text is masked anew in each epoch; rows that come with labels are masked already."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_text
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row, RowFormat
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.errors import ConfigError
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs
from raypipe.tasks.language_model import TEXT_ROLE, LanguageModel, block_mask, positions_within, special_frame
from raypipe.tasks.token_task import INPUTS, trimmed

_CHOSEN = 0.15
_MASKED, _SWAPPED = 0.8, 0.1


class MaskedLM(LanguageModel):
    model_classes = MODEL_FOR_MASKED_LM_MAPPING
    row_formats = (RowFormat.of("input_ids", may=[*INPUTS[1:], "labels"]), RowFormat.of(TEXT_ROLE))
    columns = dict.fromkeys((*INPUTS, "labels"), np.int32)

    def __init__(self, config: Config, materials: TaskInputs) -> None:
        if materials.model.config.is_encoder_decoder:
            raise ConfigError(
                f"model={materials.model.name} is an encoder-decoder, which learns from whole targets. "
                "Use task=denoising or task=seq2seq."
            )
        super().__init__(config, materials)
        tokenizer = materials.processor
        self._mask = getattr(tokenizer, "mask_token_id", None)
        self._special = np.array(getattr(tokenizer, "all_special_ids", ()), np.int64)
        self._size = min(len(tokenizer or ()), self.model.vocabulary)
        self._before, self._after = special_frame(tokenizer)
        self._first_position = 0

    def inspect_model(self, skeleton: Any) -> None:
        self._first_position = (self.model.positions or 0) - (self.model.usable_positions(skeleton) or 0)

    def assumed_targets(self, length: int) -> int:
        return max(1, round(_CHOSEN * length))

    def examples(self, row: Row, reading: EncodeOptions) -> Iterator[Example]:
        if "text" not in row.values:
            yield self._example(self.read_aligned(row, with_labels=True), row.where, reading.max_length)
        elif (text := as_text(row.values["text"], row.where, "text")).strip():
            columns, length = self.encode(row.where, reading.tokenizer, reading.max_length, text)
            example = self._example(columns, row.where, reading.max_length)
            yield example._replace(truncated=length > example.length, untruncated=(length, example.targets))

    def block_length(self, max_length: int) -> int:
        return max(1, max_length - len(self._before) - len(self._after))

    def block(self, tokens: Array, reading: EncodeOptions) -> Example:
        ids = np.concatenate([self._before, tokens, self._after]).astype(np.int64)
        return self._example({"input_ids": ids}, "Plain text", None)

    def sequence(self, rows: ExampleTable, index: int, request: CollateOptions) -> Columns:
        found = rows.row(index, self.columns)
        if "labels" in found:
            return found
        random, ids = self.random(index, request), found["input_ids"].copy()
        chosen = random.choice(self._maskable(found), rows.label_counts[index], replace=False)
        labels, fate = np.full(len(ids), IGNORE_INDEX), random.random(len(chosen))
        labels[chosen] = ids[chosen]
        swapped = np.where(fate < _MASKED + _SWAPPED, random.choice(self._words, len(chosen)), ids[chosen])
        ids[chosen] = np.where(fate < _MASKED, self._mask or 0, swapped)
        return found | {"input_ids": ids, "labels": labels}

    def sample_labels(self, ids: Array, shape: BatchShape) -> Columns:
        return {"labels": np.where(np.arange(shape.length) < shape.targets, ids, IGNORE_INDEX)}

    def partitions(self, owners: Array, target_owners: Array) -> dict[str, Array]:
        positions = positions_within(owners) + self._first_position
        return {"attention_mask": block_mask(owners, owners), "position_ids": positions}

    @property
    def arguments(self) -> dict[str, Any]:
        return {}

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        labels = torch.full_like(batch.inputs["input_ids"], IGNORE_INDEX)
        labels.view(-1)[batch.labels["positions"]] = batch.labels["targets"]
        return labels

    def _example(self, whole: Columns, where: str, limit: int | None) -> Example:
        """The count of its labels is fixed, so that every stage knows a step's count without drawing the masks."""
        columns, real, length = trimmed(whole, limit)
        if "labels" in columns:
            labels = int((columns["labels"] != IGNORE_INDEX).sum())
        elif self._mask is None:
            raise ConfigError(
                f"{where} has no labels, which task=masked_lm needs where the model has no tokenizer with a mask "
                "token. Save its tokenizer beside it, or give rows that are masked already."
            )
        else:
            maskable = len(self._maskable(columns))
            labels = min(maskable, self.assumed_targets(maskable))
        return Example(columns, len(real), labels, real.sum(), labels, length > len(real), (length, labels))

    @cached_property
    def _words(self) -> Array:
        """What a token may be swapped for. A padding token would shift RoBERTa's positions."""
        return np.setdiff1d(np.arange(self._size), self._special)

    def _maskable(self, columns: Columns) -> Array:
        return np.flatnonzero(~np.isin(columns["input_ids"], self._special) & (columns.get("attention_mask", 1) == 1))
