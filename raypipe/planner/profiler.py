"""Runs a model one unit at a time on dummy weights, so that it can be measured without ever having to fit."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from raypipe.data.batching import BatchShape, compute_packed_width
from raypipe.engine.job import Job
from raypipe.engine.passes import ForwardPass
from raypipe.models.loading import load_skeleton, make_ghost_parameter, set_weights
from raypipe.models.long_attention import LazyMask
from raypipe.models.patches import patch_model
from raypipe.ops.lazy_logits import LazyLogits
from raypipe.ops.packed_weights import PackedWeight
from raypipe.ops.randomness import FixedLayerDrop, isolated_rng
from raypipe.partition.graph import WeightSpec
from raypipe.partition.output_specs import leaves, map_leaves
from raypipe.partition.shape_only import virtual_zeros
from raypipe.partition.units import UnitCall, WrapperModule, intercept_child
from raypipe.tasks.base import MicroBatch

Measurement = TypeVar("Measurement")

_DEFERRED_LABEL = "profile"  # marks the weight gradients that wait in the gradient queue
_DUMMY_WEIGHT_RANGE = 0.02


class IsolatedUnit(NamedTuple):
    """One unit with its inputs, which can be run any number of times."""

    run_passes: Callable[..., Iterator[None]]
    """`run_passes(split=...)` runs the unit with a split or a whole backward pass.

    It is a generator that pauses four times, for the caller to take a reading: before the forward pass, after it,
    after the backward pass, and after the weight gradients that a split backward pass left for later.
    """
    output: Any
    """What the unit returns."""
    held_bytes: int = 0
    """For a unit of a vision tower, the size of its arguments and of the pixels. A frozen one saves none of them."""


class SamplePadding(NamedTuple):
    """What decides whether the attention of a job's micro-batches takes a mask. Costs depend on it."""

    is_padded: bool
    """Whether a row may have padding, or hold several examples."""
    hides_own_tokens: bool
    """Whether an example has a mask of its own, as one that is padded on the left does."""

    @staticmethod
    def of(job: Job) -> "SamplePadding":
        """Return what the job's training examples need."""
        examples = job.train
        hides_own_tokens = bool((examples.token_counts < examples.lengths).any())
        shares_rows = job.config.data.pack and 2 * examples.max_length <= compute_packed_width(job.config, examples)
        return SamplePadding(examples.is_ragged or shares_rows or hides_own_tokens, hides_own_tokens)


def make_sample(job: Job, shape: BatchShape) -> MicroBatch:
    """Return a dummy micro-batch whose attention takes a mask if that of any of the job's micro-batches may.

    If the job packs its examples unasked, the rows of `shape` are examples that share one row.
    """
    if job.auto_packed_width:
        task: Any = job.task
        packed: MicroBatch = task.dummy_packed_batch(shape)
        return packed
    padding = SamplePadding.of(job)
    sample = job.task.dummy_batch(shape, padded=padding.is_padded)
    if padding.hides_own_tokens:
        return replace(sample, padding_is_unread=False)
    return sample


