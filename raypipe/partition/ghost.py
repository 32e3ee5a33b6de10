"""Ghosts: tensors with a shape, a dtype and a device, and no data. They stand for what other stages hold."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from raypipe.errors import SplitError
from raypipe.partition.output_specs import leaves, map_leaves

aten = torch.ops.aten

SHAPE_ONLY = {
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
"""Operations that read nothing of their tensor but its form. Masks and positions are often built this way."""

_META_RESULTS: dict[Hashable, Any] = {}
_MOST_REMEMBERED = 4096


class Ghost(Tensor):
    """An operation on a ghost gives a ghost. One that needs its data raises, so the result is never a wrong number."""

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
        if op.overloadpacket in SHAPE_ONLY:
            return _on_zeros(op, args, kwargs)
        if any(isinstance(tensor, Ghost) for tensor in steering_inputs(op, args, kwargs)):
            raise SplitError(f"{op.overloadpacket} needs the data of a tensor that another stage holds")
        if torch.Tag.nondeterministic_seeded in op.tags:
            _on_zeros(op, args, kwargs)  # later draws must not depend on whether this one was real
        if written := written_inputs(op, args, kwargs):
            return _write(op, written)
        device = kwargs.get("device") or next(x.device for x in leaves((args, kwargs)) if isinstance(x, Ghost))

        def ghost(_: int, meta: Any) -> Any:
            return Ghost(meta.shape, meta.dtype, device, meta.stride()) if isinstance(meta, Tensor) else meta

        return map_leaves(_meta_result(op, args, kwargs), ghost)


def _meta_result(op: Any, args: Any, kwargs: Any) -> Any:
    """torch works out many of these in Python, which takes longer than a small operation itself."""
    key = op, _signature(args), _signature(tuple(kwargs.items())), torch.get_default_dtype()
    if (result := _META_RESULTS.get(key)) is None:
        args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
        result = op(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        if len(_META_RESULTS) >= _MOST_REMEMBERED:
            _META_RESULTS.clear()
        _META_RESULTS[key] = result
    return result


def _signature(argument: Any) -> tuple[Any, ...]:
    """With its type, since 1 and 1.0 are equal and give other results."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    return tuple(map(_signature, argument)) if isinstance(argument, tuple | list) else (type(argument), argument)


def steering_inputs(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The inputs whose data decides a Python value or a shape."""
    if op is aten.index.Tensor:
        return [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
    if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
        return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    return []


def written_inputs(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The inputs whose data the operation changes."""
    if not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)]


def _write(op: Any, written: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    """The dry run saw that this segment never reads the result. If it does after all, it meets NaN."""
    for tensor in written:
        if not isinstance(tensor, Ghost):
            if not tensor.is_floating_point():
                raise SplitError(f"{op.overloadpacket} writes a tensor that another stage holds into a local one")
            tensor.fill_(float("nan"))
    return written[0] if len(written) == 1 else tuple(written)


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_zeros(op: Any, args: Any, kwargs: Any) -> Any:
    return op(*map(_zeros_for, args), **{key: _zeros_for(each) for key, each in kwargs.items()})


def _zeros_for(argument: Any) -> Any:
    if not isinstance(argument, Ghost):
        return list(map(_zeros_for, argument)) if isinstance(argument, list | tuple) else argument
    if argument.is_contiguous():
        return torch.zeros(argument.shape, dtype=argument.dtype, device=argument.device)
    return torch.zeros_like(on_meta(argument), device=argument.device)
