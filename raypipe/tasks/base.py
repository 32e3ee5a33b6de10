"""What a task is."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from raypipe.config import DataConfig
from raypipe.data.rows import Array, Example, Rows
from raypipe.models.source import ModelSource


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]
    """The model's keyword arguments."""
    labels: dict[str, Tensor]
    """Empty on a stage that computes no loss."""

    def to(self, device: torch.device) -> "MicroBatch":
        def move(value: Any) -> Any:
            if not isinstance(value, Tensor) or device.type == "cpu":
                return value
            return value.pin_memory().to(device, non_blocking=True)

        return MicroBatch(*({key: move(each) for key, each in part.items()} for part in (self.inputs, self.labels)))


class Loss(NamedTuple):
    total: Tensor
    """The sum over the micro-batch's labels, detached."""
    objective: Tensor | None
    """When training, the scalar whose backward pass completes the gradient of `scale * total`."""


class Task(Protocol):
    model_classes: Any
    """The mapping of transformers from a config's type to the model class."""
    roles: tuple[str, ...]
    """The columns that a user's rows may have."""
    columns: tuple[str, ...]
    """The columns of prepared rows."""

    def default_length(self, files: list[Path], model: ModelSource) -> int | None:
        """The value of `data.max_length` if the user gives none."""

    def examples(self, files: list[Path], data: DataConfig, model: ModelSource, tokenizer: Any) -> Iterator[Example]:
        """Read, check and tokenize."""

    def collate(self, rows: Rows, indices: Array, labelled: bool) -> MicroBatch: ...

    def sample(self, model: ModelSource, rows: int, length: int, padded: bool) -> MicroBatch:
        """A made-up micro-batch, for the dry run and for measuring costs."""

    def prediction(self, output: Any) -> Tensor:
        """The part of the model's output that the loss reads."""

    def loss(self, prediction: Tensor, labels: dict[str, Tensor], scale: float | None) -> Loss:
        """`scale` is one over the step's label count, or None when evaluating."""

    def metrics(self, loss: float) -> dict[str, float]:
        """The task's scores, from the mean evaluation loss."""
