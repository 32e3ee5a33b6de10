"""`task=masked_lm`: predicting masked tokens, as BERT does."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from raypipe.config import Config
from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_text
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.common.decoding import decode_spans
from raypipe.tasks.common.language_model import (
    TEXT_ROLE,
    LanguageModelTask,
    find_special_affixes,
    packed_attention_mask,
    packed_position_ids,
)
from raypipe.tasks.common.token_task import OPTIONAL_INPUTS, TOKEN_INPUTS, trim_sequence
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs

_PREDICTED_FRACTION = 0.15
# A token that is chosen for prediction becomes the mask token, or a random token, or else stays as it is.
_MASK_PROBABILITY = 0.8
_RANDOM_TOKEN_PROBABILITY = 0.1


class MaskedLMTask(LanguageModelTask):
    """Masks text anew in each epoch. Rows that come with `labels` are taken to be masked already."""

    model_classes = MODEL_FOR_MASKED_LM_MAPPING
    row_formats = (RowFormat.parse("input_ids", optional=[*OPTIONAL_INPUTS, "labels"]), RowFormat.parse(TEXT_ROLE))
    columns = dict.fromkeys((*TOKEN_INPUTS, "labels"), np.int32)

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        if inputs.model.config.is_encoder_decoder:
            raise ConfigError(
                f"model={inputs.model.name} is an encoder-decoder, which learns from whole targets. "
                "Use task=denoising or task=seq2seq."
            )
        super().__init__(config, inputs)
        tokenizer = inputs.processor
        self._mask_id = getattr(tokenizer, "mask_token_id", None)
        self._special_ids = np.array(getattr(tokenizer, "all_special_ids", ()), np.int64)
        self._vocab_size = min(len(tokenizer or ()), self.model.vocab_size)
        self._prefix_ids, self._suffix_ids = find_special_affixes(tokenizer)
        self._first_position_id = 0

    @property
    def model_kwargs(self) -> dict[str, Any]:
        """An encoder has no key-value cache to turn off."""
        return {}

    def inspect_model(self, skeleton: Any, processor: Any | None) -> None:
        """Find the position id of the first token, which is not 0 in models such as RoBERTa."""
        self._first_position_id = (self.model.max_positions or 0) - (self.model.usable_positions(skeleton) or 0)

    def assumed_targets(self, length: int) -> int:
        """Return 15% of `length`, and at least 1."""
        return max(1, round(_PREDICTED_FRACTION * length))

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the example for a row of token ids, or for a row of text that is not blank."""
        if "text" not in row.values:
            yield self._build_example(self.parse_token_columns(row, with_labels=True), row.where, options.max_length)
            return
        text = as_text(row.values["text"], row.where, "text")
        if not text.strip():
            return
        columns, full_length = self.tokenize(row.where, options.tokenizer, options.max_length, text)
        example = self._build_example(columns, row.where, options.max_length)
        yield example._replace(truncated=full_length > example.length, untruncated=(full_length, example.target_count))

    def block_length(self, max_length: int) -> int:
        """Leave room for the special tokens around each block."""
        return max(1, max_length - len(self._prefix_ids) - len(self._suffix_ids))

    def encode_block(self, tokens: Array) -> Example:
        """Return the block, with special tokens around it, as an example."""
        input_ids = np.concatenate([self._prefix_ids, tokens, self._suffix_ids]).astype(np.int64)
        return self._build_example({"input_ids": input_ids}, "Plain text", max_length=None)

    def load_sequence(self, examples: ExampleTable, index: int, options: CollateOptions) -> Columns:
        """Return one example, masked for this epoch unless it has labels already."""
        columns = examples.read_example(index, self.columns)
        if "labels" in columns:
            return columns
        rng = self.example_rng(index, options)
        input_ids = columns["input_ids"].copy()
        chosen = rng.choice(self._maskable_positions(columns), examples.label_counts[index], replace=False)
        labels = np.full(len(input_ids), IGNORE_INDEX)
        labels[chosen] = input_ids[chosen]

        draws = rng.random(len(chosen))
        random_ids = rng.choice(self._ordinary_ids, len(chosen))
        unless_masked = np.where(draws < _MASK_PROBABILITY + _RANDOM_TOKEN_PROBABILITY, random_ids, input_ids[chosen])
        input_ids[chosen] = np.where(draws < _MASK_PROBABILITY, self._mask_id or 0, unless_masked)
        return columns | {"input_ids": input_ids, "labels": labels}

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return the text, with the tokens that are to be predicted marked."""
        columns = self.load_sequence(examples, index, CollateOptions(epoch=1))
        return decode_spans(columns["input_ids"], columns["labels"], tokenizer)

    def packing_inputs(self, sequence_ids: Array, decoder_sequence_ids: Array) -> dict[str, Array]:
        """Return a mask that keeps the sequences apart, and positions that restart with each."""
        return {
            "attention_mask": packed_attention_mask(sequence_ids, sequence_ids),
            "position_ids": packed_position_ids(sequence_ids) + self._first_position_id,
        }

    def dummy_labels(self, input_ids: Array, shape: BatchShape) -> Columns:
        """Label the first `shape.targets` positions of each row."""
        return {"labels": np.where(np.arange(shape.length) < shape.targets, input_ids, IGNORE_INDEX)}

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        """Return the targets at their positions, with -100 everywhere else."""
        labels = torch.full_like(batch.inputs["input_ids"], IGNORE_INDEX)
        labels.view(-1)[batch.labels["positions"]] = batch.labels["targets"]
        return labels

    def _build_example(self, columns: Columns, where: str, max_length: int | None) -> Example:
        sequence = trim_sequence(columns, max_length)
        num_labels = self._count_labels(sequence.columns, where)
        return Example(
            columns=sequence.columns,
            length=sequence.length,
            target_count=num_labels,
            token_count=sequence.num_real_tokens,
            label_count=num_labels,
            truncated=sequence.was_truncated,
            untruncated=(sequence.full_length, num_labels),
        )

    def _count_labels(self, columns: Columns, where: str) -> int:
        """Return how many tokens of an example are predicted.

        The number is the same in every epoch, so that each stage knows a step's total without drawing the masks.
        """
        if "labels" in columns:
            return int((columns["labels"] != IGNORE_INDEX).sum())
        if self._mask_id is None:
            raise ConfigError(
                f"{where} has no labels, which task=masked_lm needs where the model has no tokenizer with a mask "
                "token. Save its tokenizer beside it, or give rows that are masked already."
            )
        num_maskable = len(self._maskable_positions(columns))
        return min(num_maskable, self.assumed_targets(num_maskable))

    @cached_property
    def _ordinary_ids(self) -> Array:
        """The ids that may serve as a random token. A padding token, for one, would shift RoBERTa's positions."""
        return np.setdiff1d(np.arange(self._vocab_size), self._special_ids)

    def _maskable_positions(self, columns: Columns) -> Array:
        is_special = np.isin(columns["input_ids"], self._special_ids)
        is_real = columns.get("attention_mask", 1) == 1
        return np.flatnonzero(~is_special & is_real)
