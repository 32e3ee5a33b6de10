"""Running one segment of a model.

A segment calls the model's own `forward`, and is handed every unit call on the way:

- A unit before the segment is skipped. Its output is rebuilt from its spec, with the tensors that this segment has
  received, and ghosts for the rest.
- A unit in the segment is computed.
- After the segment's last unit, an exception leaves the model's `forward`.

So the model's own glue builds the masks and positions on every stage.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypipe.errors import SplitError
from raypipe.ops.randomness import derive_seed, seed_python
from raypipe.partition.ghost import Ghost
from raypipe.partition.graph import ActivationKey, ModelGraph
from raypipe.partition.output_specs import TensorSpec, leaves, rebuild_output, run_and_describe
from raypipe.partition.recomputation import recomputing
from raypipe.partition.units import UnitCall, UnitDispatcher, WrapperModule, intercept_child


@dataclass
class SegmentOutput:
    """What one segment produced from one micro-batch."""

    specs: list[Any]
    """The output spec of every unit up to the segment's end. It is None for a unit that the model skipped."""
    activations: dict[ActivationKey, Tensor] = field(default_factory=dict)
    """The tensors that later segments need."""
    computed_units: set[int] = field(default_factory=set)
    """The indices of the units that this segment computed."""
    result: Any = None
    """The model's output, if this is the last segment."""


class Recomputation(NamedTuple):
    """The blocks that keep only their inputs in one forward pass, and what they need in order to run again."""

    blocks: Container[str]
    """Their names, as `Unit.block_name` gives them."""
    first_context: Callable[[], AbstractContextManager[Any]]
    """Returns a context for the first run of each."""
    repeat_context: Callable[[], AbstractContextManager[Any]]
    """Returns a context for the second run, which sets up again what the forward pass had, such as autocast."""


class SegmentModel:
    """Units `first` to `end - 1` of a model, which can be called like a model of their own."""

    def __init__(
        self, dispatcher: UnitDispatcher, graph: ModelGraph, first: int, end: int, device: torch.device
    ) -> None:
        self.dispatcher = dispatcher
        self.graph = graph
        self.first = first
        self.end = end
        self.device = device
        self.is_last = end == len(graph.units)

        self.observe: Callable[[int, Any], None] = lambda index, output: None
        """A hook that is called with the index and the output of each unit that is computed."""

        self.keys_to_send: dict[int, list[ActivationKey]] = {}
        """The activations that later segments may need, by the unit that returns them."""
        for key in sorted(graph.activations_needed(end, len(graph.units))):
            self.keys_to_send.setdefault(key.unit, []).append(key)

        self.generators = [torch.default_generator]
        """The generators of torch from which the model can draw."""
        if device.type == "cuda":
            torch.cuda.init()
            self.generators.append(torch.cuda.default_generators[device.index or 0])

    def __call__(
        self,
        inputs: dict[Any, Any],
        specs: list[Any],
        received: dict[ActivationKey, Tensor],
        seed: int,
        entry_unit: int = 0,
        recomputation: Recomputation | None = None,
    ) -> SegmentOutput:
        """Run the segment's forward pass on one micro-batch.

        Args:
            inputs: The arguments of the whole model.
            specs: The output specs of all earlier units, from the previous segment.
            received: The activations that cross into this segment.
            seed: The micro-batch's seed.
            entry_unit: The unit at which `inputs` make the model begin, as `encoder_outputs` makes it omit its encoder.
            recomputation: The blocks that the backward pass will run again, if any.
        """
        return _SegmentPass(self, specs, received, seed, entry_unit, recomputation).run(inputs)


class _SegmentEnded(BaseException):
    """Leaves the model's forward pass early. A model's own `except Exception` does not catch it."""


