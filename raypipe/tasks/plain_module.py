"""The task for a user's own `torch.nn.Module` and loss function, on rows that are pairs of (inputs, target)."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypipe.data.batching import BatchShape
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores

_Arrays = dict[Any, Array]
"""One side of a pair. A dict keeps its keys, a tuple is keyed by position, and a single tensor has the key 0."""

_INPUTS_SIDE = 0
_TARGETS_SIDE = 1


class _ArrayPair(NamedTuple):
    """One of the user's rows, as NumPy arrays."""

    inputs: _Arrays
    targets: _Arrays

    def as_columns(self) -> dict[str, Array]:
        """Return the arrays of both sides, by the name of their column in the examples file."""
        columns = {}
        for side, arrays in enumerate(self):
            for key, array in arrays.items():
                columns[_column_name(side, key)] = array
        return columns

    def describe(self) -> str:
        """Return the dtypes and shapes, such as "(float32[3]; int64[])"."""
        return f"({_describe_side(self.inputs)}; {_describe_side(self.targets)})"


@dataclass
class PlainModuleTask:
    """A `PipelineTask` that stacks rows of equal shapes and calls the user's loss function."""

    loss_function: Callable[[Any, Any], Tensor]
    """It takes the model's output and the targets, and returns the mean loss over the rows."""
    first_row: _ArrayPair
    """The first training row. Every other row must have its shapes and dtypes."""
    target_type: type
    """How the loss function expects the targets: as a `Mapping`, a `tuple` or one `Tensor`."""

    lazy_logits = False
    causal_input: str | None = None
    peft_type: str | None = None
    large_inputs: tuple[str, ...] = ()
    label_smoothing = 0.0
    classifies = False
    needs_reference = False
    generation_settings: ClassVar[Mapping[str, Any]] = MappingProxyType({})

    @staticmethod
    def from_first_row(loss_function: Callable[[Any, Any], Tensor], first_row: Any) -> "PlainModuleTask":
        """Return the task for a loss function and for data whose rows look like `first_row`."""
        arrays = _read_pair(first_row, "data, row 1")
        _, target = first_row
        target_type: type = Tensor
        if isinstance(target, Mapping):
            target_type = Mapping
        elif isinstance(target, tuple):
            target_type = tuple
        return PlainModuleTask(loss_function, arrays, target_type)

    @property
    def columns(self) -> dict[str, Any]:
        """The names and NumPy dtypes of an example's arrays."""
        return {name: array.dtype for name, array in self.first_row.as_columns().items()}

    def encode_rows(self, rows: Iterable[Any], split_name: str) -> Iterator[Example]:
        """Yield one example for each of the user's rows. `split_name` says in errors where they came from."""
        expected = self.first_row.describe()
        for number, row in enumerate(rows, start=1):
            where = f"{split_name}, row {number}"
            pair = _read_pair(row, where)
            if pair.describe() != expected:
                raise ConfigError(
                    f"{where} is {pair.describe()}, but the first row of data is {expected}. "
                    "Give all rows the same shapes and types."
                )
            yield Example(columns=pair.as_columns(), length=1, target_count=1, token_count=1, label_count=1)

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Stack the examples at `indices` along a new first dimension."""
        inputs = self._stack(examples, indices, _INPUTS_SIDE)
        if not options.labelled:
            return MicroBatch(inputs, {})
        return MicroBatch(inputs, self._stack(examples, indices, _TARGETS_SIDE))

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return copies of the first row."""
        return MicroBatch(_repeat(self.first_row.inputs, shape.rows), _repeat(self.first_row.targets, shape.rows))

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        """Return None, since a plain module has no built-in loss to compare with."""
        return None

    def select_prediction(self, output: Any) -> Any:
        """Return the whole output, since the loss function may read any of it."""
        return output

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Call the loss function, and turn its mean over the rows into a sum."""
        tensors = tuple(labels.values())
        if self.target_type is Mapping:
            mean = self.loss_function(prediction, labels)
        elif self.target_type is tuple:
            mean = self.loss_function(prediction, tensors)
        else:
            mean = self.loss_function(prediction, tensors[0])
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            raise ConfigError("The loss function should return one number as a tensor: the mean over the rows.")
        total = mean.reshape(()).double() * len(tensors[0])
        if loss_weight is None:
            return LossOutput(total=total.detach(), objective=None)
        return LossOutput(total=total.detach(), objective=total * loss_weight)

    def compute_step_metrics(self, statistics: Sequence[float]) -> dict[str, float | None]:
        """Return no metrics."""
        return {}

    def generates(self, examples: ExampleTable) -> bool:
        """Return False, since a plain module generates no text."""
        return False

    def load_prompts(self, examples: ExampleTable, indices: Array) -> list[Array]:
        """Return no prompts."""
        return []

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return no metrics, so that an evaluation reports only `eval_loss`."""
        return Scores({}, {})

    def _stack(self, examples: ExampleTable, indices: Array, side: int) -> dict[Any, Tensor]:
        """Stack one side's arrays, which are stored flat, and restore their shapes."""
        tensors = {}
        for key, first_array in self.first_row[side].items():
            flat_arrays: list[Any] = examples.take(_column_name(side, key), indices)
            tensors[key] = torch.from_numpy(np.stack(flat_arrays).reshape(len(flat_arrays), *first_array.shape))
        return tensors


def _column_name(side: int, key: Any) -> str:
    """Name a column of the examples file. That file is fingerprinted into run.json, so the names must not change."""
    return f"{side} {key!r}"


def _read_pair(row: Any, where: str) -> _ArrayPair:
    if not isinstance(row, tuple | list) or len(row) != 2:
        raise ConfigError(f"{where} is a {type(row).__name__}. Give each row as a pair, (inputs, target).")
    return _ArrayPair(inputs=_read_side(row[0], where), targets=_read_side(row[1], where))


def _read_side(side: Any, where: str) -> _Arrays:
    if isinstance(side, Mapping):
        values = side
    elif isinstance(side, tuple):
        values = dict(enumerate(side))
    else:
        values = {0: side}
    try:
        return {key: torch.as_tensor(value).numpy(force=True) for key, value in values.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{where} can't be read: {first_line(error)}. Give tensors, arrays or numbers.") from None


def _describe_side(arrays: _Arrays) -> str:
    descriptions = []
    for key in sorted(arrays, key=str):
        description = f"{arrays[key].dtype}{list(arrays[key].shape)}"
        if isinstance(key, str):
            description = f"{key}={description}"
        descriptions.append(description)
    return ", ".join(descriptions)


def _repeat(arrays: _Arrays, num_rows: int) -> dict[Any, Tensor]:
    return {key: torch.from_numpy(np.stack([array] * num_rows)) for key, array in arrays.items()}
