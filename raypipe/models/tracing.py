"""The dry run: one forward pass on a tiny input, with zeros for weights, that records what depends on what."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raypipe.errors import ConfigError
from raypipe.models.ghost import SHAPE_ONLY, Ghost, steering_inputs, written_inputs
from raypipe.models.graph import ModelGraph, Unit, Value, Weight
from raypipe.models.hollow import Hollow, flops, hollow_zeros
from raypipe.models.outline import Form, leaves, map_leaves, run_outlined
from raypipe.models.randomness import LayerDraws, private_randomness, python_state
from raypipe.models.units import Call, Units


class _Inside(NamedTuple):
    """Marks a tensor that a unit made or changed, and did not return."""

    unit: int


@dataclass(frozen=True)
class _Input:
    name: str


_Source = Value | _Inside | _Input | str
"""Where a tensor's data comes from: a unit's output, a unit's inside, an input, or the parameter of that name."""


@dataclass
class _Record:
    module: str
    sources: set[_Source] = field(default_factory=set)
    flops: int = 0


def trace(
    units: Units,
    weights: dict[str, Weight],
    inputs: dict[Any, Any],
    result: Callable[[Any], Any],
    watched: Iterable[str] = (),
) -> ModelGraph:
    """The graph of a model whose parameters are all ghosts.

    `result` picks the part of its output that is used. Each unit learns which of the `watched` inputs it reads.
    """
    draws = LayerDraws(keep=True)
    graph = _trace(units, weights, inputs, result, watched, draws)
    if not draws.drawn:
        return graph
    always = {unit.module for unit in _trace(units, weights, inputs, result, watched, LayerDraws(keep=False)).units}
    marked: list[Unit] = []
    for unit in graph.units:
        # In the place of a dropped layer's output it may get what the code before that layer made of some parameters.
        before = [marked[value.unit] for value in unit.reads if marked[value.unit].optional]
        inherited = graph.glue_parameters & {name for each in before for name in each.parameters}
        marked.append(replace(unit, optional=unit.module not in always, parameters=unit.parameters | inherited))
    return replace(graph, units=tuple(marked))


def _trace(
    units: Units,
    weights: dict[str, Weight],
    inputs: dict[Any, Any],
    result: Callable[[Any], Any],
    watched: Iterable[str],
    draws: LayerDraws,
) -> ModelGraph:
    tracer = _Tracer(units.model)
    tracer.sources |= {_storage(inputs[name]): frozenset({_Input(name)}) for name in watched}
    buffers = {buffer: buffer.clone() for buffer in units.model.buffers()}
    try:
        with private_randomness(), torch.no_grad(), draws, Hollow(), tracer, units.handled_by(tracer.unit):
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
    return replace(tracer.graph(leaves(used), weights), draws_in_python=draws_in_python)


class _Tracer(TorchDispatchMode):
    """Follows sources from storage to storage, so that views and in-place operations are seen too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.sources: dict[StorageWeakRef, frozenset[_Source]] = {}
        self.records: list[_Record] = []
        self.in_unit = False
        self.buffers = {_storage(each) for each in model.buffers()}
        self.glue_keeps_state = False
        self.glue_parameters: set[str] = set()
        # What the glue has branched on so far. Every later segment runs that glue too, and needs the same data.
        self.steering: set[_Source] = set()

    def unit(self, call: Call) -> Any:
        index = len(self.records)
        own = {self.names[id(parameter)] for parameter in call.module.parameters()}
        self.records.append(_Record(call.name, self.steering | own))
        self.in_unit = True
        output, outlined = run_outlined(call)
        forms = list(leaves(outlined))

        def publish(position: int, leaf: Any) -> Any:
            if not isinstance(forms[position], Form):
                return leaf
            copy = leaf.clone()  # the original keeps its mark, in case the unit also stored it somewhere
            self.sources[_storage(copy)] = frozenset({Value(index, position)})
            return copy

        output = map_leaves(output, publish)
        self.in_unit = False
        return output

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Ghost, self._zeros, (args, kwargs or {}))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = op(*args, **kwargs)
        if op.overloadpacket in SHAPE_ONLY:
            return result
        sources = self._sources_of(inputs)
        if self.in_unit:
            self.records[-1].sources |= sources
            self.records[-1].flops += flops(op, args, kwargs, result)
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

    def graph(self, used: Iterable[Any], weights: dict[str, Weight]) -> ModelGraph:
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
            reads = frozenset(each for each in record.sources if isinstance(each, Value) and each.unit < index)
            parameters = frozenset(each for each in record.sources if isinstance(each, str))
            inputs = frozenset(each.name for each in record.sources if isinstance(each, _Input))
            units.append(Unit(record.module, calls[record.module], reads, parameters, record.flops, inputs=inputs))
            calls[record.module] += 1
            earliest = min((each.unit for each in record.sources if isinstance(each, _Inside)), default=index)
            bonds.update(range(earliest + 1, index + 1))
        unused = set(weights).difference(*(unit.parameters for unit in units))
        units[0] = replace(units[0], parameters=units[0].parameters | unused)  # some stage has to save them
        return ModelGraph(tuple(units), weights, frozenset(self.glue_parameters), frozenset(bonds))

    def _sources_of(self, tensors: Iterable[Tensor]) -> set[_Source]:
        return {source for tensor in tensors for source in self.sources.get(_storage(tensor), ())}

    def _zeros(self, parameter: Ghost) -> Tensor:
        zeros = hollow_zeros(parameter.shape, parameter.dtype)
        self.sources[_storage(zeros)] = frozenset({self.names[id(parameter)]})
        return zeros


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
