"""Next-token prediction, on plain text, on rows of text or on tokenized rows."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from raypipe.config import DataConfig
from raypipe.data.files import holds_records
from raypipe.data.records import Record, column_name, read_records
from raypipe.data.rows import Array, Example, Rows
from raypipe.data.text import token_blocks
from raypipe.errors import ConfigError
from raypipe.models.source import ModelSource
from raypipe.tasks.base import Loss, MicroBatch
from raypipe.tasks.cross_entropy import cross_entropy
from raypipe.tasks.tokenized import IGNORED, attention_mask, token_ids

_LONGEST_DEFAULT_BLOCK = 1024


class CausalLM:
    model_classes: Any = MODEL_FOR_CAUSAL_LM_MAPPING
    columns: tuple[str, ...] = ("input_ids", "attention_mask", "labels")
    roles: tuple[str, ...] = ("text", *columns)

    def default_length(self, files: list[Path], model: ModelSource) -> int | None:
        if holds_records(files[0]):
            return model.positions
        return min(model.positions or _LONGEST_DEFAULT_BLOCK, _LONGEST_DEFAULT_BLOCK)

    def examples(self, files: list[Path], data: DataConfig, model: ModelSource, tokenizer: Any) -> Iterator[Example]:
        vocabulary = model.vocabulary
        if holds_records(files[0]):
            for record in (record for path in files for record in read_records(path)):
                yield _example(*self._read(record, data, model, tokenizer, vocabulary), data.max_length)
            return
        length = data.max_length or _LONGEST_DEFAULT_BLOCK
        for number, block in enumerate(token_blocks(files, _needed(tokenizer, model), length), start=1):
            if len(block) > 1:  # a last token on its own has nothing to predict
                yield _example(
                    token_ids(block, f"{files[0]}, block {number}", "the text", vocabulary), None, None, None
                )

    def _read(
        self, record: Record, data: DataConfig, model: ModelSource, tokenizer: Any, vocabulary: int
    ) -> tuple[Array, Array | None, Array | None]:
        where = record.where
        for role, column in data.columns.items():
            if column_name(column) not in record.columns:
                raise ConfigError(
                    f"{where} has no column {column}. Set data.columns.{role} to one of: {', '.join(record.columns)}."
                )
        row = {role: record.columns.get(column_name(data.columns.get(role, role))) for role in self.roles}
        if row["input_ids"] is None or "text" in data.columns:
            tokens = _tokenize(row["text"], record, tokenizer, model)
            return token_ids(tokens, where, "the text", vocabulary), None, None
        ids = token_ids(row["input_ids"], where, "input_ids", vocabulary)
        mask = None if row["attention_mask"] is None else attention_mask(row["attention_mask"], where)
        labels = None if row["labels"] is None else token_ids(row["labels"], where, "labels", vocabulary, True)
        for name, column_values in (("attention_mask", mask), ("labels", labels)):
            if column_values is not None and len(column_values) != len(ids):
                raise ConfigError(
                    f"{where} has {len(ids)} input_ids but {len(column_values)} values in {name}. "
                    "Give one for each token; labels are not shifted."
                )
        return ids, mask, labels

    def collate(self, rows: Rows, indices: Array, labelled: bool) -> MicroBatch:
        lengths = rows.lengths[indices]
        within = np.arange(lengths.max()) < lengths[:, None]
        ids = _over(np.zeros(within.shape, np.int64), rows.take("input_ids", indices))
        mask = _over(within.astype(np.int64), rows.take("attention_mask", indices))
        labels = _over(np.where(mask, ids, IGNORED), rows.take("labels", indices)) if labelled else None
        return _micro_batch(ids, mask, labels)

    def sample(self, model: ModelSource, rows: int, length: int, padded: bool) -> MicroBatch:
        ids = np.random.default_rng(0).integers(model.vocabulary, size=(rows, length))
        mask = np.ones_like(ids)
        mask[-1, -1] = not padded
        return _micro_batch(ids, mask, ids)

    def prediction(self, output: Any) -> Tensor:
        if isinstance(output.get("aux_loss"), Tensor):
            raise ConfigError(
                "This model adds a router loss to its own, which raypipe does not train. "
                "Set output_router_logits to false in its config.json."
            )
        return output["logits"]

    def loss(self, prediction: Tensor, labels: dict[str, Tensor], scale: float | None) -> Loss:
        return cross_entropy(prediction, labels["positions"], labels["targets"], scale)

    def metrics(self, loss: float) -> dict[str, float]:
        return {"ppl": math.inf if loss > 700 else math.exp(loss)}


def _needed(tokenizer: Any, model: ModelSource) -> Any:
    if tokenizer is None:
        raise ConfigError(
            f"model={model.name} has no tokenizer that loads, and text needs one. "
            "Save its tokenizer beside it, or give rows that hold input_ids."
        )
    return tokenizer


def _tokenize(text: Any, record: Record, tokenizer: Any, model: ModelSource) -> Array:
    if not isinstance(text, str):
        raise ConfigError(
            f"{record.where} has no text and no input_ids. Its columns are: {', '.join(record.columns) or 'none'}. "
            "Fill the row in, or name the column of text with data.columns.text=NAME."
        )
    if not text.strip():
        return np.empty(0, np.int64)
    whole_characters = text.encode("utf-8", "replace").decode()  # JSON can hold half of a surrogate pair
    ids = _needed(tokenizer, model)(whole_characters, verbose=False)["input_ids"]
    end = tokenizer.eos_token_id
    return np.array(ids if end is None or ids[-1:] == [end] else [*ids, end], np.int64)


def _example(ids: Array, mask: Array | None, labels: Array | None, limit: int | None) -> Example:
    """One row, without the padding at its end. Padding at its start stays, since it shifts the positions."""
    real = np.ones(len(ids), bool) if mask is None else mask == 1
    scored = real if labels is None else labels != IGNORED
    used = np.flatnonzero(real | scored)
    needed = int(used[-1]) + 1 if len(used) else 0
    length = min(needed, limit or needed)
    if not real[:length].any():  # an empty row keeps its place, as one token with no label
        return Example({"input_ids": np.zeros(1), "attention_mask": None, "labels": None}, 1, 0, 0, needed > length)
    columns = {
        "input_ids": ids[:length],
        "attention_mask": None if real[:length].all() else real[:length],
        "labels": None if labels is None else labels[:length],
    }
    return Example(columns, length, real[:length].sum(), scored[1:length].sum(), needed > length)


def _over(padded: Array, rows: list[Array | None]) -> Array:
    """Write each row that is given over the start of its line in `padded`."""
    for line, row in zip(padded, rows, strict=True):
        if row is not None:
            line[: len(row)] = row
    return padded


def _micro_batch(ids: Array, mask: Array, labels: Array | None) -> MicroBatch:
    inputs = {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask), "use_cache": False}
    if labels is None:
        return MicroBatch(inputs, {})
    # The labelled positions are found here on the host; on a GPU, finding them would wait for the device.
    following = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED).ravel()
    positions = np.flatnonzero(following != IGNORED)
    return MicroBatch(inputs, {"positions": torch.tensor(positions), "targets": torch.tensor(following[positions])})
