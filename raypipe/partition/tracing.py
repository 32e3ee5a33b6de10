"""The dry run: one forward pass on a tiny input, with zeros for weights, that records what depends on what."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raypipe.errors import ConfigError
from raypipe.ops.randomness import FixedLayerDrop, isolated_rng, python_state
from raypipe.partition.block_halves import children_of, diverted, may_be_halved
from raypipe.partition.ghost import SHAPE_ONLY, Ghost, steering_inputs, written_inputs
from raypipe.partition.graph import ActivationKey, ModelGraph, Unit, WeightSpec
from raypipe.partition.output_specs import TensorSpec, leaves, map_leaves, run_outlined
from raypipe.partition.shape_only import ShapeOnlyMode, count_flops, virtual_zeros
from raypipe.partition.units import UnitCall, UnitDispatcher


class _Inside(NamedTuple):
    """Marks a tensor that a unit made or changed, and did not return."""

    unit: int


@dataclass(frozen=True)
class _Input:
    name: str


_Source = ActivationKey | _Inside | _Input | str
"""Where a tensor's data comes from: a unit's output, a unit's inside, an input, or the parameter of that name."""


@dataclass
class _Record:
    module: str
    sources: set[_Source] = field(default_factory=set)
    flops: int = 0
    ends_with: str | None = None
    begins_with: str | None = None


def trace_model(
    units: UnitDispatcher,
    weights: dict[str, WeightSpec],
    inputs: dict[Any, Any],
    result: Callable[[Any], Any],
    watched: Iterable[str] = (),
) -> ModelGraph:
    """The graph of a model whose parameters are all ghosts.

    `result` picks the part of its output that is used. Each unit learns which of the `watched` inputs it reads.
    """
    dry_run, draws = partial(_trace, units, weights, inputs, result, watched), FixedLayerDrop(keep=True)
    graph = dry_run(draws, {name for name, module in units.model.named_modules() if may_be_halved(name, module)})
    halved = {unit.module for unit in graph.units if unit.ends_with}
    if uncuttable := halved if draws.drawn or graph.uses_python_rng else _uncuttable(graph):
        graph = dry_run(draws, halved - uncuttable)
    if not draws.drawn:
        return graph
    always = {unit.module for unit in dry_run(FixedLayerDrop(keep=False), set()).units}
    marked: list[Unit] = []
    for unit in graph.units:
        # In the place of a dropped layer's output it may get what the code before that layer made of some parameters.
        before = [marked[value.unit] for value in unit.reads if marked[value.unit].optional]
        inherited = graph.glue_parameters & {name for each in before for name in each.parameters}
        marked.append(replace(unit, optional=unit.module not in always, parameters=unit.parameters | inherited))
    return replace(graph, units=tuple(marked))


def _uncuttable(graph: ModelGraph) -> set[str]:
    """The blocks whose halves share a weight or hidden state, or of which one has no real work."""
    return {
        first.module
        for index, (first, second) in enumerate(pairwise(graph.units), start=1)
        if first.ends_with
        and (
            index in graph.forbidden_cuts
            or first.parameters & second.parameters
            or not (first.flops and second.flops and second.begins_with)
        )
    }


def _trace(
    units: UnitDispatcher,
    weights: dict[str, WeightSpec],
    inputs: dict[Any, Any],
    result: Callable[[Any], Any],
    watched: Iterable[str],
    draws: FixedLayerDrop,
    halved: set[str],
) -> ModelGraph:
    tracer = _Tracer(units.model, halved)
    tracer.sources |= {_storage(inputs[name]): frozenset({_Input(name)}) for name in watched}
    buffers = {buffer: buffer.clone() for buffer in units.model.buffers()}
    try:
        with isolated_rng(), torch.no_grad(), draws, ShapeOnlyMode(), tracer, units.handled_by(tracer.unit):
            untouched = python_state()
            used = result(units.call_model(inputs))
            draws_in_python = python_state() != untouched
    except Exception as error:
        where = (
            f"{'in' if tracer.in_unit else 'after'} {tracer.records[-1].module}" if tracer.records else "at its start"
        )
        error.add_note(where)
        raise
    finally:
        for buffer, before in buffers.items():
            buffer.copy_(before)
    return replace(tracer.graph(leaves(used), weights), uses_python_rng=draws_in_python)


