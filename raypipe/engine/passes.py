"""The forward pass, the loss and the backward pass of one micro-batch in one segment.

`SegmentRunner.forward` runs the segment's units on the activations from earlier segments. In the last segment it ends
with `_compute_loss`. `SegmentRunner.backward` backpropagates from that loss, or from the gradients that later segments
sent back. A `MicroBatchState` carries everything from the one pass to the other.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from raypipe.errors import SplitError
from raypipe.models.attention import HostMasks
from raypipe.models.overrides import override_transformers
from raypipe.models.patches import PatchedModel
from raypipe.ops.cross_entropy import LossWeight
from raypipe.partition.ghost import Ghost
from raypipe.partition.graph import ActivationKey, ModelGraph
from raypipe.partition.output_specs import leaves
from raypipe.partition.recomputation import Buffers, clone_buffers, swap_buffers
from raypipe.partition.segment import Recomputation, SegmentModel
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import MicroBatch, PipelineTask
from raypipe.transports.base import Message


@dataclass
class MicroBatchState:
    """One micro-batch in one segment, from its forward pass to its backward pass."""

    micro_batch: MicroBatch
    seed: int
    """The seed of its dropout and other random draws."""
    loss_weight: LossWeight
    """The factor by which its summed loss is multiplied before backpropagation. None in an evaluation."""
    received: dict[int, Message]
    """The activations from earlier segments, by the segment that sent them."""
    force_recompute: bool = False
    """Whether the backward pass will see other weights, and so must repeat the forward pass whatever the plan says."""

    # The forward pass fills in the rest.
    specs: list[Any] = field(default_factory=list)
    """The output spec of every unit up to the end of this segment."""
    activations: dict[ActivationKey, Tensor] = field(default_factory=dict)
    """The outputs of this segment that later segments need."""
    computed_units: set[int] = field(default_factory=set)
    """The units that ran. LayerDrop may skip some, and a micro-batch without images skips the vision tower."""
    saved_buffers: Buffers | None = None
    """The buffers as the forward pass found them, if the backward pass has to repeat it. Otherwise None."""

    # Only the last segment has these.
    loss: Tensor | None = None
    """The loss, summed over the labels, for logging."""
    objective: Tensor | None = None
    """The weighted loss that is backpropagated."""
    correct: Tensor | None = None
    """The number of correct predictions, if the task counts them."""
    statistics: Tensor | None = None
    """The sums from which the task makes its own metrics of a step, if it has any."""
    outputs: Tensor | None = None
    """What the task keeps of each row in order to score an evaluation."""


class SegmentRunner:
    """Runs micro-batches through segment `index` of a plan, with autocast to `dtype`."""

    def __init__(
        self,
        model: PatchedModel,
        graph: ModelGraph,
        task: PipelineTask,
        plan: Plan,
        index: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        segment = plan.segments[index]
        unit_indices = range(segment.first, segment.end)
        self.index = index
        self.graph = graph
        self.task = task
        self.device = device
        self.dtype = dtype
        self.segment_model = SegmentModel(model.dispatcher, graph, segment.first, segment.end, device)
        self._grad_queue = model.grad_queue
        self._recomputed_blocks = frozenset(segment.recomputed_blocks)
        self._is_nested = segment.nested and not graph.units_needing_grad.isdisjoint(unit_indices)
        """Whether to save memory by repeating the forward pass. A segment that needs no gradient has none to save."""
        self._targets = {target: plan.segments[target] for target in plan.targets(index)}
        """The later segments that this one sends to, by index."""
        self._keys_to_send = self._find_keys_to_send(set(unit_indices))
        self._modules = [model.dispatcher.model.get_submodule(graph.units[index].module) for index in unit_indices]

    def forward(self, state: MicroBatchState) -> dict[int, Message]:
        """Run the forward pass, and return the activations for each later segment that needs some, by its index."""
        is_training = state.loss_weight is not None
        will_recompute = is_training and (self._is_nested or state.force_recompute)
        if will_recompute:
            if self.segment_model.is_last:  # it sends nothing on, so its forward pass can wait for the backward pass
                state.saved_buffers = []
                return {}
            state.saved_buffers = clone_buffers(*self._modules)

        self._run_model(state, with_grad=is_training and not will_recompute)

        keys_to_send = self._keys_to_send
        if self.graph.drops_layers:
            keys_to_send = self._find_keys_to_send(state.computed_units)
        messages = self._build_messages(keys_to_send, state.activations, state.specs)
        if will_recompute:
            state.activations = {}
        return messages

    def backward(self, state: MicroBatchState, gradients: list[Message]) -> dict[int, Message]:
        """Run the backward pass from the loss, or from the `gradients` of the activations that were sent on.

        This adds to the gradients of the weights. Return the gradients of the received activations, by their sender.
        """
        if state.saved_buffers is not None:
            with swap_buffers(state.saved_buffers):
                self._run_model(state, with_grad=True)

        outputs: list[Tensor] = []
        output_grads: list[Tensor | None] = []
        if state.objective is not None and state.objective.requires_grad:
            outputs.append(state.objective)
            output_grads.append(None)
        for message in gradients:
            for key, gradient in message.tensors.items():
                if state.activations[key].requires_grad:
                    outputs.append(state.activations[key])
                    output_grads.append(gradient)
        if outputs:
            torch.autograd.backward(outputs, output_grads)

        messages = {}
        for source, message in state.received.items():
            input_grads = {key: tensor.grad for key, tensor in message.tensors.items() if tensor.grad is not None}
            messages[source] = Message(input_grads)
        return messages

    def infer(
        self, inputs: dict[str, Any], received: dict[int, Message], entry_unit: int
    ) -> tuple[dict[int, Message], Any]:
        """Run a forward pass with no loss and no gradients, on `inputs` that make the model begin at `entry_unit`.

        Return the messages for later segments, and the model's output, which is None except in the last segment.
        """
        if self.segment_model.end <= entry_unit:
            return {target: Message({}, []) for target in self._targets}, None
        activations: dict[ActivationKey, Tensor] = {}
        for message in received.values():
            activations.update(message.tensors)
        with torch.no_grad(), autocast(self.device, self.dtype):
            output = self.segment_model(inputs, self._earlier_specs(received), activations, 0, entry_unit)
        return self._build_messages(self._keys_to_send, output.activations, output.specs), output.result

    def _run_model(self, state: MicroBatchState, with_grad: bool) -> None:
        """Run the segment's units, followed by the loss in the last segment, and store the results in `state`."""
        received = {}
        for message in state.received.values():
            for key, tensor in message.tensors.items():
                needs_grad = with_grad and tensor.is_floating_point() and key.unit in self.graph.units_needing_grad
                received[key] = tensor.requires_grad_(needs_grad)
        forward_pass = ForwardPass(state.micro_batch, self.device, self.dtype)
        recomputation = None
        if with_grad and self._recomputed_blocks:
            # A weight gradient that waited would hold the very tensors that recomputation is there to drop.
            first_context = self._grad_queue.never_deferring
            recomputation = Recomputation(self._recomputed_blocks, first_context, forward_pass.context)
        with torch.set_grad_enabled(with_grad), forward_pass.context() as micro_batch:
            specs = self._earlier_specs(state.received)
            output = self.segment_model(micro_batch.inputs, specs, received, state.seed, recomputation=recomputation)
            state.specs = output.specs
            state.activations = output.activations
            state.computed_units = output.computed_units
            if self.segment_model.is_last:
                self._compute_loss(state, output.result, micro_batch.labels)

    def _compute_loss(self, state: MicroBatchState, model_output: Any, labels: dict[Any, Tensor]) -> None:
        """Take the task's loss of the model's output, and store it in `state`."""
        prediction = self.task.select_prediction(model_output)
        if any(isinstance(leaf, Ghost) for leaf in leaves(prediction)):
            raise SplitError("The model's output uses a tensor that its dry run did not. Move the last cut.")
        result = self.task.compute_loss(prediction, labels, state.loss_weight)
        state.loss = result.total
        state.objective = result.objective
        state.correct = result.correct
        state.statistics = result.statistics
        state.outputs = result.outputs

    def _earlier_specs(self, received: dict[int, Message]) -> list[Any]:
        """Return the output specs of all units before this segment, which come with the previous one's message."""
        if self.index == 0:
            return []
        return received[self.index - 1].metadata

    def _find_keys_to_send(self, computed_units: set[int]) -> dict[int, list[ActivationKey]]:
        """Return, for each later segment, the outputs of `computed_units` that it reads."""
        keys_to_send = {}
        for target, segment in self._targets.items():
            inputs = self.graph.activations_needed(segment.first, segment.end, computed_units)
            keys_to_send[target] = sorted(key for key in inputs if key.unit in computed_units)
        return keys_to_send

    def _build_messages(
        self, keys_to_send: dict[int, list[ActivationKey]], activations: dict[ActivationKey, Tensor], specs: list[Any]
    ) -> dict[int, Message]:
        """Return a message of detached activations for each later segment. Only the next one needs the specs.

        The keys of units that did not run are left out.
        """
        messages = {}
        for target, keys in keys_to_send.items():
            ran = [key for key in keys if specs[key.unit] is not None]
            tensors = {key: activations[key].detach() for key in ran}
            messages[target] = Message(tensors, specs if target == self.index + 1 else None)
        return messages


class ForwardPass:
    """A micro-batch on its device, with all that a forward pass on it has to set up."""

    def __init__(self, micro_batch: MicroBatch, device: torch.device, dtype: torch.dtype) -> None:
        self.micro_batch = micro_batch.to(device)
        self._masks = HostMasks(
            micro_batch.inputs, self.micro_batch.inputs, micro_batch.padding_is_unread, self.micro_batch.shared_prompts
        )
        self._device = device
        self._dtype = dtype

    @contextmanager
    def context(self) -> Iterator[MicroBatch]:
        """Set autocast and transformers up, and yield the micro-batch."""
        with autocast(self._device, self._dtype), override_transformers(self._masks):
            yield self.micro_batch


def forward_context(
    micro_batch: MicroBatch, device: torch.device, dtype: torch.dtype
) -> AbstractContextManager[MicroBatch]:
    """Set autocast and transformers up for a forward pass on `micro_batch`, and yield its copy on `device`."""
    return ForwardPass(micro_batch, device, dtype).context()


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return a context that autocasts to `dtype`, and does nothing for float32."""
    if dtype is torch.float32:
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)
