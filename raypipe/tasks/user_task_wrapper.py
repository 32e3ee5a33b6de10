"""The adapter that lets the engine run a user's `raypipe.Task`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.records import ClassValue, ReadOptions
from raypipe.data.roles import Row
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores
from raypipe.tasks.hub_task import Columns, EncodeOptions, HubTask, TaskInputs
from raypipe.tasks.user_task import Task

_SINGLE_LABEL_KEY = "labels"
"""The name under which labels are kept when the user gives one array instead of a dict."""
_TEMPLATE_SEARCH_ROWS = 64
"""How many rows are encoded at the start to find a short one as the template."""


class _EncodedRow(NamedTuple):
    """What `Task.encode` returned for one row, as NumPy arrays."""

    inputs: Columns
    labels: Columns
    has_label_dict: bool
    """Whether the user gave the labels as a dict."""

    @property
    def length(self) -> int:
        """The number of tokens, or 1 if the inputs are not tokens."""
        return len(self.inputs["input_ids"]) if "input_ids" in self.inputs else 1

    def restore_labels(self, labels: dict[Any, Any]) -> Any:
        """Return `labels` as the user gave this row's: as a dict, or as its only value."""
        return labels if self.has_label_dict else labels[_SINGLE_LABEL_KEY]

    def describe(self) -> str:
        """Return the names, ranks and dtypes of the arrays, which all rows must share."""
        return f"{_describe_arrays(self.inputs)}; {_describe_arrays(self.labels)}"


