"""The base classes of the tasks for encoder-decoder models, such as T5 and BART."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

from raypipe.config import Config
from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_text
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.long_texts import shorten_text
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.partition.units import CROSS_ATTENTION_MASK
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.common.decoding import decode_spans
from raypipe.tasks.common.language_model import (
    TEXT_ROLE,
    LanguageModelTask,
    find_special_affixes,
    packed_attention_mask,
)
from raypipe.tasks.common.languages import set_language
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs

_STARTS_WITH_LAST_LABEL = -1
"""In place of a start token: the decoder starts with the last token of each target, as mBART's does."""
_MIN_CORRUPTIBLE_TOKENS = 2


class EncoderDecoderTask(LanguageModelTask):
    """A task in which the encoder reads a source and the decoder predicts a target."""

    model_classes = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    causal_input = "decoder_input_ids"
    peft_type = "SEQ_2_SEQ_LM"
    _decoder_start: int | None = None
    """The decoder's first token, once `inspect_model` has found it."""
    _why_no_decoder_start = "it has not been built"

    @property
    def model_kwargs(self) -> dict[str, Any]:
        """Training and scoring need no key-value cache."""
        return {"use_cache": False}

    @property
    def target_vocab_size(self) -> int:
        """The size of the decoder's vocabulary, which some translation models keep apart from the encoder's."""
        config = self.model.config
        if getattr(config, "share_encoder_decoder_embeddings", True):
            return self.model.vocab_size
        return int(config.decoder_vocab_size)

    def inspect_model(self, skeleton: Any, processor: Any | None) -> None:
        """Find the decoder's first token. Failing is no error yet, since rows may bring their `decoder_input_ids`."""
        try:
            self._decoder_start = self._find_decoder_start(skeleton)
        except (ValueError, TypeError, AttributeError) as error:
            self._why_no_decoder_start = first_line(error)

    def _find_decoder_start(self, skeleton: Any) -> int:
        """Let the model shift two different targets by its own rule, and see whether they start alike."""
        if not hasattr(skeleton, "prepare_decoder_input_ids_from_labels"):
            return int(self.model.config.decoder_start_token_id)
        labels = torch.from_numpy(self.dummy_ids(1, 3)) + torch.tensor([[0], [1]])
        first_start, second_start = skeleton.prepare_decoder_input_ids_from_labels(labels=labels)[:, 0].tolist()
        return first_start if first_start == second_start else _STARTS_WITH_LAST_LABEL

    def require_decoder_start(self) -> int:
        """Return the decoder's first token, or raise a `ConfigError` if the model does not define one."""
        if self._decoder_start is None:
            raise ConfigError(
                f"model={self.model.name} does not say how its decoder starts: {self._why_no_decoder_start}. Set "
                "decoder_start_token_id and pad_token_id in its config.json, or give each row decoder_input_ids."
            )
        return self._decoder_start

    def shift_right(self, labels: Array) -> Array:
        """Return the `decoder_input_ids` for a target. Padding after them needs no mask, as the decoder is causal."""
        start = self.require_decoder_start()
        ids = np.where(labels == IGNORE_INDEX, self.pad_id, labels)
        if start == _STARTS_WITH_LAST_LABEL:
            start = ids[-1]
        return np.append(start, ids[:-1])

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return the source, and on a new line the target."""
        columns = self.load_sequence(examples, index, CollateOptions(epoch=1))
        target = decode_spans(columns["labels"].clip(0), columns["labels"], tokenizer)
        return [*decode_spans(columns["input_ids"], None, tokenizer), TextSpan("\n"), *target]

    def packing_inputs(self, sequence_ids: Array, decoder_sequence_ids: Array) -> dict[str, Array]:
        """Return masks for the three kinds of attention. That suffices for relative positions, such as T5's."""
        return {
            "attention_mask": packed_attention_mask(sequence_ids, sequence_ids),
            "decoder_attention_mask": packed_attention_mask(decoder_sequence_ids, decoder_sequence_ids, causal=True),
            CROSS_ATTENTION_MASK: packed_attention_mask(decoder_sequence_ids, sequence_ids),
        }

    def dummy_labels(self, input_ids: Array, shape: BatchShape) -> Columns:
        """Return random targets of `shape.targets` tokens, as both the labels and the decoder's inputs."""
        targets = self.dummy_ids(shape.rows, shape.targets) % self.target_vocab_size
        return {"decoder_input_ids": targets, "labels": targets}

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        """Return the targets in the shape of the decoder's inputs. A dummy batch has a label at every position."""
        return batch.labels["targets"].view(batch.inputs["decoder_input_ids"].shape)


