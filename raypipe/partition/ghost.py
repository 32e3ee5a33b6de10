"""Ghosts: tensors with a shape, a dtype and a device, and no data. They stand for what other stages hold."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from raypipe.errors import SplitError
from raypipe.partition.output_specs import leaves, map_leaves

aten = torch.ops.aten

FACTORY_OPS = {
    aten.empty_like,
    aten.full_like,
    aten.ones_like,
    aten.zeros_like,
    aten.rand_like,
    aten.randn_like,
    aten.new_empty,
    aten.new_empty_strided,
    aten.new_full,
    aten.new_ones,
    aten.new_zeros,
}
"""Operations that make a new tensor without reading their input's data. Masks and positions are often built so."""

# torch computes many results on the meta device in Python, which takes longer than a small operation itself.
_META_CACHE: dict[Hashable, Any] = {}
_MAX_META_CACHE_ENTRIES = 4096


class Ghost(Tensor):
    """A tensor without data, on which the model's glue can still run.

    An operation on a ghost gives a ghost, except that `FACTORY_OPS` give real tensors. An operation that needs the
    data, such as `item`, raises `SplitError`. So a ghost never leads to a wrong number.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type["Ghost"],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> "Ghost":
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Ghost({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.overloadpacket in FACTORY_OPS:
            return _run_on_zeros(op, args, kwargs)
        for tensor in find_control_inputs(op, args, kwargs):
            if isinstance(tensor, Ghost):
                raise SplitError(f"{op.overloadpacket} needs the data of a tensor that another stage holds")
        if torch.Tag.nondeterministic_seeded in op.tags:
            # Advance the generator, since later draws must not depend on whether this one was real.
            _run_on_zeros(op, args, kwargs)
        mutated = find_mutated_inputs(op, args, kwargs)
        if mutated:
            return _skip_mutation(op, mutated)
        if op is aten.index.Tensor:
            args = (args[0], _masks_to_positions(args[1]))
        return _make_ghost_result(op, args, kwargs)


def find_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors among an operation's nested arguments or results."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def find_control_inputs(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the inputs whose data decides a Python value or a shape, as in `item` or indexing with a mask."""
    if op is aten.index.Tensor:
        return [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
    if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
        return find_tensors((args, kwargs))
    return []


def find_mutated_inputs(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the inputs whose data the operation changes."""
    if not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    mutated = []
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is None or not argument.alias_info.is_write:
            continue
        if position < len(args):
            mutated.append(args[position])
        else:
            mutated.append(kwargs.get(argument.name))
    return find_tensors(mutated)


def run_on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    """Return the result of an operation on the meta device, which computes shapes, strides and dtypes only."""
    args, kwargs = tree_map_only(Tensor, _meta_like, (args, kwargs))
    if "device" in kwargs:
        kwargs = kwargs | {"device": "meta"}
    return op(*args, **kwargs)


def _masks_to_positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Return indices that pick the same elements, and whose shapes alone give the shape of the result."""
    positions: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        positions += index.nonzero().unbind(1) if index is not None and is_mask else [index]
    return positions


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _make_ghost_result(op: Any, args: Any, kwargs: Any) -> Any:
    """Return the result of an operation, with a ghost in the place of each tensor."""
    device = kwargs.get("device")
    if device is None:
        device = next(leaf.device for leaf in leaves((args, kwargs)) if isinstance(leaf, Ghost))

    key = (op, _cache_key(args), _cache_key(tuple(kwargs.items())), torch.get_default_dtype())
    meta_result = _META_CACHE.get(key)
    if meta_result is None:
        meta_result = run_on_meta(op, args, kwargs)
        if len(_META_CACHE) >= _MAX_META_CACHE_ENTRIES:
            _META_CACHE.clear()
        _META_CACHE[key] = meta_result

    def to_ghost(_: int, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Ghost(leaf.shape, leaf.dtype, device, leaf.stride())
        return leaf

    return map_leaves(meta_result, to_ghost)


def _cache_key(argument: Any) -> tuple[Any, ...]:
    """Return everything about an argument that can change a result on the meta device."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    if isinstance(argument, tuple | list):
        return tuple(map(_cache_key, argument))
    return type(argument), argument  # 1 and 1.0 are equal, but give different dtypes


def _skip_mutation(op: Any, mutated: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    """Return the result of an in-place operation that involves a ghost, and fill the real tensors in it with NaN.

    The dry run saw that this segment never reads the result. If it does after all, the NaN shows the mistake.
    """
    for tensor in mutated:
        if isinstance(tensor, Ghost):
            continue
        if not tensor.is_floating_point():
            raise SplitError(f"{op.overloadpacket} writes a tensor that another stage holds into a local one")
        tensor.fill_(float("nan"))
    if len(mutated) == 1:
        return mutated[0]
    return tuple(mutated)


def _run_on_zeros(op: Any, args: Any, kwargs: Any) -> Any:
    real_args = _ghosts_to_zeros(args)
    real_kwargs = {name: _ghosts_to_zeros(value) for name, value in kwargs.items()}
    return op(*real_args, **real_kwargs)


def _ghosts_to_zeros(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_ghosts_to_zeros, argument))
    if not isinstance(argument, Ghost):
        return argument
    if argument.is_contiguous():
        return torch.zeros(argument.shape, dtype=argument.dtype, device=argument.device)
    return torch.zeros_like(_meta_like(argument), device=argument.device)
