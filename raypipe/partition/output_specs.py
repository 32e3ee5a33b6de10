"""Outlines: what a unit returned, without the data. They travel with the activations, so that later segments can
skip that unit whatever the shapes of the micro-batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from raypipe.partition.units import UnitCall

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.Size)
_BRANCHING = (tuple, list, dict)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that the unit computed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None
    """None if contiguous. The layout decides which element gets which draw of a later dropout."""


@dataclass(frozen=True)
class Argument:
    """One of the unit's own arguments, handed on unchanged: T5's blocks do so with the position bias."""

    position: int


def leaves(tree: Any) -> Iterator[Any]:
    """Everything in nested tuples, lists and dicts, in order."""
    if isinstance(tree, _BRANCHING) and not isinstance(tree, torch.Size):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(tree: Any, change: Callable[[int, Any], Any]) -> Any:
    """A copy of `tree` with `change(position, leaf)` in the place of each leaf."""
    if not isinstance(tree, _BRANCHING):
        return change(0, tree)
    positions = count()

    def visit(node: Any) -> Any:
        if isinstance(node, dict):
            items = {key: visit(branch) for key, branch in node.items()}
            return items if type(node) is dict else type(node)(**items)
        if isinstance(node, tuple | list) and not isinstance(node, torch.Size):
            branches = [visit(branch) for branch in node]
            return type(node)(*branches) if hasattr(node, "_fields") else type(node)(branches)
        return change(next(positions), node)

    return visit(tree)


def run_outlined(call: UnitCall) -> tuple[Any, Any]:
    """Make the call. Return its output and the outline of that."""
    arguments = {id(leaf): (at, _version(leaf)) for at, leaf in enumerate(leaves((call.args, call.kwargs)))}
    output = call.run()

    def describe(_: int, leaf: Any) -> Any:
        if isinstance(leaf, _PLAIN):
            return leaf
        if id(leaf) in arguments and arguments[id(leaf)][1] == _version(leaf):
            return Argument(arguments[id(leaf)][0])
        if isinstance(leaf, Tensor):
            strides = None if leaf.is_contiguous() else torch.empty_like(leaf, device="meta").stride()
            return TensorSpec(tuple(leaf.shape), leaf.dtype, strides)
        return None  # the dry run forbids a cut between such an object and any use of a tensor inside it

    return output, map_leaves(output, describe)


def _version(leaf: Any) -> int:
    return leaf._version if isinstance(leaf, Tensor) else 0


def rebuild(outlined: Any, call: UnitCall, tensor: Callable[[int, TensorSpec], Tensor]) -> Any:
    """The output of a skipped call, with `tensor(position, form)` for each tensor that it would have computed."""

    def fill(position: int, leaf: Any) -> Any:
        if isinstance(leaf, Argument):
            return list(leaves((call.args, call.kwargs)))[leaf.position]
        return tensor(position, leaf) if isinstance(leaf, TensorSpec) else leaf

    return map_leaves(outlined, fill)
