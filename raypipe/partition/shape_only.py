"""Running a model of any size without its arithmetic or its memory, to learn shapes, dependencies and sizes."""

import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from raypipe.partition.ghost import on_meta, steering_inputs, written_inputs

aten = torch.ops.aten

_LARGE = 1 << 17  # elements
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)


def virtual_zeros(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    """Zeros that take no memory unless they are written to."""
    form = torch.empty(shape, dtype=dtype, device="meta")
    form = form if strides is None else torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if form.numel() < _LARGE:
        return torch.empty_strided(form.shape, form.stride(), dtype=dtype).zero_()
    pages = torch.frombuffer(mmap.mmap(-1, form.untyped_storage().nbytes(), _FLAGS), dtype=torch.uint8)
    return torch.empty(0, dtype=dtype).set_(pages.untyped_storage(), 0, form.shape, form.stride())


class ShapeOnlyMode(TorchDispatchMode):
    """Floating-point operations on large tensors give hollow zeros. Masks, indices and all that is small stay real."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        large = any(each.is_floating_point() and each.numel() >= _LARGE for each in inputs)
        aliases = op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags
        if large and not aliases and not steering_inputs(op, args, kwargs):
            if written := written_inputs(op, args, kwargs):
                if len(written) == 1 and written[0].is_floating_point() and len(op._schema.returns) == 1:
                    return written[0]
            elif (forms := _forms(op, args, kwargs)) is not None:
                return tree_map_only(Tensor, lambda form: virtual_zeros(form.shape, form.dtype, form.stride()), forms)
        return op(*args, **kwargs)


def _forms(op: Any, args: Any, kwargs: Any) -> Any:
    """The result on the meta device, if it can be had there and begins with a floating-point tensor."""
    args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    try:
        forms = op(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
    except (NotImplementedError, RuntimeError):
        return None
    first = tree_leaves(forms)[0]
    return forms if isinstance(first, Tensor) and first.is_floating_point() else None


def count_flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """The arithmetic of a matrix product, a convolution or an attention. Anything else counts as none."""
    name = op.overloadpacket.__name__
    if name in ("_linear_pointwise", "_grouped_mm", "grouped_mm_fallback"):
        left, right = args[:2]
        return int(2 * left.numel() * right.shape[0 if name == "_linear_pointwise" else -1])
    if name == "addmm_":
        return int(2 * args[1].numel() * args[2].shape[1])
    if name.startswith("_scaled_dot_product_"):  # torch's own count lacks the CPU's, and grouped queries in 2.11
        backward = name.endswith("backward")
        return int((10 if backward else 4) * args[backward].numel() * args[backward + 1].shape[-2])
    counter = flop_registry.get(op.overloadpacket)
    return int(counter(*args, **kwargs, out_val=result)) if counter else 0
