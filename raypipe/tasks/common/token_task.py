"""The base class of the tasks on text: checking a row's tokens, truncating them, and padding them into a batch."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.data.cells import is_missing, parse_nested
from raypipe.data.examples import Array, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.long_texts import shorten_texts
from raypipe.data.roles import Row
from raypipe.errors import ConfigError
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.hub_task import Columns, HubTask, TaskInputs

OPTIONAL_INPUTS = ("attention_mask", "token_type_ids")
TOKEN_INPUTS = ("input_ids", *OPTIONAL_INPUTS)
"""The model's arguments that have one value for each input token."""
_UNLIMITED_LENGTH = 10**6
"""A tokenizer without a length limit reports a `model_max_length` at least this large."""


class TokenTask(HubTask):
    """A task whose examples are sequences of token ids."""

    ignores_padding = False
    """Whether the loss never reads an output at the padding. A classifier finds its last token itself, and may."""

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        max_length = getattr(inputs.processor, "model_max_length", _UNLIMITED_LENGTH)
        self._tokenizer_max_length = int(max_length) if max_length < _UNLIMITED_LENGTH else None

    @property
    def pad_id(self) -> int:
        """The model's padding token, or 0 if it has no valid one."""
        pad_id = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        if isinstance(pad_id, int) and 0 <= pad_id < self.model.vocab_size:
            return pad_id
        return 0

    @property
    def model_kwargs(self) -> dict[str, Any]:
        """The model's arguments that are not tensors."""
        if hasattr(self.model.config.get_text_config(), "use_cache"):
            return {"use_cache": False}
        return {}

    def default_max_length(self, max_positions: int | None, is_running_text: bool) -> int | None:
        """Return the model's number of positions, or else the tokenizer's limit."""
        return max_positions or self._tokenizer_max_length

    def cache_key(self) -> Any:
        """Return the values in the model's config that rows are checked against or completed with."""
        key: list[Any] = [self.model.vocab_size, self.model.max_positions]
        for name in ("type_vocab_size", "pad_token_id", "eos_token_id", "decoder_start_token_id", "model_type"):
            key.append(getattr(self.model.config, name, None))
        return key

    # From a row to arrays.

    def tokenize(self, where: str, tokenizer: Any, max_length: int | None, *texts: str) -> tuple[Columns, int]:
        """Tokenize one text or a pair. Return the arrays, and their length before truncation.

        The tokenizer does the truncating, so that the special tokens stay.
        """
        shortened = shorten_texts(texts, self.require_tokenizer(tokenizer), max_length)
        parts = [part.text for part in shortened]
        encoded = tokenizer(*parts, return_attention_mask=False, verbose=False)
        full_length = len(encoded["input_ids"]) + sum(part.omitted_tokens for part in shortened)
        if max_length and full_length > max_length:
            encoded = tokenizer(*parts, return_attention_mask=False, truncation=True, max_length=max_length)
        arrays = {name: np.array(values, np.int64) for name, values in encoded.items()}
        return self.parse_token_columns(Row(where, arrays)), full_length

    def parse_token_columns(self, row: Row, with_labels: bool = False) -> Columns:
        """Check and return the row's columns that have one value per token, be they the user's or the tokenizer's."""
        where = row.where
        vocab_size = self.model.vocab_size
        values = {name: value for name, value in row.values.items() if not is_missing(value)}

        columns = {"input_ids": parse_token_ids(values.get("input_ids"), where, "input_ids", vocab_size)}
        if "attention_mask" in values:
            columns["attention_mask"] = _parse_attention_mask(values["attention_mask"], where)
        if "token_type_ids" in values:
            num_types = getattr(self.model.config, "type_vocab_size", 0)
            if num_types:  # Tokenizers also give token types to models that have no use for them.
                type_ids = values["token_type_ids"]
                columns["token_type_ids"] = parse_token_ids(type_ids, where, "token_type_ids", num_types)
        if with_labels and "labels" in values:
            columns["labels"] = parse_token_ids(values["labels"], where, "labels", vocab_size, allow_ignored=True)

        length = len(columns["input_ids"])
        for name, array in columns.items():
            if len(array) != length:
                hint = "; labels are not shifted" if name == "labels" else ""
                raise ConfigError(
                    f"{where} has {length} input_ids but {len(array)} values in {name}. Give one for each token{hint}."
                )
        return columns

    # From examples to a micro-batch.

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Load the examples at `indices`, and pad them to the same length."""
        sequences = [self.load_sequence(examples, index, options) for index in indices]
        return self.collate_padded(sequences, options.labelled)

    def load_sequence(self, examples: ExampleTable, index: int, options: CollateOptions) -> Columns:
        """Return the model's inputs for one example, and `labels` with one entry for each vector of its logits."""
        names = [name for name in self.columns if options.labelled or name != "labels"]
        return examples.read_example(index, names)

    def collate_padded(self, sequences: Sequence[Columns], labelled: bool) -> MicroBatch:
        """Return a micro-batch with one sequence in each row, padded on the right to the longest."""
        with_masks = [{"attention_mask": np.ones(len(sequence["input_ids"]))} | sequence for sequence in sequences]
        micro_batch = self.to_micro_batch(self.pad_columns(with_masks), labelled)
        # What a sequence's own mask hides may come before real tokens, or have a label.
        hides_own_tokens = any(not sequence["attention_mask"].all() for sequence in with_masks)
        return replace(micro_batch, padding_is_unread=self.ignores_padding and not hides_own_tokens)

    def pad_columns(self, sequences: Sequence[Columns]) -> dict[str, Array]:
        """Return one 2-d array for each column. A sequence that lacks a column gets only padding there."""
        pad_values = {"input_ids": self.pad_id, "decoder_input_ids": self.pad_id, "labels": IGNORE_INDEX}
        input_width = max(len(sequence["input_ids"]) for sequence in sequences)
        arrays = {}
        for name in column_names(sequences):
            rows = [sequence.get(name, ()) for sequence in sequences]
            min_width = input_width if name in TOKEN_INPUTS else 0
            arrays[name] = pad_and_stack(rows, pad_values.get(name, 0), min_width)
        return arrays

    def to_micro_batch(self, arrays: dict[str, Array], labelled: bool) -> MicroBatch:
        """Convert padded arrays to tensors, and separate the labels from the model's inputs."""
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items() if name != "labels"}
        labels = self.label_tensors(arrays) if labelled else {}
        return MicroBatch(inputs | self.model_kwargs, labels)

    def label_tensors(self, arrays: dict[str, Array]) -> dict[Any, Tensor]:
        """Return the `labels` argument of `compute_loss`, given a micro-batch's padded arrays."""
        return find_labelled_positions(arrays["labels"])

    # Dummy data, for the dry run and the planner.

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return a micro-batch of random tokens."""
        micro_batch = self.collate_padded(self.dummy_sequences(shape, padded), labelled=True)
        return replace(micro_batch, padding_is_unread=self.ignores_padding)

    def dummy_sequences(self, shape: BatchShape, padded: bool) -> list[Columns]:
        """Return `shape.rows` sequences of random tokens. With `padded`, the last token of the last is masked out."""
        input_ids = self.dummy_ids(shape.rows, shape.length)
        attention_mask = np.ones((shape.rows, shape.length), np.int64)
        if padded:
            attention_mask[-1, -1] = 0
        arrays = {"input_ids": input_ids, "attention_mask": attention_mask} | self.dummy_labels(input_ids, shape)
        sequences = []
        for index in range(shape.rows):
            sequences.append({name: array[index] for name, array in arrays.items()})
        return sequences

    def dummy_ids(self, num_rows: int, length: int) -> Array:
        """Return random ids from the middle of the vocabulary, since many models treat those at its ends specially."""
        vocab_size = self.model.vocab_size
        return np.random.default_rng(0).integers(vocab_size // 4, max(vocab_size // 2, 1), (num_rows, length))

    @abstractmethod
    def dummy_labels(self, input_ids: Array, shape: BatchShape) -> Columns:
        """Return the labels and any other columns that go with dummy `input_ids`, as arrays of `shape.rows` rows."""


class TrimmedSequence(NamedTuple):
    """A row's arrays after truncation."""

    columns: Columns
    is_real: Array
    """For each remaining token, whether it is a real one and not padding."""
    full_length: int
    """The length that the row would have without truncation."""

    @property
    def length(self) -> int:
        """The number of remaining tokens, padding included."""
        return len(self.is_real)

    @property
    def num_real_tokens(self) -> int:
        """The number of remaining tokens that are not padding."""
        return int(self.is_real.sum())

    @property
    def was_truncated(self) -> bool:
        """Whether more than padding was cut off."""
        return self.full_length > self.length


