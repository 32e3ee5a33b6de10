"""A user's own model and loss function, on pairs of inputs and a target."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raypipe.data.batching import BatchShape
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores

Parts = dict[Any, Array]
"""A tensor, a tuple or a dict of them, by position or name."""


@dataclass
class PlainModuleTask:
    function: Callable[[Any, Any], Tensor]
    """From the model's output and the targets to the mean loss over the rows."""
    first: tuple[Parts, Parts]
    """Every row has the shapes of this one."""
    target_kind: type
    lazy_logits = False
    causal_input: str | None = None
    peft_type: str | None = None
    large_inputs: tuple[str, ...] = ()
    label_smoothing = 0.0
    classifies = False

    @staticmethod
    def of(function: Callable[[Any, Any], Tensor], row: Any) -> "PlainModuleTask":
        first = _parts(row, "data, row 1")
        return PlainModuleTask(
            function, first, next((kind for kind in (Mapping, tuple) if isinstance(row[1], kind)), Tensor)
        )

    @property
    def columns(self) -> dict[str, Any]:
        return {f"{side} {key!r}": each.dtype for side, parts in enumerate(self.first) for key, each in parts.items()}

    def examples(self, rows: Iterable[Any], name: str) -> Iterator[Example]:
        expected = _forms(self.first)
        for number, row in enumerate(rows, start=1):
            parts = _parts(row, f"{name}, row {number}")
            if _forms(parts) != expected:
                raise ConfigError(
                    f"{name}, row {number} is {_forms(parts)}, but the first row of data is {expected}. "
                    "Give all rows the same shapes and types."
                )
            yield Example(
                {f"{i} {key!r}": each for i, side in enumerate(parts) for key, each in side.items()}, 1, 1, 1, 1
            )

    def collate(self, rows: ExampleTable, indices: Array, request: CollateOptions) -> MicroBatch:
        def stacked(side: int) -> dict[Any, Tensor]:
            cells: dict[Any, Any] = {key: rows.take(f"{side} {key!r}", indices) for key in self.first[side]}
            return {
                key: torch.from_numpy(np.stack(each).reshape(len(each), *self.first[side][key].shape))
                for key, each in cells.items()
            }

        return MicroBatch(stacked(0), stacked(1) if request.labelled else {})

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        sides = (
            {key: torch.from_numpy(np.stack([row] * shape.rows)) for key, row in each.items()} for each in self.first
        )
        return MicroBatch(*sides)

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        return None

    def prediction(self, output: Any) -> Any:
        return output

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: LossWeight) -> LossOutput:
        tensors = tuple(labels.values())
        forms: dict[type, Any] = {Mapping: labels, tuple: tensors, Tensor: tensors[0]}
        mean = self.function(prediction, forms[self.target_kind])
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            raise ConfigError("The loss function should return one number as a tensor: the mean over the rows.")
        total = mean.reshape(()).double() * len(tensors[0])
        return LossOutput(total.detach(), None if scale is None else total * scale)

    def generates(self, rows: ExampleTable) -> bool:
        return False

    def prompts(self, rows: ExampleTable, indices: Array) -> list[Array]:
        return []

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        return Scores({}, {})


def _parts(row: Any, where: str) -> tuple[Parts, Parts]:
    if not isinstance(row, tuple | list) or len(row) != 2:
        raise ConfigError(f"{where} is a {type(row).__name__}. Give each row as a pair, (inputs, target).")

    def arrays(side: Any) -> Parts:
        named = side if isinstance(side, Mapping) else dict(enumerate(side if isinstance(side, tuple) else [side]))
        try:
            return {key: torch.as_tensor(each).numpy(force=True) for key, each in named.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(f"{where} can't be read: {first_line(error)}. Give tensors, arrays or numbers.") from None

    return arrays(row[0]), arrays(row[1])


def _forms(parts: tuple[Parts, Parts]) -> str:
    def show(side: Parts) -> str:
        named = sorted(side.items(), key=lambda item: str(item[0]))
        return ", ".join(f"{f'{key}=' * isinstance(key, str)}{each.dtype}{list(each.shape)}" for key, each in named)

    return f"({show(parts[0])}; {show(parts[1])})"