class UnitProfiler(Generic[Measurement]):
    """Calls `measure` once for each distinct unit of a model. Identical blocks share one measurement.

    With `shape_only`, the dummy weights and their gradients take no memory. `pooled_units` are the units whose
    backward pass gets a gradient for just one token of each row (see `cpu_pooling.py`).
    """

    def __init__(
        self,
        job: Job,
        shape: BatchShape,
        device: torch.device,
        measure: Callable[[IsolatedUnit], Measurement],
        shape_only: bool = False,
        pooled_units: Container[int] = (),
    ) -> None:
        self.job = job
        self.graph = job.graph
        self.device = device
        self.measure = measure
        self.shape_only = shape_only
        self.pooled_units = pooled_units
        self.model, _ = load_skeleton(job.model, job.config, device)
        self.dispatcher, self.grad_queue = patch_model(self.model, job.graph, job.task.lazy_logits)
        self.forward_pass = ForwardPass(make_sample(job, shape), device, job.dtype)
        self.labels = self.forward_pass.micro_batch.labels
        self._measurements: list[Measurement] = []
        self._measured_calls: dict[Hashable, tuple[list[Measurement], Any]] = {}  # with the output, by signature

    def run(self) -> list[Measurement]:
        """Run the model once, and return the measurement of each unit in `job.graph`."""
        keep_all_layers = FixedLayerDrop(keep=True) if self.graph.drops_layers else nullcontext()
        with isolated_rng(), torch.enable_grad(), keep_all_layers:
            self._set_weights(self.graph.glue_parameters, self._make_dummy_weight)
            with self.forward_pass.context() as micro_batch, self.dispatcher.handled_by(self._handle_call):
                self.dispatcher.call_model(micro_batch.inputs)
        return self._measurements

    def _handle_call(self, call: UnitCall) -> Any:
        """Take the place of the model's call of a module: measure it unless its like is known, and return an output."""
        if isinstance(call.module, WrapperModule) and self.graph.tower_end is not None:
            call = self.dispatcher.open(call, self._handle_call)
        first = len(self._measurements)
        is_halved_block = bool(self.graph.units[first].ends_with)
        indices = range(first, first + (2 if is_halved_block else 1))

        signature = self._compute_signature(call, indices)
        if signature not in self._measured_calls:
            self._measured_calls[signature] = self._measure_call(call, indices)
        measurements, output = self._measured_calls[signature]
        self._measurements += measurements
        return _detach_output(output, call, requires_grad=indices[-1] in self.graph.units_needing_grad)

    def _compute_signature(self, call: UnitCall, indices: range) -> Hashable:
        """Return a key that is equal for calls that cost the same. `indices` are the units of the call."""
        if indices.start in self.graph.forbidden_cuts or indices.stop in self.graph.forbidden_cuts:
            return indices.start  # units that pass hidden state along all have to run
        flops = [self.graph.units[index].flops for index in indices]
        pooled = [index in self.pooled_units for index in indices]
        weights = []
        for name in self._collect_weight_names(indices):
            weight = self.graph.weights[name]
            weights.append(repr(weight._replace(names=())))
        inputs = [(tensor.shape, tensor.requires_grad) for tensor in _list_tensors((call.args, call.kwargs))]
        return repr((type(call.module), flops, pooled, sorted(weights), inputs))

    def _measure_call(self, call: UnitCall, indices: range) -> tuple[list[Measurement], Any]:
        """Give a call dummy weights for as long as it takes to measure it. Return its measurements and its output."""
        names = self._collect_weight_names(indices) - self.graph.glue_parameters
        self._set_weights(names, self._make_dummy_weight)
        with torch.no_grad():
            output = call._replace(args=map_leaves(call.args, _copy_input)).run()

        unit_calls = [(call, output)]
        first_half_end = self.graph.units[indices.start].ends_with
        if first_half_end:
            unit_calls = _split_block_call(call, first_half_end, output)
        held_bytes = 0
        if self.graph.units[indices.start].needs_images:
            held = _list_tensors((call.args, call.kwargs, self.forward_pass.micro_batch.inputs))
            held_bytes = sum(tensor.untyped_storage().nbytes() for tensor in held if type(tensor) is Tensor)
        measurements = []
        for index, (unit_call, unit_output) in zip(indices, unit_calls, strict=True):
            run_passes = partial(self._run_passes, unit_call, index in self.pooled_units)
            measurements.append(self.measure(IsolatedUnit(run_passes, unit_output, held_bytes)))

        if indices.stop < len(self.graph.units):  # the last unit keeps its weights, which lazy logits may still read
            self._set_weights(names, lambda name, weight: make_ghost_parameter(weight, self.device))
        return measurements, output

    def _run_passes(self, call: UnitCall, is_pooled: bool, split: bool) -> Iterator[None]:
        """Run one unit as `IsolatedUnit.run_passes` describes."""
        args, kwargs = map_leaves((call.args, call.kwargs), _copy_input)
        with self.grad_queue.deferring(_DEFERRED_LABEL if split else None):
            yield
            output = call.forward(*args, **kwargs)
            if isinstance(output, LazyLogits):  # the head's work is done inside the loss
                output.chunked_for = self.job.config.device
                loss_weight = 1.0 if self.graph.units_needing_grad else None
                output = self.job.task.compute_loss((output, None), self.labels, loss_weight).objective
            roots = [_Root.of(tensor) for tensor in _list_tensors(output) if tensor.requires_grad]
            del output, args, kwargs  # what stays allocated is what autograd has saved
            yield
            with torch.autocast(self.device.type, enabled=False):
                self._run_backward(roots, is_pooled)
                del roots  # and now, what the weight gradients need
                yield
                self.grad_queue.flush(_DEFERRED_LABEL)
        yield

    def _run_backward(self, roots: list["_Root"], is_pooled: bool) -> None:
        if roots:
            edges = [root.edge for root in roots]
            gradients = [root.make_gradient(self.device, is_pooled) for root in roots]
            # Hidden state may lead back into an earlier unit's graph, which must then survive this pass.
            torch.autograd.backward(edges, gradients, retain_graph=bool(self.graph.forbidden_cuts))

    def _collect_weight_names(self, indices: range) -> set[str]:
        names: set[str] = set()
        for index in indices:
            names |= self.graph.units[index].parameters
        return names

    def _set_weights(self, names: Iterable[str], make_weight: Callable[[str, WeightSpec], Tensor]) -> None:
        set_weights(self.model, {name: self.graph.weights[name] for name in sorted(names)}, make_weight)

    def _make_dummy_weight(self, name: str, weight: WeightSpec) -> Tensor:
        is_frozen_matrix = len(weight.shape) == 2 and not weight.trained
        is_narrow = weight.packing is not None or weight.dtype.itemsize < 4
        if self.shape_only and self.job.config.device == "cpu" and is_frozen_matrix and is_narrow:
            # A CPU converts such a weight a tile at a time, so no converted copy is to be counted.
            return nn.Parameter(virtual_zeros(weight.shape, self.job.dtype), requires_grad=False)
        if weight.packing is not None:
            packed = PackedWeight.make_dummy(weight.shape, weight.packing, self.device, self._make_zeros)
            return nn.Parameter(packed, requires_grad=False)
        if self.shape_only or not weight.dtype.is_floating_point:
            values = virtual_zeros(weight.shape, weight.dtype).to(self.device)
        else:
            values = torch.empty(weight.shape, dtype=weight.dtype, device=self.device)
            values.uniform_(-_DUMMY_WEIGHT_RANGE, _DUMMY_WEIGHT_RANGE)
        parameter = nn.Parameter(values, requires_grad=weight.trained)
        if self.shape_only and weight.trained:
            parameter.grad = virtual_zeros(weight.shape, weight.dtype)
        return parameter

    def _make_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return virtual_zeros(shape, dtype) if self.shape_only else torch.zeros(shape, dtype=dtype, device=self.device)


