"""The dry run: one forward pass on a tiny input, with zeros for weights, that records what depends on what.

The tracer watches every operation, and labels each tensor's storage with the origins of its data: outputs of units,
parameters and inputs. The origins that reach a unit are what a stage needs in order to run it. That finds activations
that skip stages, such as an encoder's output, and tied weights. It also finds state that passes between units by some
other way than their outputs, where the model can't be cut.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers.modeling_layers import GradientCheckpointingLayer

from raypipe.errors import ConfigError
from raypipe.ops.randomness import FixedLayerDrop, isolated_rng, python_rng_state
from raypipe.partition.ghost import FACTORY_OPS, Ghost, find_control_inputs, find_mutated_inputs, find_tensors
from raypipe.partition.graph import ActivationKey, ModelGraph, Unit, WeightSpec
from raypipe.partition.output_specs import TensorSpec, leaves, map_leaves, run_and_describe
from raypipe.partition.shape_only import ShapeOnlyMode, count_flops, virtual_zeros
from raypipe.partition.units import (
    UnitCall,
    UnitDispatcher,
    WrapperModule,
    find_weighted_children,
    intercept_child,
)
from raypipe.partition.weight_uses import WeightUses


@dataclass(frozen=True)
class DryRun:
    """One forward pass under a tracer. The first fields are the arguments of `trace_model`."""

    dispatcher: UnitDispatcher
    weights: dict[str, WeightSpec]
    inputs: dict[Any, Any]
    select_prediction: Callable[[Any], Any]
    large_inputs: tuple[str, ...]
    has_tower: bool
    """Whether the model reads images beside text."""
    opens_tower: bool = True
    """Whether the layers of a vision tower are units of their own."""

    def __call__(self, layer_drop: FixedLayerDrop, halved_blocks: set[str]) -> ModelGraph:
        """Run the model, leave its buffers as they were, and return the graph."""
        dispatcher = self.dispatcher
        tracer = _Tracer(dispatcher, halved_blocks, self.opens_tower)
        for name in self.inputs.keys() & set(self.large_inputs):
            tracer.set_origin(self.inputs[name], _InputOrigin(name))

        saved_buffers = {buffer: buffer.clone() for buffer in dispatcher.model.buffers()}
        try:
            with (
                isolated_rng(),
                torch.no_grad(),
                layer_drop,
                _HostReadMode(tracer.record_host_read),
                ShapeOnlyMode(computes_inputs=self.has_tower),
                tracer,
                tracer.weight_uses.following_calls(),
                dispatcher.handled_by(tracer.handle_unit),
            ):
                rng_state = python_rng_state()
                prediction = self.select_prediction(dispatcher.call_model(self.inputs))
                uses_python_rng = python_rng_state() != rng_state
        except Exception as error:
            error.add_note(tracer.describe_position())
            raise
        finally:
            for buffer, saved in saved_buffers.items():
                buffer.copy_(saved)

        if not tracer.units:
            raise ConfigError(
                f"{type(dispatcher.model).__name__} calls no submodule that has weights, so it can't be cut. Put its "
                "layers in submodules, or wrap it in torch.nn.Sequential."
            )
        tracer.record_prediction(prediction)
        units = _build_units(tracer.units, self.weights)
        return ModelGraph(
            units=units,
            weights=self.weights,
            glue_parameters=frozenset(tracer.glue_parameters),
            forbidden_cuts=_find_forbidden_cuts(tracer, units),
            uses_python_rng=uses_python_rng,
            written_weights=frozenset(tracer.weight_uses.written),
            borrowed_weights=frozenset(tracer.weight_uses.borrowed),
            tower_end=tracer.tower_end,
        )


class _HostReadMode(TorchFunctionMode):
    """Reports each tensor that becomes a list or an array. No operator runs for that, so the tracer would miss it."""

    def __init__(self, report: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy) and type(args[0]) is Tensor:
            self._report(args[0])
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _ParameterOrigin:
    """Data that comes from a parameter."""

    name: str


@dataclass(frozen=True)
class _InputOrigin:
    """Data that comes from one of the task's large inputs."""

    name: str


@dataclass(frozen=True)
class _HiddenOrigin:
    """Data that a unit made or changed, and did not return."""

    unit: int


_Origin = ActivationKey | _ParameterOrigin | _InputOrigin | _HiddenOrigin
"""Where some of a tensor's data comes from. An `ActivationKey` means the output of a unit."""


@dataclass
class _TracedUnit:
    """What the tracer has seen of one unit so far. The fields other than `origins` are those of `Unit`."""

    module: str
    origins: set[_Origin] = field(default_factory=set)
    """The origins of all the data that the unit needs."""
    flops: int = 0
    needs_images: bool = False
    ends_with: str | None = None
    begins_with: str | None = None
    is_repeatable: bool = False
    has_overwritten_input: bool = False


