"""The forward and backward passes of one segment, and what it keeps between them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.errors import SplitError
from raypipe.ops.cross_entropy import LossWeight
from raypipe.partition.ghost import Ghost
from raypipe.partition.graph import ActivationKey, ModelGraph
from raypipe.partition.output_specs import leaves
from raypipe.partition.segment import SegmentModel
from raypipe.partition.units import UnitDispatcher
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import MicroBatch, PipelineTask
from raypipe.transports.base import Message

Buffers = list[tuple[nn.Module, str, Tensor]]


@dataclass
class MicroBatchState:
    """One micro-batch in one segment, from its forward pass to its backward pass."""

    batch: MicroBatch
    seed: int
    scale: LossWeight
    received: dict[int, Message]
    """By the segment that sent it."""
    recompute: bool = False
    """Whether its backward pass will see other weights, and so must run forward again whatever the plan says."""
    outlines: list[Any] = field(default_factory=list)
    values: dict[ActivationKey, Tensor] = field(default_factory=dict)
    ran: set[int] = field(default_factory=set)
    loss: Tensor | None = None
    objective: Tensor | None = None
    hits: Tensor | None = None
    outputs: Tensor | None = None
    buffers: Buffers | None = None
    """Set if the backward pass has to run the forward pass: the buffers as an earlier run of it found them."""


class SegmentRunner:
    def __init__(
        self,
        units: UnitDispatcher,
        graph: ModelGraph,
        task: PipelineTask,
        plan: Plan,
        index: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        segment = plan.segments[index]
        self.index, self.graph, self.task, self.device, self.dtype = index, graph, task, device, dtype
        self.recompute = segment.recompute and not graph.units_needing_grad.isdisjoint(
            range(segment.first, segment.end)
        )
        self.model = SegmentModel(units, graph, segment.first, segment.end, device)
        self._targets = {target: plan.segments[target] for target in plan.targets(index)}
        self._wanted = self._wanted_after(set(range(segment.first, segment.end)))
        own = (units.model.get_submodule(unit.module) for unit in graph.units[segment.first : segment.end])
        self._modules = list(dict.fromkeys(inner for module in own for inner in module.modules()))

    def forward(self, flight: MicroBatchState) -> dict[int, Message]:
        """Return the message for each later segment that needs one."""
        training = flight.scale is not None
        recompute = self.recompute or flight.recompute
        if training and recompute:
            if self.model.is_last:  # it sends nothing on, so its only forward pass can wait for the backward pass
                flight.buffers = []
                return {}
            flight.buffers = [(module, name, buffer.clone()) for module, name, buffer in self._buffers()]
        self._run(flight, with_graph=training and not recompute)
        wanted = self._wanted_after(flight.ran) if self.graph.drops_layers else self._wanted
        messages = self._messages(wanted, flight.values, flight.outlines)
        if flight.buffers is not None:
            flight.values = {}
        return messages

    def backward(self, flight: MicroBatchState, gradients: list[Message]) -> dict[int, Message]:
        """Add to the weights' gradients. Return the gradients for each earlier segment that sent something."""
        if flight.buffers is not None:
            with _swapped_in(flight.buffers):
                self._run(flight, with_graph=True)
        roots: list[tuple[Tensor, Tensor | None]] = [] if flight.objective is None else [(flight.objective, None)]
        roots += [(flight.values[key], each) for message in gradients for key, each in message.tensors.items()]
        if roots := [root for root in roots if root[0].requires_grad]:
            torch.autograd.backward([output for output, _ in roots], [gradient for _, gradient in roots])
        return {
            source: Message({value: each.grad for value, each in message.tensors.items() if each.grad is not None})
            for source, message in flight.received.items()
        }

    def infer(self, inputs: dict[str, Any], received: dict[int, Message], start: int) -> tuple[dict[int, Message], Any]:
        """A pass with no loss, on `inputs` that begin at unit `start`. Return the messages, and the model's output."""
        if self.model.end <= start:
            return {target: Message({}, []) for target in self._wanted}, None
        values = {value: tensor for message in received.values() for value, tensor in message.tensors.items()}
        with torch.no_grad(), autocast(self.device, self.dtype):
            output = self.model(inputs, received[self.index - 1].metadata if self.index else [], values, 0, start)
        made = {
            target: [each for each in wanted if each in output.activations] for target, wanted in self._wanted.items()
        }
        return self._messages(made, output.activations, output.specs), output.result

    def _messages(
        self, wanted: dict[int, list[ActivationKey]], values: dict[ActivationKey, Tensor], outlines: list[Any]
    ) -> dict[int, Message]:
        """Only the next segment needs the outlines."""
        return {
            target: Message({key: values[key].detach() for key in keys}, outlines if target == self.index + 1 else None)
            for target, keys in wanted.items()
        }

    def _run(self, flight: MicroBatchState, with_graph: bool) -> None:
        received = {
            value: tensor.requires_grad_(
                with_graph and tensor.is_floating_point() and value.unit in self.graph.units_needing_grad
            )
            for message in flight.received.values()
            for value, tensor in message.tensors.items()
        }
        outlines = flight.received[self.index - 1].metadata if self.index else []
        batch = flight.batch.to(self.device)
        with torch.set_grad_enabled(with_graph), autocast(self.device, self.dtype):
            output = self.model(batch.inputs, outlines, received, flight.seed)
            flight.outlines, flight.values, flight.ran = output.specs, output.activations, output.computed_units
            if self.model.is_last:
                prediction = self.task.prediction(output.result)
                if any(isinstance(leaf, Ghost) for leaf in leaves(prediction)):
                    raise SplitError("The model's output uses a tensor that its dry run did not. Move the last cut.")
                flight.loss, flight.objective, flight.hits, flight.outputs = self.task.loss(
                    prediction, batch.labels, flight.scale
                )

    def _wanted_after(self, ran: set[int]) -> dict[int, list[ActivationKey]]:
        return {
            target: sorted(value for value in self.graph.inputs(later.first, later.end, ran) if value.unit in ran)
            for target, later in self._targets.items()
        }

    def _buffers(self) -> Buffers:
        return [(module, *named) for module in self._modules for named in module.named_buffers(recurse=False)]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype is torch.float32 else torch.autocast(device.type, dtype, cache_enabled=False)


@contextmanager
def _swapped_in(buffers: Buffers) -> Iterator[None]:
    """A repeated pass works on copies, so that it never updates a buffer twice."""
    current = [(module, name, getattr(module, name)) for module, name, _ in buffers]
    try:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        yield
    finally:
        for module, name, buffer in current:
            setattr(module, name, buffer)
