"""A user's `raypipe.Task` as the engine needs it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.data.features import ClassValue
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.records import Dialect
from raypipe.data.roles import Row
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks import user_task
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores
from raypipe.tasks.hub_task import Columns, EncodeOptions, HubTask, TaskInputs

_BARE = "labels"  # the name of labels that are no dict
_SURVEYED = 64


class UserTaskWrapper(HubTask):
    row_formats = ()
    columns = {"inputs": np.uint8, "labels": np.uint8}  # noqa: RUF012
    task_settings = ("num_labels", "data.labels")

    def __init__(self, config: Config, materials: TaskInputs, own: user_task.Task) -> None:
        super().__init__(config, materials)
        self.own, self.model = own, replace(self.model, has_task_head=True)
        if names := config.data.labels:
            self.model = self.model.with_labels(names)
        elif config.num_labels:
            self.model = self.model.with_settings(num_labels=config.num_labels)
        rows = islice(self.rows(materials.source, []), _SURVEYED) if materials.source else ()
        if not (encoded := [each for row in rows if (each := self._encode(row, materials.processor))]):
            raise ConfigError(f"{type(own).__name__}.encode gave nothing for the first rows. Check it and the data.")
        inputs, labels = min(encoded, key=lambda each: _length(each[0]))
        self._is_bare, self._shortest = not isinstance(labels, dict), (inputs, _named(labels))

    def cache_key(self) -> Any:
        return None

    def rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        dialect = Dialect(header=tuple(self.config.data.header or ()), remarks=remarks)
        for where, columns, _ in source.records(dialect):
            yield Row(
                where, {name: each.number if isinstance(each, ClassValue) else each for name, each in columns.items()}
            )

    def examples(self, row: Row, reading: EncodeOptions) -> Iterator[Example]:
        if (encoded := self._encode(row, reading.tokenizer)) is None:
            return
        sides, length = (encoded[0], _named(encoded[1])), _length(encoded[0])
        if _forms(sides) != _forms(self._shortest):
            raise ConfigError(
                f"{row.where}: encode gave {_forms(sides)}, and for another row {_forms(self._shortest)}. "
                "Give all rows the same names, types and dimensions."
            )
        if "input_ids" in sides[0] and reading.max_length and length > reading.max_length:
            raise ConfigError(
                f"{row.where}: encode gave {length} tokens, over the limit of {reading.max_length}. Truncate there."
            )
        columns = {
            name: np.frombuffer(safetensors.numpy.save(side), np.uint8)
            for name, side in zip(self.columns, sides, strict=True)
        }
        yield Example(columns, length, 1, length, int(self.own.count(encoded[1])))

    def collate(self, rows: ExampleTable, indices: Array, request: CollateOptions) -> MicroBatch:
        inputs = self._padded([_side(rows, index, "inputs") for index in indices], are_labels=False)
        labels = [_side(rows, index, "labels") for index in indices] if request.labelled else []
        return MicroBatch(inputs, self._padded(labels, are_labels=True) if labels else {})

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """The shortest row seen, with whatever runs along its tokens repeated until it is long enough."""
        length = _length(self._shortest[0])

        def longer(each: Array) -> Array:
            runs_along = "input_ids" in self._shortest[0] and each.shape[:1] == (length,)
            return each[np.arange(max(length, shape.length)) % length] if runs_along else each

        inputs, labels = ({name: longer(each) for name, each in side.items()} for side in self._shortest)
        return MicroBatch(self._padded([inputs] * shape.rows, False), self._padded([labels] * shape.rows, True))

    def prediction(self, output: Any) -> Any:
        return output

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: LossWeight) -> LossOutput:
        total = self.own.loss(prediction, labels[_BARE] if self._is_bare else labels)
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise ConfigError(f"{type(self.own).__name__}.loss should return one number as a tensor: the sum.")
        total = total.reshape(()).float()
        if scale is None:
            return LossOutput(total, None, outputs=self.own.predict(prediction))
        return LossOutput(total.detach(), total * scale)

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        if not outcome.outputs:
            return Scores({}, {})
        predictions = [outcome.outputs[index] for index in range(len(rows))]
        labels = [_side(rows, index, "labels") for index in range(len(rows))]
        metrics = self.own.metrics(predictions, [each[_BARE] if self._is_bare else each for each in labels])
        lines = [{"prediction": each.tolist()} for each in predictions]
        return Scores({str(name): float(value) for name, value in metrics.items()}, {".jsonl": lines})

    def _encode(self, row: Row, tokenizer: Any) -> tuple[Columns, Any] | None:
        try:
            if (encoded := self.own.encode(row.values, tokenizer)) is None:
                return None
            inputs, labels = encoded
            labels = (
                {name: _array(each) for name, each in labels.items()} if isinstance(labels, Mapping) else _array(labels)
            )
            return {name: _array(each) for name, each in inputs.items()}, labels
        except Exception as error:
            raise ConfigError(
                f"{row.where}: {type(self.own).__name__}.encode failed: {type(error).__name__}: {first_line(error)}. "
                f"It gets the columns {', '.join(row.values):.200}, and returns (arguments, labels) as numbers."
            ) from error

    def _padded(self, rows: Sequence[Columns], are_labels: bool) -> dict[Any, Tensor]:
        found = {}
        for name, first in rows[0].items():
            filler = IGNORE_INDEX if are_labels and first.dtype.kind == "i" else 0
            if name == "input_ids" and not are_labels:
                filler = getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0
            sizes = np.max([each[name].shape for each in rows], axis=0).astype(int)
            table = np.full((len(rows), *sizes), self.own.padding.get(name, filler), first.dtype)
            for index, each in enumerate(rows):
                table[index : index + 1][:, *(slice(size) for size in each[name].shape)] = each[name]
            found[name] = torch.from_numpy(table)
        return found


def _array(value: Any) -> Array:
    tensor = torch.as_tensor(value)
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy(force=True)


def _named(labels: Any) -> Columns:
    return labels if isinstance(labels, dict) else {_BARE: labels}


def _length(inputs: Columns) -> int:
    return len(inputs["input_ids"]) if "input_ids" in inputs else 1


def _side(rows: ExampleTable, index: int, column: str) -> Columns:
    return safetensors.numpy.load(rows.row(index, [column])[column].tobytes())


def _forms(sides: tuple[Columns, Columns]) -> str:
    return "; ".join(
        ", ".join(f"{name} ({each.ndim}-d {each.dtype})" for name, each in sorted(side.items())) for side in sides
    )
