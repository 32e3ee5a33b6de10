"""Running a model of any size without its arithmetic or its memory, to learn shapes, dependencies and costs.

The meta device is not enough for this, since models branch on the values of their masks and positions.
"""

import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from raypipe.ops.packed_weights import PackedWeight
from raypipe.partition.ghost import find_control_inputs, find_mutated_inputs, find_tensors, run_on_meta

aten = torch.ops.aten

# A tensor with fewer elements is really allocated and really computed with.
_MIN_VIRTUAL_ELEMENTS = 1 << 17
_MMAP_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
_virtual_storages: weakref.WeakSet[Any] = weakref.WeakSet()
"""The storages whose values were never computed."""


def virtual_zeros(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    """Return a CPU tensor of zeros that, if it is large, takes no memory until it is written to."""
    meta = torch.empty(shape, dtype=dtype, device="meta")
    if strides is not None:
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if meta.numel() < _MIN_VIRTUAL_ELEMENTS:
        return torch.empty_strided(meta.shape, meta.stride(), dtype=dtype).zero_()
    pages = torch.frombuffer(mmap.mmap(-1, meta.untyped_storage().nbytes(), _MMAP_FLAGS), dtype=torch.uint8)
    zeros = torch.empty(0, dtype=dtype).set_(pages.untyped_storage(), 0, meta.shape, meta.stride())
    _virtual_storages.add(zeros.untyped_storage())
    return zeros


class ShapeOnlyMode(TorchDispatchMode):
    """Skips floating-point operations on large tensors, and gives `virtual_zeros` as their results.

    Masks, indices and all small tensors are really computed. With `computes_inputs`, so is all that depends on no large
    weight. A vision tower needs that, since it branches on its pixels and on what it works out from their positions.
    """

    def __init__(self, computes_inputs: bool = False) -> None:
        super().__init__()
        self._is_skippable = _is_virtual if computes_inputs else _holds_weights_or_activations

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if PackedWeight in types:
            return NotImplemented  # it unpacks itself, and those operations come here
        if not _is_worth_skipping(op, args, kwargs, self._is_skippable):
            return op(*args, **kwargs)

        mutated = find_mutated_inputs(op, args, kwargs)
        if mutated:
            if len(mutated) == 1 and mutated[0].is_floating_point() and len(op._schema.returns) == 1:
                _virtual_storages.add(mutated[0].untyped_storage())
                return mutated[0]
            return op(*args, **kwargs)

        meta_result = _find_floating_point_result(op, args, kwargs)
        if meta_result is None:
            return op(*args, **kwargs)
        return tree_map_only(Tensor, _virtual_zeros_like, meta_result)


def _is_worth_skipping(op: Any, args: Any, kwargs: Any, is_skippable: Callable[[Tensor], bool]) -> bool:
    """Return whether an operation computes with a skippable tensor, and decides no shape or branch."""
    if op is aten.mm.default and len(args[0]) * args[1].shape[1] >= _MIN_VIRTUAL_ELEMENTS:
        return True  # an adapter makes a large product of two small factors
    inputs = find_tensors((args, kwargs))
    has_large_input = any(is_skippable(tensor) for tensor in inputs)
    is_view = op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags
    return has_large_input and not is_view and not find_control_inputs(op, args, kwargs)


def _holds_weights_or_activations(tensor: Tensor) -> bool:
    is_quantized = tensor.dtype in (torch.int8, torch.uint8)
    return (tensor.is_floating_point() or is_quantized) and tensor.numel() >= _MIN_VIRTUAL_ELEMENTS


def _is_virtual(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return _holds_weights_or_activations(tensor) and (not is_plain or tensor.untyped_storage() in _virtual_storages)


def _find_floating_point_result(op: Any, args: Any, kwargs: Any) -> Any:
    """Return an operation's result on the meta device if it begins with a floating-point tensor, or else None."""
    try:
        meta_result = run_on_meta(op, args, kwargs)
    except (NotImplementedError, RuntimeError):
        return None
    first = tree_leaves(meta_result)[0]
    if isinstance(first, Tensor) and first.is_floating_point():
        return meta_result
    return None


def _virtual_zeros_like(tensor: Tensor) -> Tensor:
    return virtual_zeros(tensor.shape, tensor.dtype, tensor.stride())


def count_flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Return the floating-point operations of a matrix product, a convolution or an attention, and 0 for all else."""
    name = op.overloadpacket.__name__
    if name == "_linear_pointwise":
        rows, weight = args[:2]
        return int(2 * rows.numel() * weight.shape[0])
    if name in ("_grouped_mm", "grouped_mm_fallback"):
        left, right = args[:2]
        return int(2 * left.numel() * right.shape[-1])
    if name in ("addmm", "addmm_"):  # torch's own counter fails on an `out_dtype`
        left, right = args[1:3]
        return int(2 * left.numel() * right.shape[1])
    # torch's own counter lacks the CPU's attention and, in torch 2.11, grouped queries.
    if name.startswith("_scaled_dot_product_"):
        if name.endswith("backward"):
            query, key = args[1:3]
            return int(10 * query.numel() * key.shape[-2])
        query, key = args[:2]
        return int(4 * query.numel() * key.shape[-2])
    counter = flop_registry.get(op.overloadpacket)
    if counter is None:
        return 0
    return int(counter(*args, **kwargs, out_val=result))