def _split_block_call(block: UnitCall, child_name: str, block_output: Any) -> list[tuple[UnitCall, Any]]:
    """Return each half of a block as a call of its own, with its output. The first half is the child `child_name`."""
    child_calls: list[tuple[UnitCall, Any]] = []

    def record_child(call: UnitCall) -> Any:
        output = call.run()
        child_calls.append((call, output))
        return output

    def run_second_half(child_output: Any, *args: Any, **kwargs: Any) -> Any:
        with intercept_child(block.module, child_name, lambda call: child_output):
            return block.forward(*args, **kwargs)

    with intercept_child(block.module, child_name, record_child):
        block._replace(args=map_leaves(block.args, _copy_input)).run()
    first_half, first_output = child_calls[0]
    second_half = block._replace(forward=run_second_half, args=(first_output, *block.args))
    return [(first_half, first_output), (second_half, block_output)]


def _detach_output(output: Any, call: UnitCall, requires_grad: bool) -> Any:
    """Return a copy of a call's output with no autograd history. Inputs that it only hands on are left as they are."""
    input_ids = {id(tensor) for tensor in _list_tensors((call.args, call.kwargs))}

    def detach(position: int, leaf: Any) -> Any:
        if type(leaf) is not Tensor or not leaf.is_floating_point() or id(leaf) in input_ids:
            return leaf
        return leaf.detach().requires_grad_(requires_grad).clone()

    return map_leaves(output, detach)


def _copy_input(position: int, leaf: Any) -> Any:
    """Return a copy of a floating-point tensor that has no autograd history, and that a unit may change in place."""
    if not isinstance(leaf, Tensor) or isinstance(leaf, LazyMask) or not leaf.is_floating_point():
        return leaf
    return leaf.detach().requires_grad_(leaf.requires_grad).clone()


class _Root(NamedTuple):
    """An output at which a backward pass begins, without its data."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype

    @staticmethod
    def of(output: Tensor) -> "_Root":
        return _Root(get_gradient_edge(output), output.shape, output.dtype)

    def make_gradient(self, device: torch.device, is_pooled: bool) -> Tensor:
        gradient = torch.ones_like(torch.empty((), dtype=self.dtype, device=device).expand(self.shape))
        if is_pooled and gradient.ndim == 3:
            gradient[:, 1:] = 0
        return gradient


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]
