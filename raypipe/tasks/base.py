"""The interface through which the engine and the planner use a task, and the values that cross it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from raypipe.data.batching import BatchShape
from raypipe.data.examples import Array, ExampleTable
from raypipe.models.shared_prompts import SharedPrompts
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.partition.ghost import Ghost


@dataclass(frozen=True)
class MicroBatch:
    """What the model and the loss need for one forward pass."""

    inputs: dict[Any, Any]
    """The model's arguments, by name or by position."""
    labels: dict[Any, Tensor]
    """The tensors that the task's loss reads. It is empty on a stage that computes no loss."""
    padding_is_unread: bool = False
    """Whether all that `attention_mask` hides is at the ends of the rows, and the loss reads no output there.

    Causal attention then runs without a mask. It must be the same on every stage, with or without the labels.
    """
    shared_prompts: SharedPrompts | None = None
    """Where the sequences lie, if the inputs are one row in which pairs of them share their first tokens."""

    def to(self, device: torch.device) -> "MicroBatch":
        """Return a copy on `device`, even if the tensors are there already.

        A model may change its inputs in place, and several passes read the same micro-batch.
        """
        inputs = {key: _copy_to(value, device) for key, value in self.inputs.items()}
        labels = {key: _copy_to(value, device) for key, value in self.labels.items()}
        shared = self.shared_prompts and SharedPrompts(*(_copy_to(value, device) for value in self.shared_prompts))
        return MicroBatch(inputs, labels, self.padding_is_unread, shared)


def _copy_to(value: Any, device: torch.device) -> Any:
    if type(value) is list:  # some processors give a tensor for each image
        return [_copy_to(item, device) for item in value]
    if not isinstance(value, Tensor):
        return value
    if isinstance(value, Ghost):
        return Ghost(value.shape, value.dtype, device)
    if device.type == "cpu":
        return value.clone()
    return value.pin_memory().to(device, non_blocking=True)


class CollateOptions(NamedTuple):
    """What a stage asks of `PipelineTask.collate`."""

    epoch: int = 0
    """The training epoch, counted from 1, which seeds random masks and crops. 0 means evaluation."""
    labelled: bool = True
    """Whether the stage needs the labels."""
    unused_inputs: frozenset[str] = frozenset()
    """The task's `large_inputs` that this stage never reads. Only their shapes have to be right."""
    packed_width: int | None = None
    """The most tokens in a row, if a language model is to pack its examples although `data.pack` is not set."""


@dataclass
class EvalOutput:
    """What the model produced on an evaluation set, or the share of it that one stage saw."""

    loss: float = 0.0
    """The loss, summed over all labels."""
    correct: int = 0
    """How many labels the model predicted correctly."""
    outputs: dict[int, Array] = field(default_factory=dict)
    """Each example's entry of `LossOutput.outputs`, by the example's index."""
    generated: dict[int, Array] = field(default_factory=dict)
    """The generated token ids, by the example's index."""


class Scores(NamedTuple):
    """The metrics and predictions of one evaluation set."""

    metrics: dict[str, float]
    """The metrics, by name."""
    files: dict[str, Any]
    """The content of each predictions file, by the file's suffix. A `.jsonl` file takes a list of lines."""


class PipelineTask(Protocol):
    """A training objective: it builds micro-batches, computes their loss, and scores an evaluation."""

    lazy_logits: bool
    """Whether `compute_loss` accepts `LazyLogits` in place of a tensor."""
    causal_input: str | None
    """The name of the input whose later tokens must not affect the logits of earlier ones, if there is one."""
    peft_type: str | None
    """The `task_type` to write into a peft adapter's config."""
    large_inputs: tuple[str, ...]
    """The inputs that are costly to prepare, such as images. Only the stages that read them do so."""
    label_smoothing: float
    """The label smoothing of the training loss. Evaluation uses none."""
    classifies: bool
    """Whether each example has one class. If so, `compute_loss` counts correct predictions in training too."""
    needs_reference: bool
    """Whether the loss reads `ExampleTable.reference`, which is `LossOutput.outputs` of the model as the run starts."""

    @property
    def generation_settings(self) -> Mapping[str, Any]:
        """The attributes of the model's `GenerationConfig` that the task replaces."""

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Return the examples at `indices` as one micro-batch on the CPU."""

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return a made-up micro-batch for the dry run and for measuring costs. `padded` asks for some padding."""

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        """Return the `labels` argument with which the model itself should compute this task's loss on a dummy batch.

        A check before training compares the two losses. None skips that check.
        """

    def select_prediction(self, output: Any) -> Any:
        """Return the part of the model's output that `compute_loss` reads."""

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return a micro-batch's summed loss and, in training, the objective to call `backward` on.

        `loss_weight` is what each label counts for in the step's loss. It is None in evaluation.
        """

    def compute_step_metrics(self, statistics: Sequence[float]) -> dict[str, float | None]:
        """Return the task's own columns of steps.parquet, given `LossOutput.statistics` summed over a step."""

    def generates(self, examples: ExampleTable) -> bool:
        """Return whether evaluating on `examples` includes generating text."""

    def load_prompts(self, examples: ExampleTable, indices: Array) -> list[Array]:
        """Return the token ids to generate from, for each of the examples at `indices`."""

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return an evaluation's metrics, apart from `eval_loss`, and its predictions. This runs on the driver."""