def trim_sequence(columns: Columns, max_length: int | None) -> TrimmedSequence:
    """Remove the padding at the end of a row, and truncate it to `max_length`.

    Padding at the start stays, since it shifts the positions. A row with no real token keeps its place in the data, as
    a single token without a label. A mask of all ones is dropped.
    """
    if "attention_mask" in columns:
        is_real = columns["attention_mask"] == 1
    else:
        is_real = np.ones(len(columns["input_ids"]), bool)
    is_used = is_real
    if "labels" in columns:
        is_used = is_real | (columns["labels"] != IGNORE_INDEX)
    full_length = length_through_last(is_used)

    length = min(full_length, max_length or full_length)
    is_real = is_real[:length]
    if not is_real.any():
        placeholder = {"input_ids": np.zeros(1), "labels": np.full(1, IGNORE_INDEX)}
        return TrimmedSequence(placeholder, is_real=np.zeros(1, bool), full_length=max(full_length, 1))
    trimmed = {name: array[:length] for name, array in columns.items()}
    if "attention_mask" in trimmed and is_real.all():
        del trimmed["attention_mask"]
    return TrimmedSequence(trimmed, is_real, full_length)


def length_through_last(mask: Array) -> int:
    """Return the length of the shortest prefix of `mask` that holds all of its true values."""
    positions = np.flatnonzero(mask)
    return int(positions[-1]) + 1 if len(positions) else 0