class _Tracer(TorchDispatchMode):
    """Follows origins from storage to storage, so that views and in-place operations are seen too."""

    def __init__(self, dispatcher: UnitDispatcher, halved_blocks: set[str], opens_tower: bool) -> None:
        super().__init__()
        model = dispatcher.model
        self.units: list[_TracedUnit] = []
        self.glue_parameters: set[str] = set()
        self.glue_updates_buffer = False
        self.tower_end: int | None = None
        self.weight_uses = WeightUses(model)

        self._dispatcher = dispatcher
        self._opens_tower = opens_tower
        self._halved_blocks = halved_blocks
        self._names_by_id = {id(parameter): name for name, parameter in model.named_parameters()}
        self._buffer_storages = _storages(model.buffers())
        self._origins: dict[StorageWeakRef, frozenset[_Origin]] = {}
        self._in_unit = False
        self._units_by_argument: dict[StorageWeakRef, list[_TracedUnit]] = defaultdict(list)
        # What the glue has branched on so far. Every later segment runs that glue too, and needs the same data.
        self._glue_control: set[_Origin] = set()
        # The same for the first half of a block, whose code the second half repeats. It is None everywhere else.
        self._first_half_control: set[_Origin] | None = None

    def set_origin(self, tensor: Tensor, origin: _Origin) -> None:
        """Make `origin` the only origin of the tensor's data."""
        self._origins[_storage(tensor)] = frozenset({origin})

    def describe_position(self) -> str:
        """Return how far the model has come, for an error message."""
        if not self.units:
            return "at its start"
        if self._in_unit:
            return f"in {self.units[-1].module}"
        return f"after {self.units[-1].module}"

    def handle_unit(self, call: UnitCall) -> Any:
        """Run a module that the model calls, and record it as one unit, or as two if it is a halved block."""
        if isinstance(call.module, WrapperModule):
            return self._record_tower(call)
        return self._record_call(call)

    def record_host_read(self, tensor: Tensor) -> None:
        """Record that the model has read a tensor's values into Python, where it may branch on them."""
        origins = self._origins_of([tensor])
        if self._in_unit:
            self._record_unit_operation(origins, control=origins, flops=0)
        else:
            self._record_glue_operation(origins, control=origins, mutated=set())

    def _record_tower(self, call: UnitCall) -> Any:
        first = len(self.units)
        earlier_control = set(self._glue_control)
        if self._opens_tower:
            call = self._dispatcher.open(call, self.handle_unit)
            self.tower_end = len(self.units)
        output = self._record_call(call)
        self._glue_control = earlier_control  # later segments skip the tower's glue
        for unit in self.units[first:]:
            unit.needs_images = True
        return output

    def _record_call(self, call: UnitCall) -> Any:
        unit = _TracedUnit(call.name, set(self._glue_control))
        unit.is_repeatable = isinstance(call.module, GradientCheckpointingLayer)
        self.units.append(unit)
        for storage in _storages(leaf for leaf in leaves((call.args, call.kwargs)) if type(leaf) is Tensor):
            self._units_by_argument[storage].append(unit)
        self._in_unit = True
        with ExitStack() as stack:
            if call.name in self._halved_blocks:
                self._first_half_control = set()
                for child_name in find_weighted_children(call.module):
                    stack.enter_context(intercept_child(call.module, child_name, self._handle_child))
            output = self._run_and_label_output(call)
        # The module's parameters belong to it even if they went unused. In a halved block, those go to the second half.
        self.units[-1].origins |= self._parameter_origins(call.module) - unit.origins
        self._in_unit = False
        self._first_half_control = None
        return output

    def record_prediction(self, prediction: Any) -> None:
        """Make the last unit depend on all that the glue after it needs to build the model's output."""
        tensors = [leaf for leaf in leaves(prediction) if isinstance(leaf, Tensor)]
        self.units[-1].origins |= self._glue_control | self._origins_of(tensors)

    def _handle_child(self, call: UnitCall) -> Any:
        """Run a child of a halved block. The first child that has a matrix ends the first half."""
        unit = self.units[-1]
        control = self._first_half_control
        has_matrix = any(parameter.ndim >= 2 for parameter in call.module.parameters())
        if control is not None and has_matrix:
            unit.ends_with = call.name
            unit.origins |= self._parameter_origins(call.module)
            self._first_half_control = None
            output = self._run_and_label_output(call)
            self.units.append(_TracedUnit(unit.module, self._glue_control | control, is_repeatable=unit.is_repeatable))
            return output

        is_second_half = len(self.units) > 1 and self.units[-2].ends_with is not None
        if is_second_half and unit.begins_with is None:
            unit.begins_with = call.name
        return call.run()

    def _run_and_label_output(self, call: UnitCall) -> Any:
        """Make a call that ends the latest unit, and give each tensor that it computed its `ActivationKey`."""
        output, spec = run_and_describe(call)
        spec_leaves = list(leaves(spec))

        def label(position: int, leaf: Any) -> Any:
            if not isinstance(spec_leaves[position], TensorSpec):
                return leaf
            copy = leaf.clone()  # the original keeps its hidden origin, in case the unit also stored it somewhere
            self.set_origin(copy, ActivationKey(len(self.units) - 1, position))
            return copy

        return map_leaves(output, label)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Ghost, self._zeros_for_parameter, (args, kwargs or {}))
        inputs = find_tensors((args, kwargs))
        result = op(*args, **kwargs)
        if op.overloadpacket in FACTORY_OPS:
            return result

        origins = self._origins_of(inputs)
        control = self._origins_of(find_control_inputs(op, args, kwargs))
        mutated = _storages(find_mutated_inputs(op, args, kwargs))
        for storage in mutated:
            for unit in self._units_by_argument.get(storage, ()):
                unit.has_overwritten_input = True
        flops = count_flops(op, args, kwargs, result)
        self.weight_uses.record(_storages(inputs) if flops else set(), mutated)
        if self._in_unit:
            self._record_unit_operation(origins, control, flops)
            if origins:
                origins = {_HiddenOrigin(len(self.units) - 1)}
        else:
            self._record_glue_operation(origins, control, mutated)

        created = _storages(find_tensors(result)) - _storages(inputs)
        for storage in created | mutated:
            self._origins[storage] = self._origins.get(storage, frozenset()) | origins
        return result

    def _record_unit_operation(self, origins: set[_Origin], control: set[_Origin], flops: int) -> None:
        self.units[-1].origins |= origins
        self.units[-1].flops += flops
        if self._first_half_control is not None:
            self._first_half_control |= control

    def _record_glue_operation(
        self, origins: set[_Origin], control: set[_Origin], mutated: set[StorageWeakRef]
    ) -> None:
        self.glue_parameters |= _parameter_names(origins)
        self._glue_control |= control
        if origins and mutated & self._buffer_storages:
            self.glue_updates_buffer = True

    def _zeros_for_parameter(self, parameter: Ghost) -> Tensor:
        zeros = virtual_zeros(parameter.shape, parameter.dtype)
        name = self._names_by_id[id(parameter)]
        self.set_origin(zeros, _ParameterOrigin(name))
        self.weight_uses.add_values(name, _storage(zeros))
        return zeros

    def _parameter_origins(self, module: nn.Module) -> set[_Origin]:
        return {_ParameterOrigin(self._names_by_id[id(parameter)]) for parameter in module.parameters()}

    def _origins_of(self, tensors: Iterable[Tensor]) -> set[_Origin]:
        origins: set[_Origin] = set()
        for tensor in tensors:
            origins.update(self._origins.get(_storage(tensor), ()))
        return origins


