"""Recomputing a block: dropping what autograd saved in its forward pass, and running it again when that is needed.

The backward pass still goes through the graph of the first run, so no bit of any gradient changes. Unlike
`torch.utils.checkpoint`, this allows a call that an exception ends early, as the first half of a block is ended.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.errors import SplitError
from raypipe.partition.output_specs import map_leaves
from raypipe.partition.units import UnitCall

Buffers = list[tuple[nn.Module, str, Tensor]]
"""Buffers, each as (its module, its name there, its value)."""


@contextmanager
def recomputing(call: UnitCall, repeat: Callable[[UnitCall], Any], copy_arguments: bool) -> Iterator[None]:
    """Keep only the arguments of `call`, which is made in this block. The backward pass gives them to `repeat`.

    `copy_arguments` is for a model that changes them in place later.
    """
    saved = _SavedTensors(call, repeat)
    try:
        with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
            yield
    finally:
        saved.drop(copy_arguments)


class _RepeatEnded(BaseException):
    """Leaves a repeated call once it has made all that the backward pass needs."""


class _SavedTensors:
    """The tensors that autograd saves during one call. The call's graph keeps this object alive."""

    def __init__(self, call: UnitCall, repeat: Callable[[UnitCall], Any]) -> None:
        self._repeat = repeat
        self._call, self._versions = _detach_arguments(call, copy=False)
        self._buffers = clone_buffers(call.module)
        self._tensors: list[Tensor | None] = []
        self._shapes: list[torch.Size] = []
        self._is_dropped = False

    def _has_changed_arguments(self) -> bool:
        return any(tensor._version != version for tensor, version in self._versions)

    def pack(self, tensor: Tensor) -> int:
        self._tensors.append(tensor.detach())
        self._shapes.append(tensor.shape)
        return len(self._tensors) - 1

    def drop(self, copy_arguments: bool) -> None:
        """Free the tensors, unless the call has changed its arguments in place and so can't be repeated."""
        if self._has_changed_arguments():
            return
        self._tensors = [None] * len(self._tensors)
        self._is_dropped = True
        if copy_arguments:
            self._call, self._versions = _detach_arguments(self._call, copy=True)

    def unpack(self, index: int) -> Tensor:
        if self._tensors[index] is None:
            self._recompute()
        tensor = self._tensors[index]
        assert tensor is not None
        if self._is_dropped:
            self._tensors[index] = None
        return tensor

    def _recompute(self) -> None:
        name = self._call.name
        if self._has_changed_arguments():
            raise SplitError(
                f"The model changes an input of {name} in place, so that can't be recomputed. Set recompute=false."
            )
        tensors: list[Tensor] = []

        def collect(tensor: Tensor) -> None:
            tensors.append(tensor.detach())
            if len(tensors) == len(self._shapes):
                raise _RepeatEnded

        with (
            suppress(_RepeatEnded),
            torch.enable_grad(),
            swap_buffers(self._buffers),
            torch.autograd.graph.saved_tensors_hooks(collect, lambda nothing: nothing),
        ):
            self._repeat(self._call)
        if [tensor.shape for tensor in tensors] != self._shapes:
            raise SplitError(f"{name} ran differently when it was recomputed. Set recompute=false.")
        self._tensors = list(tensors)


def _detach_arguments(call: UnitCall, copy: bool) -> tuple[UnitCall, list[tuple[Tensor, int]]]:
    """Return `call` with tensors that have no history, and each of those with its version."""
    detached: dict[int, Tensor] = {}

    def detach(position: int, leaf: Any) -> Any:
        if type(leaf) is not Tensor:
            return leaf
        if id(leaf) not in detached:
            values = leaf.detach().clone() if copy else leaf.detach()
            detached[id(leaf)] = values.requires_grad_(leaf.requires_grad)
        return detached[id(leaf)]

    args, kwargs = map_leaves((call.args, call.kwargs), detach)
    return call._replace(args=args, kwargs=kwargs), [(tensor, tensor._version) for tensor in detached.values()]


def clone_buffers(*modules: nn.Module) -> Buffers:
    """Return copies of the buffers in `modules`, for `swap_buffers`."""
    copies = {}
    for outer in modules:
        for module in outer.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.dtype is not torch.bool:  # those are masks, which are large and never change
                    copies[module, name] = buffer.clone()
    return [(module, name, buffer) for (module, name), buffer in copies.items()]


@contextmanager
def swap_buffers(copies: Buffers) -> Iterator[None]:
    """Put `copies` in place of the modules' buffers, so that a repeated forward pass never updates a buffer twice."""
    originals = [(module, name, getattr(module, name)) for module, name, _ in copies]
    try:
        for module, name, buffer in copies:
            setattr(module, name, buffer)
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)