def column_names(sequences: Sequence[Columns]) -> list[str]:
    """Return the names that any of the sequences has, in the order in which they first appear."""
    merged: Columns = {}
    for sequence in sequences:
        merged.update(sequence)
    return list(merged)


def pad_and_stack(rows: Sequence[Any], pad_value: int, min_width: int = 0) -> Array:
    """Stack 1-d arrays, padding them on the right. The result is float32 if the first one is, and int64 otherwise."""
    dtype = np.float32 if getattr(rows[0], "dtype", None) == np.float32 else np.int64
    width = max(min_width, *map(len, rows))
    stacked = np.full((len(rows), width), pad_value, dtype)
    for index, row in enumerate(rows):
        stacked[index, : len(row)] = row
    return stacked


def find_labelled_positions(labels: Array) -> dict[Any, Tensor]:
    """Return the flat `positions` of the labels that are not -100, and the `targets` at them.

    This is done on the host, because finding the positions on a GPU would wait for the device.
    """
    positions = np.flatnonzero(labels != IGNORE_INDEX)
    return {"positions": torch.tensor(positions), "targets": torch.tensor(labels.ravel()[positions])}


def require_offsets(tokenizer: Any, where: str) -> None:
    """Raise a `ConfigError` unless the tokenizer can map tokens back to characters."""
    if not tokenizer.is_fast:
        raise ConfigError(
            f"{where}: {type(tokenizer).__name__} can't say which characters a token stands for, so the answers can't "
            "be marked. Use a model with a fast tokenizer, or give tokenized rows."
        )


def parse_token_ids(value: Any, where: str, column: str, vocab_size: int, allow_ignored: bool = False) -> Array:
    """Return a cell as an array of ids, which must be below `vocab_size`. `allow_ignored` also permits -100."""
    ids = _parse_integers(value, where, column)
    is_invalid = (ids < 0) | (ids >= vocab_size)
    if allow_ignored:
        is_invalid &= ids != IGNORE_INDEX
    if is_invalid.any():
        noun = "token types" if column == "token_type_ids" else "token ids"
        fix = "Use this model's tokenizer"
        if allow_ignored:
            fix += f", and {IGNORE_INDEX} for a label to ignore"
        raise ConfigError(
            f"{where}: {column} holds {ids[is_invalid][0]}, but the model's {noun} go from 0 to {vocab_size - 1}. "
            f"{fix}."
        )
    return ids


def _parse_attention_mask(value: Any, where: str) -> Array:
    value = parse_nested(value)
    if isinstance(value, list):
        value = [int(item) if isinstance(item, bool) else item for item in value]
    mask = _parse_integers(value, where, "attention_mask")
    if ((mask != 0) & (mask != 1)).any():
        raise ConfigError(f"{where}: attention_mask holds other values than 0 and 1. Use 1 for a token, 0 for padding.")
    return mask


def _parse_integers(value: Any, where: str, column: str) -> Array:
    if isinstance(value, np.ndarray):
        return value
    value = parse_nested(value)
    # Tools that know only one kind of number write 5 as 5.0.
    if isinstance(value, list) and all(type(x) is int or (type(x) is float and x.is_integer()) for x in value):
        try:
            return np.array(value, np.int64)
        except OverflowError:
            pass
    raise ConfigError(f"{where}: {column} should be a list of whole numbers, such as [464, 3290], not {value!r:.40}.")