def _build_units(traced_units: list[_TracedUnit], weights: dict[str, WeightSpec]) -> tuple[Unit, ...]:
    """Sort each traced unit's origins into the fields of a `Unit`."""
    units = []
    num_calls: Counter[str] = Counter()
    for index, traced in enumerate(traced_units):
        unit = Unit(
            module=traced.module,
            call_index=num_calls[traced.module],
            reads=frozenset(key for key in traced.origins if isinstance(key, ActivationKey) and key.unit < index),
            parameters=_parameter_names(traced.origins),
            flops=traced.flops,
            needs_images=traced.needs_images,
            large_inputs=frozenset(origin.name for origin in traced.origins if isinstance(origin, _InputOrigin)),
            ends_with=traced.ends_with,
            begins_with=traced.begins_with,
            is_repeatable=traced.is_repeatable,
            has_overwritten_input=traced.has_overwritten_input,
        )
        set_aside = unit.parameters - weights.keys()
        if set_aside:
            raise ConfigError(
                f"The model uses {min(set_aside)} on text too, though it lies outside its language model. Save the "
                "language model by itself, and name that."
            )
        units.append(unit)
        if traced.ends_with is None:  # the two halves of a block are one call
            num_calls[traced.module] += 1
    return tuple(units)


def _find_forbidden_cuts(tracer: _Tracer, units: tuple[Unit, ...]) -> frozenset[int]:
    """Return the cuts that would part a unit from data which it needs and which can't be sent."""
    if tracer.glue_updates_buffer:
        # Every segment repeats the glue, so the buffer would be updated many times.
        return frozenset(range(1, len(units)))

    forbidden: set[int] = set()
    for index, unit in enumerate(units):
        earliest = index  # the earliest unit that must be in the same segment as this one
        for origin in tracer.units[index].origins:
            if isinstance(origin, _HiddenOrigin):
                earliest = min(earliest, origin.unit)
        for key in unit.reads:
            # A block that is skipped as a whole gives nothing of its first half.
            if units[key.unit].ends_with and key.unit < index - 1:
                earliest = min(earliest, key.unit)
        forbidden.update(range(earliest + 1, index + 1))
    return frozenset(forbidden)


def _parameter_names(origins: Iterable[_Origin]) -> frozenset[str]:
    return frozenset(origin.name for origin in origins if isinstance(origin, _ParameterOrigin))


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _storages(tensors: Iterable[Tensor]) -> set[StorageWeakRef]:
    return {_storage(tensor) for tensor in tensors}