class _SegmentPass:
    """One forward pass of a segment, which follows the model from unit to unit."""

    def __init__(
        self,
        segment: SegmentModel,
        specs: list[Any],
        received: dict[ActivationKey, Tensor],
        seed: int,
        entry_unit: int,
        recomputation: Recomputation | None,
    ) -> None:
        self.recomputation = recomputation
        self.segment = segment
        self.units = segment.graph.units
        self.received = received
        self.seed = seed
        self.output = SegmentOutput(list(specs))
        self.index = entry_unit - 1
        """The latest unit that the model has reached. In a halved block, this is the second half."""

    def run(self, inputs: dict[Any, Any]) -> SegmentOutput:
        """Call the model, and let it run as far as the end of the segment."""
        dispatcher = self.segment.dispatcher
        self._reseed(self.index, "glue")
        seed_python(self.seed)
        try:
            with dispatcher.handled_by(self._handle_unit):
                self.output.result = dispatcher.call_model(inputs)
            self._find_next_unit(None)  # checks that the model left out no unit at its end
            self._mark_dropped_units(self.segment.end)
        except _SegmentEnded:
            pass
        except SplitError as error:
            nearest = self.units[min(max(self.index, 0), self.segment.end - 1)]
            raise SplitError(f"The model can't be split like this: near {nearest.name}, {error}.") from error
        return self.output

    def _handle_unit(self, call: UnitCall) -> Any:
        """Skip or compute a module that the model calls, and return its output to the model."""
        segment = self.segment
        tower_end = segment.graph.tower_end
        if isinstance(call.module, WrapperModule) and tower_end is not None and segment.first <= tower_end:
            call = segment.dispatcher.open(call, self._handle_unit)
        called = self._find_next_unit(call.name)
        self.index = called
        self._mark_dropped_units(min(called, segment.end))
        if called >= segment.end:
            raise _SegmentEnded

        # One call of a halved block covers two units, and its output is that of the second.
        is_halved = self.units[called].ends_with is not None
        if is_halved:
            self.index += 1

        if self.index < segment.first:
            result = self._skip(self.index, call)
        else:
            self._reseed(called, "unit")
            is_recomputed = (
                self.recomputation is not None and self.units[called].block_name in self.recomputation.blocks
            )
            with self._recomputing(called, call) if is_recomputed else nullcontext():
                result = self._compute_halved_block(call) if is_halved else self._compute(called, call)
            if self.index == segment.end - 1 and not segment.is_last:
                raise _SegmentEnded
        self._reseed(self.index, "glue")
        return result

    @contextmanager
    def _recomputing(self, index: int, call: UnitCall) -> Iterator[None]:
        """Have the block that begins with unit `index` keep only its inputs, and run again in the backward pass."""
        assert self.recomputation is not None
        # The block's graph will hold on to the pass that repeats it, which must not hold that graph as this one does.
        specs = self.output.specs[: self.segment.first]
        later_pass = _SegmentPass(self.segment, specs, self.received, self.seed, index, self.recomputation)
        repeat = partial(later_pass._repeat, index)
        with self.recomputation.first_context(), recomputing(call, repeat, self.units[index].has_overwritten_input):
            yield

    def _repeat(self, index: int, call: UnitCall) -> None:
        """Run the block that begins with unit `index` again, with the random numbers of its first run."""
        assert self.recomputation is not None

        def end_first_half(child_call: UnitCall) -> Any:
            result = self._skip(index, child_call) if index < self.segment.first else child_call.run()
            self._reseed(index + 1, "unit")
            return result

        child_name = self.units[index].ends_with
        with (
            self.recomputation.repeat_context(),
            self.segment.dispatcher.handled_by(UnitCall.run),  # for a shared module that the block calls
            nullcontext() if child_name is None else intercept_child(call.module, child_name, end_first_half),
        ):
            self._reseed(index, "unit")
            call.run()

    def _compute(self, index: int, call: UnitCall) -> Any:
        """Make the call that ends unit `index`, and keep its spec and what later segments need of its output."""
        result, spec = run_and_describe(call)
        self.output.specs.append(spec)
        self.output.computed_units.add(index)
        self.segment.observe(index, result)

        result_leaves = list(leaves(result))
        spec_leaves = list(leaves(spec))
        for leaf, leaf_spec in zip(result_leaves, spec_leaves, strict=True):
            if isinstance(leaf, Ghost) and isinstance(leaf_spec, TensorSpec):
                raise SplitError("it used a tensor that its dry run did not use, and another stage holds it")
        for key in self.segment.keys_to_send.get(index, ()):
            if key.position >= len(spec_leaves) or not isinstance(spec_leaves[key.position], TensorSpec):
                raise SplitError("it did not return a tensor that it returned in its dry run")
            self._keep_for_sending(key, result_leaves[key.position])
        return result

    def _keep_for_sending(self, key: ActivationKey, tensor: Tensor) -> None:
        """Add an activation to the output, as a copy if anything could still change it."""
        # The receiver repeats the glue that follows the unit, so it must get the tensor as it was before that glue.
        glue_follows = key.unit != self.segment.end - 1
        # A weight, or a view of one, would change with an asynchronous step.
        base = tensor if tensor._base is None else tensor._base
        if glue_follows or isinstance(base, nn.Parameter):
            tensor = tensor.clone()
        self.output.activations[key] = tensor

    def _skip(self, index: int, call: UnitCall) -> Any:
        """Return the output of an earlier segment's unit: the tensors that were received, and ghosts for the rest."""

        def make_tensor(position: int, spec: TensorSpec) -> Tensor:
            tensor = self.received.get(ActivationKey(index, position))
            if tensor is None:
                return Ghost(spec.shape, spec.dtype, self.segment.device, spec.strides)
            # The model gets a copy, because models change their inputs in place.
            if spec.strides is None:
                return tensor.clone(memory_format=torch.contiguous_format)
            return tensor.new_empty_strided(spec.shape, spec.strides).copy_(tensor)

        return rebuild_output(self.output.specs[index], call, make_tensor)

    def _compute_halved_block(self, call: UnitCall) -> Any:
        """Run a block of which at least one half is in this segment, and intercept the child that ends its first."""
        first_half = self.index - 1
        child_name = self.units[first_half].ends_with
        assert child_name is not None
        with intercept_child(call.module, child_name, self._handle_end_of_first_half):
            result = self._compute(self.index, call)

        if first_half == self.segment.end - 1:
            raise SplitError(f"it left out {child_name}, which its dry run ran, so the block can't be cut there")
        if len(self.output.specs) == first_half + 1:
            # The block left that child out, which matters to no other segment.
            self.output.specs.insert(first_half, None)
        return result

    def _handle_end_of_first_half(self, call: UnitCall) -> Any:
        """Skip or compute the child that ends the first half of the current block."""
        first_half = self.index - 1
        is_in_earlier_segment = first_half < self.segment.first
        result = self._skip(first_half, call) if is_in_earlier_segment else self._compute(first_half, call)
        if first_half == self.segment.end - 1:
            raise _SegmentEnded
        self._reseed(self.index, "unit")
        return result

    def _find_next_unit(self, module_name: str | None) -> int:
        """Return the unit that the model has reached by calling `module_name`, or with None by returning.

        That must be the next unit of the dry run, apart from any that LayerDrop may skip, or that need images.
        """
        units = self.units
        index = self.index + 1
        while index < len(units) and units[index].is_optional and units[index].module != module_name:
            index += 1
        expected = units[index].module if index < len(units) else None
        if module_name != expected:
            raise SplitError(
                f"it ran {module_name or 'nothing more'} where its dry run ran {expected or 'nothing more'}, "
                "so its layers depend on the data"
            )
        return index

    def _mark_dropped_units(self, end: int) -> None:
        """Give None as the spec of each unit before `end` that the model has passed over."""
        specs = self.output.specs
        while len(specs) < end:
            specs.append(None)

    def _reseed(self, index: int, phase: str) -> None:
        """Seed the generators for a "unit", or for the "glue" after it.

        Each has a seed of its own, so the cuts don't change what dropout does.
        """
        seed = derive_seed(self.seed, index, phase)
        for generator in self.segment.generators:
            generator.manual_seed(seed)
        if self.segment.graph.uses_python_rng:
            seed_python(seed)
