"""What the tasks on tokens share: checking a row's inputs, and padding examples into a micro-batch."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.data.cells import is_missing
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row
from raypipe.data.rows import Array, ExampleTable
from raypipe.errors import ConfigError
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.hub_task import Columns, HubTask, TaskInputs
from raypipe.tasks.tokenized import attention_mask, token_ids

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_NO_LIMIT = 10**6  # tokenizers give a huge number for that


class TokenTask(HubTask):
    def __init__(self, config: Config, materials: TaskInputs) -> None:
        super().__init__(config, materials)
        limit = getattr(materials.processor, "model_max_length", _NO_LIMIT)
        self._tokenizer_limit = int(limit) if limit < _NO_LIMIT else None

    def default_length(self, positions: int | None, is_running_text: bool) -> int | None:
        return positions or self._tokenizer_limit

    def cache_key(self) -> Any:
        keys = ("type_vocab_size", "pad_token_id", "eos_token_id", "decoder_start_token_id", "model_type")
        return [self.model.vocabulary, self.model.positions, *(getattr(self.model.config, key, None) for key in keys)]

    def collate(self, rows: ExampleTable, indices: Array, request: CollateOptions) -> MicroBatch:
        return self.assemble([self.sequence(rows, index, request) for index in indices], request.labelled)

    def sequence(self, rows: ExampleTable, index: int, request: CollateOptions) -> Columns:
        """The model's inputs for one example, and `labels` with an entry for each vector of its logits."""
        return rows.row(index, [name for name in self.columns if request.labelled or name != "labels"])

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        return self.assemble(self.sample_sequences(shape, padded), labelled=True)

    def sample_sequences(self, shape: BatchShape, padded: bool) -> list[Columns]:
        ids, mask = self.sample_ids(shape.rows, shape.length), np.ones((shape.rows, shape.length), np.int64)
        mask[-1, -1] = not padded
        table = {"input_ids": ids, "attention_mask": mask} | self.sample_labels(ids, shape)
        return [{name: each[index] for name, each in table.items()} for index in range(shape.rows)]

    @abstractmethod
    def sample_labels(self, ids: Array, shape: BatchShape) -> Columns:
        """For a sample's `ids`, its other columns, each with a line for every row."""

    def sample_ids(self, rows: int, length: int) -> Array:
        """From the middle of the vocabulary, since the tokens at its ends mean something to many models."""
        size = self.model.vocabulary
        return np.random.default_rng(0).integers(size // 4, max(size // 2, 1), (rows, length))

    def assemble(self, sequences: Sequence[Columns], labelled: bool) -> MicroBatch:
        """Padded on the right, to the longest of them."""
        table = self.padded([{"attention_mask": np.ones(len(each["input_ids"]))} | each for each in sequences])
        return self.micro_batch(table, labelled)

    def padded(self, sequences: Sequence[Columns]) -> dict[str, Array]:
        fillers = {"input_ids": self.pad_id, "decoder_input_ids": self.pad_id, "labels": IGNORE_INDEX}
        names = dict.fromkeys(name for each in sequences for name in each)
        width = max(len(each["input_ids"]) for each in sequences)
        return {
            name: stacked([each.get(name, ()) for each in sequences], fillers.get(name, 0), width * (name in INPUTS))
            for name in names
        }

    def micro_batch(self, table: dict[str, Array], labelled: bool) -> MicroBatch:
        inputs = {name: torch.from_numpy(each) for name, each in table.items() if name != "labels"}
        return MicroBatch(inputs | self.arguments, self.label_tensors(table) if labelled else {})

    def label_tensors(self, table: dict[str, Array]) -> dict[Any, torch.Tensor]:
        return positions_and_targets(table["labels"])

    @property
    def arguments(self) -> dict[str, Any]:
        """The model's that are no tensors."""
        return {"use_cache": False} if hasattr(self.model.config.get_text_config(), "use_cache") else {}

    @property
    def pad_id(self) -> int:
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        return pad if isinstance(pad, int) and 0 <= pad < self.model.vocabulary else 0

    def read_aligned(self, row: Row, with_labels: bool = False) -> Columns:
        """The columns that have a value for each token, checked. They may come from the user or from the tokenizer."""
        where, vocabulary = row.where, self.model.vocabulary
        values = {name: each for name, each in row.values.items() if not is_missing(each)}
        found = {"input_ids": token_ids(values.get("input_ids"), where, "input_ids", vocabulary)}
        if "attention_mask" in values:
            found["attention_mask"] = attention_mask(values["attention_mask"], where)
        # Tokenizers give token types to models that have no use for them.
        if "token_type_ids" in values and (types := getattr(self.model.config, "type_vocab_size", 0)):
            found["token_type_ids"] = token_ids(values["token_type_ids"], where, "token_type_ids", types)
        if with_labels and "labels" in values:
            found["labels"] = token_ids(values["labels"], where, "labels", vocabulary, may_ignore=True)
        for name, each in found.items():
            if len(each) != len(found["input_ids"]):
                raise ConfigError(
                    f"{where} has {len(found['input_ids'])} input_ids but {len(each)} values in {name}. "
                    f"Give one for each token{'; labels are not shifted' * (name == 'labels')}."
                )
        return found

    def encode(self, where: str, tokenizer: Any, limit: int | None, *texts: str) -> tuple[Columns, int]:
        """One or two texts with their special tokens, which truncation spares; and their length without truncation."""
        encoded = self.require_tokenizer(tokenizer)(*texts, return_attention_mask=False, verbose=False)
        length = len(encoded["input_ids"])
        if limit and length > limit:
            encoded = tokenizer(*texts, return_attention_mask=False, truncation=True, max_length=limit)
        return self.read_aligned(Row(where, {name: np.array(each, np.int64) for name, each in encoded.items()})), length


def trimmed(columns: Columns, limit: int | None) -> tuple[Columns, Array, int]:
    """A row cut to `limit` and without the padding at its end; its real tokens; and its length with no limit.

    Padding at its start stays, since it shifts the positions. An empty row keeps its place, as one token.
    """
    real = columns["attention_mask"] == 1 if "attention_mask" in columns else np.ones(len(columns["input_ids"]), bool)
    used = np.flatnonzero(real | (columns["labels"] != IGNORE_INDEX) if "labels" in columns else real)
    needed = int(used[-1]) + 1 if len(used) else 0
    length = min(needed, limit or needed)
    if not real[:length].any():
        return {"input_ids": np.zeros(1), "labels": np.full(1, IGNORE_INDEX)}, np.zeros(1, bool), max(needed, 1)
    kept = {
        name: each[:length] for name, each in columns.items() if name != "attention_mask" or not real[:length].all()
    }
    return kept, real[:length], needed


def stacked(lines: Sequence[Any], filler: int, width: int = 0) -> Array:
    kind = np.float32 if getattr(lines[0], "dtype", None) == np.float32 else np.int64
    table = np.full((len(lines), max(width, *map(len, lines))), filler, kind)
    for target, line in zip(table, lines, strict=True):
        target[: len(line)] = line
    return table


def positions_and_targets(labels: Array) -> dict[Any, torch.Tensor]:
    """The labelled positions are found here on the host; on a GPU, finding them would wait for the device."""
    positions = np.flatnonzero(labels != IGNORE_INDEX)
    return {"positions": torch.tensor(positions), "targets": torch.tensor(labels.ravel()[positions])}
