"""What the tasks on rows of tokens share: reading and padding a row's inputs, and the loss over labelled positions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypipe.config import Config
from raypipe.data.batching import Shape
from raypipe.data.files import holds_records
from raypipe.data.records import Record, column_name, read_records
from raypipe.data.rows import Array, Example, Rows
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.tasks.base import Loss, MicroBatch, Scale
from raypipe.tasks.cross_entropy import cross_entropy
from raypipe.tasks.tokenized import IGNORED, attention_mask, token_ids

INPUTS = ("input_ids", "attention_mask", "token_type_ids")

Columns = dict[str, Any]
"""A row's values by role, None where it has none."""


class Reading(NamedTuple):
    """What it takes to turn files into examples."""

    files: list[Path]
    max_length: int | None
    skeleton: Any
    tokenizer: Any | None


class TokenTask(ABC):
    model_classes: ClassVar[Any]
    """The mapping of transformers from a config's type to the model class."""
    roles: ClassVar[tuple[str, ...]]
    """The columns that a user's rows may have."""
    columns: ClassVar[tuple[str, ...]]
    """The columns of prepared rows."""
    lazy_logits = True
    causal_input: str | None = None
    peft_type: str | None = None

    def __init__(self, config: Config, model: HubSource, files: list[Path]) -> None:
        """A task may fit `self.model` to the training `files`."""
        self.config, self.model = config, model

    def default_length(self, files: list[Path], positions: int | None) -> int | None:
        """The value of `data.max_length` if the user gives none."""
        return positions

    def assumed_targets(self, length: int) -> int:
        """The labels of a full row, for planning without data."""
        return length - 1

    def examples(self, reading: Reading) -> Iterator[Example]:
        """Read, check and tokenize."""
        for record, row in self.rows(reading.files):
            yield self.example(record, row, reading)

    @abstractmethod
    def example(self, record: Record, row: Columns, reading: Reading) -> Example: ...

    @abstractmethod
    def collate(self, rows: Rows, indices: Array, labelled: bool) -> MicroBatch: ...

    @abstractmethod
    def sample(self, shape: Shape, padded: bool) -> MicroBatch: ...

    def own_labels(self, batch: MicroBatch) -> Tensor | None:
        return None

    def prediction(self, output: Any) -> tuple[Tensor, Tensor | None]:
        """The logits, and the weighted router loss of a mixture of experts whose config asks for one."""
        text = self.model.config.get_text_config()
        if not getattr(text, "output_router_logits", False):
            return output["logits"], None
        factor = getattr(text, "router_aux_loss_coef", getattr(text, "aux_loss_coef", None))
        if factor is None or not isinstance(output.get("aux_loss"), Tensor):
            raise ConfigError(
                f"{self.model.model_class.__name__} has a router loss of a kind that raypipe does not train. "
                "Set output_router_logits to false in its config.json."
            )
        return output["logits"], factor * output["aux_loss"]

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: Scale) -> Loss:
        logits, router_loss = prediction
        total, objective = cross_entropy(logits, labels["positions"], labels["targets"], scale)
        if objective is not None and router_loss is not None:  # a mean, so it counts once for each label
            objective = objective + router_loss * len(labels["targets"]) * scale
        return Loss(total, objective)

    def metrics(self, loss: float) -> dict[str, float]:
        return {"ppl": math.inf if loss > 700 else math.exp(loss)}

    def rows(self, files: list[Path]) -> Iterator[tuple[Record, Columns]]:
        names = self.config.data.columns
        for path in files:
            if not holds_records(path):
                raise ConfigError(
                    f"{path} is plain text, and task={self.config.task} takes tokenized rows. Give a JSON Lines or "
                    f"Parquet file with the columns input_ids and {self.roles[-1]}."
                )
            for record in read_records(path):
                for role, column in names.items():
                    if column_name(column) not in record.columns:
                        raise ConfigError(
                            f"{record.where} has no column {column}. "
                            f"Set data.columns.{role} to one of: {', '.join(record.columns)}."
                        )
                yield record, {role: record.columns.get(column_name(names.get(role, role))) for role in self.roles}

    def required(self, record: Record, row: Columns, role: str) -> Any:
        if row[role] is None:
            raise ConfigError(
                f"{record.where} has no {role}, which task={self.config.task} needs. Its columns are: "
                f"{', '.join(record.columns) or 'none'}. Fill the row in, or set data.columns.{role}=NAME."
            )
        return row[role]

    def read_aligned(self, record: Record, row: Columns, with_labels: bool = False) -> Columns:
        """The row's columns that have a value for each token, checked."""
        where, vocabulary = record.where, self.model.vocabulary
        found = {"input_ids": token_ids(self.required(record, row, "input_ids"), where, "input_ids", vocabulary)}
        if row["attention_mask"] is not None:
            found["attention_mask"] = attention_mask(row["attention_mask"], where)
        # Tokenizers give token types to models that have no use for them.
        if row.get("token_type_ids") is not None and (types := getattr(self.model.config, "type_vocab_size", 0)):
            found["token_type_ids"] = token_ids(row["token_type_ids"], where, "token_type_ids", types)
        if with_labels and row["labels"] is not None:
            found["labels"] = token_ids(row["labels"], where, "labels", vocabulary, may_ignore=True)
        for name, values in found.items():
            if len(values) != len(found["input_ids"]):
                raise ConfigError(
                    f"{where} has {len(found['input_ids'])} input_ids but {len(values)} values in {name}. "
                    f"Give one for each token{'; labels are not shifted' * (name == 'labels')}."
                )
        return found

    def padded_inputs(self, rows: Rows, indices: Array) -> dict[str, Array]:
        """Padded on the right, to the longest of these rows."""
        lengths = rows.lengths[indices]
        within = np.arange(lengths.max()) < lengths[:, None]
        inputs = {
            "input_ids": padded(rows.take("input_ids", indices), np.full(within.shape, self.pad_id)),
            "attention_mask": padded(rows.take("attention_mask", indices), within),
        }
        types = rows.take("token_type_ids", indices) if "token_type_ids" in self.columns else []
        if any(each is not None for each in types):
            inputs["token_type_ids"] = padded(types, np.zeros(within.shape))
        return inputs

    def sample_inputs(self, shape: Shape, padded: bool) -> dict[str, Array]:
        ids, mask = self.sample_ids(shape.rows, shape.length), np.ones((shape.rows, shape.length), np.int64)
        mask[-1, -1] = not padded
        return {"input_ids": ids, "attention_mask": mask}

    def sample_ids(self, rows: int, length: int) -> Array:
        """From the middle of the vocabulary, since the tokens at its ends mean something to many models."""
        size = self.model.vocabulary
        return np.random.default_rng(0).integers(size // 4, max(size // 2, 1), (rows, length))

    @property
    def pad_id(self) -> int:
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        return pad if isinstance(pad, int) and 0 <= pad < self.model.vocabulary else 0


def trimmed(columns: Columns, limit: int | None) -> tuple[Columns, Array, bool]:
    """A row cut to `limit` and without the padding at its end; its real tokens; and whether the limit took any.

    Padding at its start stays, since it shifts the positions. An empty row keeps its place, as one token.
    """
    real = columns["attention_mask"] == 1 if "attention_mask" in columns else np.ones(len(columns["input_ids"]), bool)
    used = np.flatnonzero(real | (columns["labels"] != IGNORED) if "labels" in columns else real)
    needed = int(used[-1]) + 1 if len(used) else 0
    length = min(needed, limit or needed)
    if not real[:length].any():
        return {"input_ids": np.zeros(1), "labels": np.full(1, IGNORED)}, np.zeros(1, bool), needed > length
    kept = {
        name: each[:length] for name, each in columns.items() if name != "attention_mask" or not real[:length].all()
    }
    return kept, real[:length], needed > length


def padded(rows: list[Array | None], background: Array) -> Array:
    """Each row that is given, written over the start of its line in `background`."""
    lines = background.astype(np.int64)
    for line, row in zip(lines, rows, strict=True):
        if row is not None:
            line[: len(row)] = row
    return lines


def micro_batch(inputs: dict[str, Array], labels: Array | None, **options: Any) -> MicroBatch:
    """`labels` has an entry for each vector of logits."""
    tensors = {name: torch.from_numpy(each) for name, each in inputs.items()} | options
    if labels is None:
        return MicroBatch(tensors, {})
    # The labelled positions are found here on the host; on a GPU, finding them would wait for the device.
    positions = np.flatnonzero(labels != IGNORED)
    return MicroBatch(
        tensors, {"positions": torch.tensor(positions), "targets": torch.tensor(labels.ravel()[positions])}
    )
