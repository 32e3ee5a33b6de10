"""What a task is to the engine and the planner."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from raypipe.data.batching import BatchShape
from raypipe.data.rows import Array, ExampleTable
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.partition.ghost import Ghost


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
            if isinstance(value, Ghost):
                return Ghost(value.shape, value.dtype, device)
            return value.clone() if device.type == "cpu" else value.pin_memory().to(device, non_blocking=True)

        return MicroBatch(*({key: move(each) for key, each in part.items()} for part in (self.inputs, self.labels)))


class CollateOptions(NamedTuple):
    """What a stage wants of a micro-batch."""

    epoch: int = 0
    """From 1, for masks and crops that change with it. 0 is evaluation."""
    labelled: bool = True
    unused_inputs: frozenset[str] = frozenset()
    """Those of the task's `bulky_inputs` of which only the shape matters."""


@dataclass
class EvalOutput:
    """Of an evaluation, or of one stage's part in it."""

    loss: float = 0.0
    correct: int = 0
    """These two are sums."""
    outputs: dict[int, Array] = field(default_factory=dict)
    generated: dict[int, Array] = field(default_factory=dict)
    """These two by row."""


class Scores(NamedTuple):
    metrics: dict[str, float]
    files: dict[str, Any]
    """Predictions, by the ending of their file's name. `.jsonl` takes a list."""


class PipelineTask(Protocol):
    lazy_logits: bool
    """Whether `loss` takes `LazyLogits`."""
    causal_input: str | None
    """The input whose later tokens must be hidden from the logits of earlier ones."""
    peft_type: str | None
    """The task's name in an adapter's config."""
    large_inputs: tuple[str, ...]
    """Those that only the stages that read them should prepare."""
    label_smoothing: float
    classifies: bool
    """Whether `loss` counts hits in training too."""

    def collate(self, rows: ExampleTable, indices: Array, request: CollateOptions) -> MicroBatch: ...

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """A made-up micro-batch, for the dry run and for measuring costs."""

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        """For a sample, the `labels` with which the model itself should find this task's loss. None skips the check."""

    def prediction(self, output: Any) -> Any:
        """The part of the model's output that the loss reads."""

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: LossWeight) -> LossOutput: ...

    def generates(self, rows: ExampleTable) -> bool:
        """Whether an evaluation on `rows` includes generating."""

    def prompts(self, rows: ExampleTable, indices: Array) -> list[Array]:
        """What to generate from."""

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        """On the driver. `eval_loss` is not among these."""