class CorruptionTask(EncoderDecoderTask):
    """A task in which the model restores corrupted text.

    An example holds the clean tokens. They are corrupted when they are collated, differently in each epoch.
    """

    row_formats = (RowFormat.parse("input_ids"), RowFormat.parse(TEXT_ROLE))
    columns = {"input_ids": np.int32}  # noqa: RUF012
    task_settings = (*EncoderDecoderTask.task_settings, "data.source_lang")

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        set_language(inputs.processor, config, "data.source_lang")
        self.prefix_ids, self.suffix_ids = find_special_affixes(self.require_tokenizer(inputs.processor))

    @abstractmethod
    def corrupt(self, tokens: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the source and the target for `tokens`, without the special tokens around them."""

    @abstractmethod
    def corrupted_lengths(self, num_tokens: int) -> tuple[int, int]:
        """Return the maximum length of the source, and the exact length of the target, that `corrupt` gives."""

    def block_length(self, max_length: int) -> int:
        """Return the largest number of clean tokens whose source and target both fit in `max_length`."""

        def longer_side(num_tokens: int) -> int:
            return max(self.corrupted_lengths(max(num_tokens, _MIN_CORRUPTIBLE_TOKENS)))

        room = max_length - self._num_special_tokens
        first_too_long = bisect_right(range(2 * room), room, key=longer_side)
        return max(_MIN_CORRUPTIBLE_TOKENS, first_too_long - 1)

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the row's tokens without special ones, truncated to one block."""
        limit = self.block_length(options.max_length) if options.max_length else None
        if "text" in row.values:
            tokens, full_length = self._tokenize_text(row, self.require_tokenizer(options.tokenizer), limit)
        else:
            tokens = self._parse_ordinary_tokens(row)
            full_length = len(tokens)

        kept_tokens = tokens[:limit]
        example = self.encode_block(kept_tokens)
        if example is not None:
            was_truncated = len(kept_tokens) < full_length
            yield example._replace(truncated=was_truncated, untruncated=self._lengths_with_special_tokens(full_length))

    def _tokenize_text(self, row: Row, tokenizer: Any, limit: int | None) -> tuple[Array, int]:
        """Return the ordinary tokens of the row's text, at least up to `limit`, and their number in the whole text."""
        text, omitted_tokens = shorten_text(as_text(row.values["text"], row.where, "text"), tokenizer, limit)
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        is_blank = not text.strip() and not omitted_tokens
        tokens = self._parse_ordinary_tokens(Row(row.where, {"input_ids": [] if is_blank else ids}))
        if limit and omitted_tokens and len(tokens) < limit:  # the start is nearly all special tokens
            return self._tokenize_text(row, tokenizer, None)
        return tokens, len(tokens) + omitted_tokens

    def _parse_ordinary_tokens(self, row: Row) -> Array:
        tokens = self.parse_token_columns(row)["input_ids"]
        return tokens[~np.isin(tokens, [*self.prefix_ids, *self.suffix_ids, self.pad_id])]

    def encode_block(self, tokens: Array) -> Example | None:
        """Return an example of the clean tokens, with the lengths that it will have once corrupted."""
        if len(tokens) < _MIN_CORRUPTIBLE_TOKENS:
            return None
        self.require_decoder_start()  # Otherwise only a stage would find it missing, when it collates.
        source_length, target_length = self._lengths_with_special_tokens(len(tokens))
        return Example(
            columns={"input_ids": tokens},
            length=source_length,
            target_count=target_length,
            token_count=source_length + target_length,
            label_count=target_length,
        )

    def load_sequence(self, examples: ExampleTable, index: int, options: CollateOptions) -> Columns:
        """Corrupt one example for this epoch, and return the source, the decoder's inputs and the labels."""
        tokens = examples.read_example(index, self.columns)["input_ids"]
        source, target = self.corrupt(tokens, self.example_rng(index, options))
        source = self._add_special_tokens(source)
        target = self._add_special_tokens(target)
        return {"input_ids": source, "decoder_input_ids": self.shift_right(target), "labels": target}

    @property
    def _num_special_tokens(self) -> int:
        return len(self.prefix_ids) + len(self.suffix_ids)

    def _lengths_with_special_tokens(self, num_tokens: int) -> tuple[int, int]:
        source_length, target_length = self.corrupted_lengths(num_tokens)
        return source_length + self._num_special_tokens, target_length + self._num_special_tokens

    def _add_special_tokens(self, tokens: Array) -> Array:
        return np.concatenate([self.prefix_ids, tokens, self.suffix_ids]).astype(np.int64)
