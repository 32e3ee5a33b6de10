"""Output specs: what a unit returned, without the data.

A spec has the nesting of the output, with a small description in the place of each tensor. Specs travel with the
activations, so that later segments can skip the unit whatever the shapes of the micro-batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from raypipe.partition.units import UnitCall


class Constant:
    """The base class of objects that hold no tensor, and that a spec holds as they are."""


_PLAIN_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.Size, Constant)
_NESTING_TYPES = (tuple, list, dict)


@dataclass(frozen=True)
class TensorSpec:
    """Stands for a tensor that the unit computed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None
    """None if the tensor is contiguous. The layout decides which element gets which draw of a later dropout."""


@dataclass(frozen=True)
class ArgumentRef:
    """Stands for an argument that the unit returned unchanged, as T5's blocks do with the position bias."""

    position: int
    """Its index among the leaves of the call's arguments."""


def leaves(tree: Any) -> Iterator[Any]:
    """Yield everything in nested tuples, lists and dicts, in order."""
    if isinstance(tree, dict):
        for branch in tree.values():
            yield from leaves(branch)
    elif isinstance(tree, _NESTING_TYPES) and not isinstance(tree, torch.Size):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(tree: Any, function: Callable[[int, Any], Any]) -> Any:
    """Return a copy of `tree` with `function(position, leaf)` in the place of each of its `leaves`."""
    if not isinstance(tree, _NESTING_TYPES):
        return function(0, tree)
    return _map_node(tree, function, count())


def _map_node(node: Any, function: Callable[[int, Any], Any], positions: Iterator[int]) -> Any:
    # As a recursive closure this would be a reference cycle, and keep alive any tensors that `function` refers to.
    if isinstance(node, dict):
        items = {key: _map_node(branch, function, positions) for key, branch in node.items()}
        if type(node) is dict:
            return items
        return type(node)(**items)  # such as a ModelOutput
    if isinstance(node, tuple | list) and not isinstance(node, torch.Size):
        branches = [_map_node(branch, function, positions) for branch in node]
        if hasattr(node, "_fields"):  # a named tuple
            return type(node)(*branches)
        return type(node)(branches)
    return function(next(positions), node)


def run_and_describe(call: UnitCall) -> tuple[Any, Any]:
    """Make the call. Return its output, and the spec of that output."""
    # By the id of each argument: its position, and its version before the call.
    arguments = {}
    for position, leaf in enumerate(leaves((call.args, call.kwargs))):
        arguments[id(leaf)] = (position, _version(leaf))
    output = call.run()

    def describe(_: int, leaf: Any) -> Any:
        if isinstance(leaf, _PLAIN_TYPES):
            return leaf
        if id(leaf) in arguments:
            position, version = arguments[id(leaf)]
            if version == _version(leaf):
                return ArgumentRef(position)
        if isinstance(leaf, Tensor):
            strides = None
            if not leaf.is_contiguous():
                strides = torch.empty_like(leaf, device="meta").stride()
            return TensorSpec(tuple(leaf.shape), leaf.dtype, strides)
        return None  # the dry run forbids a cut between such an object and any use of a tensor inside it

    return output, map_leaves(output, describe)


def _version(leaf: Any) -> int:
    """Return a counter that rises whenever `leaf` is a tensor that is changed in place."""
    return leaf._version if isinstance(leaf, Tensor) else 0


def rebuild_output(spec: Any, call: UnitCall, make_tensor: Callable[[int, TensorSpec], Tensor]) -> Any:
    """Return the output of a skipped call. `make_tensor(position, spec)` gives each tensor that it would compute."""

    def fill(position: int, leaf: Any) -> Any:
        if isinstance(leaf, ArgumentRef):
            return list(leaves((call.args, call.kwargs)))[leaf.position]
        if isinstance(leaf, TensorSpec):
            return make_tensor(position, leaf)
        return leaf

    return map_leaves(spec, fill)