class _Tracer(TorchDispatchMode):
    """Follows sources from storage to storage, so that views and in-place operations are seen too."""

    def __init__(self, model: nn.Module, halved: set[str]) -> None:
        super().__init__()
        self.model, self.halved = model, halved
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.sources: dict[StorageWeakRef, frozenset[_Source]] = {}
        self.records: list[_Record] = []
        self.in_unit = False
        self.buffers = {_storage(each) for each in model.buffers()}
        self.glue_keeps_state = False
        self.glue_parameters: set[str] = set()
        # What the glue has branched on so far. Every later segment runs that glue too, and needs the same data.
        self.steering: set[_Source] = set()
        # The same for a block's code before its first half ends, which the second half repeats. None elsewhere.
        self.block_steering: set[_Source] | None = None

    def unit(self, call: UnitCall) -> Any:
        self.records.append(first := _Record(call.name, set(self.steering)))
        self.in_unit, self.block_steering = True, set() if call.name in self.halved else None
        with ExitStack() as stack:
            for name, _ in children_of(call.module) if call.name in self.halved else ():
                stack.enter_context(diverted(call.module, name, self._child))
            output = self._published(call)
        self.records[-1].sources |= self._parameters_of(call.module) - first.sources
        self.in_unit, self.block_steering = False, None
        return output

    def _child(self, call: UnitCall) -> Any:
        record, steering = self.records[-1], self.block_steering
        if steering is None or all(each.ndim < 2 for each in call.module.parameters()):
            if len(self.records) > 1 and self.records[-2].ends_with:
                record.begins_with = record.begins_with or call.name
            return call.run()
        record.ends_with, self.block_steering = call.name, None
        record.sources |= self._parameters_of(call.module)
        output = self._published(call)
        self.records.append(_Record(record.module, self.steering | steering))
        return output

    def _published(self, call: UnitCall) -> Any:
        """Make the call, whose output ends the latest unit."""
        output, outlined = run_outlined(call)
        forms = list(leaves(outlined))

        def publish(position: int, leaf: Any) -> Any:
            if not isinstance(forms[position], TensorSpec):
                return leaf
            copy = leaf.clone()  # the original keeps its mark, in case the unit also stored it somewhere
            self.sources[_storage(copy)] = frozenset({ActivationKey(len(self.records) - 1, position)})
            return copy

        return map_leaves(output, publish)

    def _parameters_of(self, module: nn.Module) -> set[_Source]:
        return {self.names[id(parameter)] for parameter in module.parameters()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Ghost, self._zeros, (args, kwargs or {}))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = op(*args, **kwargs)
        if op.overloadpacket in SHAPE_ONLY:
            return result
        sources = self._sources_of(inputs)
        if self.in_unit:
            self.records[-1].sources |= sources
            self.records[-1].flops += count_flops(op, args, kwargs, result)
            if self.block_steering is not None:
                self.block_steering |= self._sources_of(steering_inputs(op, args, kwargs))
            sources = {_Inside(len(self.records) - 1)} if sources else set()
        else:
            self.glue_parameters |= {source for source in sources if isinstance(source, str)}
            self.steering |= self._sources_of(steering_inputs(op, args, kwargs))
            written = {_storage(tensor) for tensor in written_inputs(op, args, kwargs)}
            self.glue_keeps_state |= bool(sources and written & self.buffers)
        existing = {_storage(tensor) for tensor in inputs}
        made = {_storage(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)} - existing
        for storage in made | {_storage(tensor) for tensor in written_inputs(op, args, kwargs)}:
            self.sources[storage] = self.sources.get(storage, frozenset()) | sources
        return result

    def graph(self, used: Iterable[Any], weights: dict[str, WeightSpec]) -> ModelGraph:
        if not self.records:
            raise ConfigError(
                f"{type(self.model).__name__} calls no submodule that has weights, so it can't be cut. Put its layers "
                "in submodules, or wrap it in torch.nn.Sequential."
            )
        self.records[-1].sources |= self.steering | self._sources_of(x for x in used if isinstance(x, Tensor))
        units: list[Unit] = []
        # Every segment repeats the glue, so a buffer that the glue updates would be updated many times.
        bonds = set(range(1, len(self.records))) if self.glue_keeps_state else set()
        calls: Counter[str] = Counter()
        for index, record in enumerate(self.records):
            reads = frozenset(each for each in record.sources if isinstance(each, ActivationKey) and each.unit < index)
            parameters = frozenset(each for each in record.sources if isinstance(each, str))
            inputs = frozenset(each.name for each in record.sources if isinstance(each, _Input))
            unit = Unit(record.module, calls[record.module], reads, parameters, record.flops, inputs=inputs)
            units.append(replace(unit, ends_with=record.ends_with, begins_with=record.begins_with))
            calls[record.module] += record.ends_with is None
            hidden = [each.unit for each in record.sources if isinstance(each, _Inside)]
            # A block that is skipped whole gives nothing of its first half.
            hidden += [each.unit for each in reads if self.records[each.unit].ends_with and each.unit < index - 1]
            bonds.update(range(min(hidden, default=index) + 1, index + 1))
        unused = set(weights).difference(*(unit.parameters for unit in units))
        units[0] = replace(units[0], parameters=units[0].parameters | unused)  # some stage has to save them
        return ModelGraph(tuple(units), weights, frozenset(self.glue_parameters), frozenset(bonds))

    def _sources_of(self, tensors: Iterable[Tensor]) -> set[_Source]:
        return {source for tensor in tensors for source in self.sources.get(_storage(tensor), ())}

    def _zeros(self, parameter: Ghost) -> Tensor:
        zeros = virtual_zeros(parameter.shape, parameter.dtype)
        self.sources[_storage(zeros)] = frozenset({self.names[id(parameter)]})
        return zeros


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
