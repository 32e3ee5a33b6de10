"""What a task is to the engine and the planner."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from raypipe.data.batching import Shape
from raypipe.data.rows import Array, Rows

Scale = float | Tensor | None
"""The weight of a label in the step: one over their count, times any loss scale. None when evaluating."""


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[Any, Any]
    """The model's arguments, by name or by position."""
    labels: dict[Any, Tensor]
    """Empty on a stage that computes no loss."""

    def to(self, device: torch.device) -> "MicroBatch":
        """Always a copy: a model may change its inputs in place, and several passes read one micro-batch."""

        def move(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.clone() if device.type == "cpu" else value.pin_memory().to(device, non_blocking=True)

        return MicroBatch(*({key: move(each) for key, each in part.items()} for part in (self.inputs, self.labels)))


class Loss(NamedTuple):
    total: Tensor
    """The sum over the micro-batch's labels, detached."""
    objective: Tensor | None
    """When training, the scalar whose backward pass completes the gradient of `scale * total`."""


class Task(Protocol):
    lazy_logits: bool
    """Whether `loss` takes `LazyLogits`."""
    causal_input: str | None
    """The input whose later tokens must be hidden from the logits of earlier ones."""
    peft_type: str | None
    """The task's name in an adapter's config."""

    def collate(self, rows: Rows, indices: Array, labelled: bool) -> MicroBatch: ...

    def sample(self, shape: Shape, padded: bool) -> MicroBatch:
        """A made-up micro-batch, for the dry run and for measuring costs."""

    def own_labels(self, batch: MicroBatch) -> Tensor | None:
        """For a sample, the `labels` with which the model itself should find this task's loss. None skips the check."""

    def prediction(self, output: Any) -> Any:
        """The part of the model's output that the loss reads."""

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: Scale) -> Loss: ...

    def metrics(self, loss: float) -> dict[str, float]:
        """The task's scores, from the mean evaluation loss."""