class UserTaskWrapper(HubTask):
    """A `HubTask` that delegates to a `raypipe.Task`.

    The user's arrays may have any names and shapes, so an example holds them as two safetensors blobs.
    """

    row_formats = ()
    columns = {"inputs": np.uint8, "labels": np.uint8}  # noqa: RUF012
    task_settings = ("num_labels", "data.labels")

    def __init__(self, config: Config, inputs: TaskInputs, user_task: Task) -> None:
        super().__init__(config, inputs)
        self.user_task = user_task
        self.model = replace(self.model, has_task_head=True)
        if config.data.labels:
            self.model = self.model.with_labels(config.data.labels)
        elif config.num_labels:
            self.model = self.model.with_model_config(num_labels=config.num_labels)
        self._template = self._find_template(inputs)

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Yield each record with all of its columns. A data set's class label is given as its number."""
        options = ReadOptions.from_config(self.config.data, remarks)
        for record in source.read_records(options):
            values = {}
            for name, value in record.columns.items():
                values[name] = value.number if isinstance(value, ClassValue) else value
            yield Row(record.where, values)

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield what the user's `encode` makes of the row, after checking it against the template row."""
        encoded = self._call_encode(row, options.tokenizer)
        if encoded is None:
            return
        if encoded.describe() != self._template.describe():
            raise ConfigError(
                f"{row.where}: encode gave {encoded.describe()}, and for another row {self._template.describe()}. "
                "Give all rows the same names, types and dimensions."
            )
        length = encoded.length
        if "input_ids" in encoded.inputs and options.max_length and length > options.max_length:
            raise ConfigError(
                f"{row.where}: encode gave {length} tokens, over the limit of {options.max_length}. Truncate there."
            )
        yield Example(
            columns={"inputs": _serialize(encoded.inputs), "labels": _serialize(encoded.labels)},
            length=length,
            target_count=1,
            token_count=length,
            label_count=int(self.user_task.count(encoded.restore_labels(encoded.labels))),
        )

    def cache_key(self) -> Any:
        """Return None, because there is no telling what the user's code depends on."""
        return None

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Pad and stack the examples at `indices`."""
        inputs = self._pad([_deserialize(examples, index, "inputs") for index in indices], are_labels=False)
        if not options.labelled:
            return MicroBatch(inputs, {})
        labels = self._pad([_deserialize(examples, index, "labels") for index in indices], are_labels=True)
        return MicroBatch(inputs, labels)

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return copies of the template row, lengthened to at least `shape.length` tokens."""
        inputs = self._lengthen(self._template.inputs, shape.length)
        labels = self._lengthen(self._template.labels, shape.length)
        return MicroBatch(
            self._pad([inputs] * shape.rows, are_labels=False),
            self._pad([labels] * shape.rows, are_labels=True),
        )

    def select_prediction(self, output: Any) -> Any:
        """Return the whole output, since the user's loss may read any of it."""
        return output

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the user's summed loss. In evaluation, also return the user's predictions."""
        total = self.user_task.loss(prediction, self._template.restore_labels(labels))
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise ConfigError(f"{self._class_name}.loss should return one number as a tensor: the sum.")
        total = total.reshape(()).float()
        if loss_weight is None:
            return LossOutput(total=total, objective=None, outputs=self.user_task.predict(prediction))
        return LossOutput(total=total.detach(), objective=total * loss_weight)

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return the user's metrics and predictions, or nothing if the user's task does not predict."""
        if not eval_output.outputs:
            return Scores({}, {})
        predictions = []
        labels = []
        for index in range(len(examples)):
            predictions.append(eval_output.outputs[index])
            labels.append(self._template.restore_labels(_deserialize(examples, index, "labels")))
        metrics = self.user_task.metrics(predictions, labels)
        lines = [{"prediction": prediction.tolist()} for prediction in predictions]
        return Scores({str(name): float(value) for name, value in metrics.items()}, {".jsonl": lines})

    @property
    def _class_name(self) -> str:
        return type(self.user_task).__name__

    def _find_template(self, inputs: TaskInputs) -> _EncodedRow:
        """Return the shortest of the first rows. Dummy batches are made from it, and other rows are checked by it."""
        candidates = []
        if inputs.source is not None:
            for row in islice(self.read_rows(inputs.source, []), _TEMPLATE_SEARCH_ROWS):
                encoded = self._call_encode(row, inputs.processor)
                if encoded is not None:
                    candidates.append(encoded)
        if not candidates:
            raise ConfigError(f"{self._class_name}.encode gave nothing for the first rows. Check it and the data.")
        return min(candidates, key=lambda candidate: candidate.length)

    def _call_encode(self, row: Row, tokenizer: Any) -> _EncodedRow | None:
        """Call the user's `encode`, and turn any failure into a `ConfigError` that names the row."""
        try:
            encoded = self.user_task.encode(row.values, tokenizer)
            if encoded is None:
                return None
            inputs, labels = encoded
            has_label_dict = isinstance(labels, Mapping)
            label_arrays = _to_arrays(labels if has_label_dict else {_SINGLE_LABEL_KEY: labels})
            return _EncodedRow(_to_arrays(inputs), label_arrays, has_label_dict)
        except Exception as error:
            raise ConfigError(
                f"{row.where}: {self._class_name}.encode failed: {type(error).__name__}: {first_line(error)}. "
                f"It gets the columns {', '.join(row.values):.200}, and returns (arguments, labels) as numbers."
            ) from error

    def _lengthen(self, arrays: Columns, min_length: int) -> Columns:
        """Repeat each of the template's arrays that has one entry per token, until it has `min_length` entries."""
        if "input_ids" not in self._template.inputs:
            return arrays
        length = self._template.length
        lengthened = dict(arrays)
        for name, array in arrays.items():
            if array.shape[:1] == (length,):
                lengthened[name] = array[np.arange(max(length, min_length)) % length]
        return lengthened

    def _pad(self, rows: Sequence[Columns], are_labels: bool) -> dict[Any, Tensor]:
        """Stack the arrays of each name, padding every dimension at its end."""
        tensors = {}
        for name, first_array in rows[0].items():
            pad_value = self._pad_value(name, first_array, are_labels)
            max_shape = np.max([row[name].shape for row in rows], axis=0).astype(int)
            padded = np.full((len(rows), *max_shape), pad_value, first_array.dtype)
            for index, row in enumerate(rows):
                region = tuple(map(slice, row[name].shape))
                padded[index : index + 1, *region] = row[name]
            tensors[name] = torch.from_numpy(padded)
        return tensors

    def _pad_value(self, name: str, array: Array, is_label: bool) -> float:
        if name in self.user_task.padding:
            return self.user_task.padding[name]
        if is_label and array.dtype.kind == "i":
            return IGNORE_INDEX
        if not is_label and name == "input_ids":
            return getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0
        return 0


def _to_arrays(values: Mapping[str, Any]) -> Columns:
    """Convert lists, numbers and tensors to contiguous NumPy arrays, with floats as float32."""
    arrays = {}
    for name, value in values.items():
        tensor = torch.as_tensor(value)
        if tensor.is_floating_point():
            tensor = tensor.float()
        arrays[name] = tensor.contiguous().numpy(force=True)
    return arrays


def _describe_arrays(arrays: Columns) -> str:
    return ", ".join(f"{name} ({array.ndim}-d {array.dtype})" for name, array in sorted(arrays.items()))


def _serialize(arrays: Columns) -> Array:
    return np.frombuffer(safetensors.numpy.save(arrays), np.uint8)


def _deserialize(examples: ExampleTable, index: int, column: str) -> Columns:
    return safetensors.numpy.load(examples.read_example(index, [column])[column].tobytes())
