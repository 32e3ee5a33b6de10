"""The product of a mixture's fused experts, in the precision of autocast.

Autocast does not cover torch's grouped product, and transformers casts the tokens to the dtype of the experts' weights,
which is float32. Here the weights are cast instead, as autocast would cast those of a linear layer.

models/overrides.py puts `grouped_product` and `grouped_linear` in the place of transformers' own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raypipe.ops.layers import arithmetic_dtype

_ALIGNMENT_BYTES = 16
"""The grouped product needs every row of a matrix to be a multiple of this size."""
_LOW_RANK = "_low_rank"  # the attribute in which a weight holds its adapter during a pass


class _DroppedCast(NamedTuple):
    """What autograd keeps in the place of a weight's cast copy."""

    weight: Tensor
    dtype: torch.dtype


def grouped_product(original: Callable[..., Tensor], input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Multiply each expert's rows of `input` by its matrix in `weight`. `offs` says where each expert's rows end."""
    dtype = arithmetic_dtype(weight)
    if any(size * dtype.itemsize % _ALIGNMENT_BYTES for size in weight.shape[1:]):
        dtype = torch.promote_types(weight.dtype, torch.float32)
    cast_weight = weight.to(dtype)
    base = weight if weight._base is None else weight._base
    # A packed weight stays packed when it is cast. peft's LoRA makes a new weight for each pass, and of that and its
    # cast copy, the copy is the cheaper one to keep.
    if cast_weight is weight or type(base) is not nn.Parameter:
        return original(input, cast_weight, offs)

    # Autograd keeps the hooks until the backward pass, so they must not refer to the copy.
    cast_id = id(cast_weight)
    # Only the innermost hooks are called, so all other tensors are handed to those of a block that is recomputed.
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(False) or (Tensor.detach, lambda saved: saved)

    def drop_cast(tensor: Tensor) -> Any:
        if id(tensor) == cast_id:
            return _DroppedCast(weight.detach(), dtype)
        return pack(tensor)

    def cast_again(saved: Any) -> Tensor:
        if isinstance(saved, _DroppedCast):
            return saved.weight.to(saved.dtype)
        return unpack(saved)

    with torch.autograd.graph.saved_tensors_hooks(drop_cast, cast_again):
        return original(input, cast_weight, offs)


@contextmanager
def adding_low_rank(weight: Tensor, left: Tensor, right: Tensor, scale: float) -> Iterator[None]:
    """Have `grouped_linear` take `weight` for `weight + scale * left @ right` in this block."""
    padding = -left.shape[-1] % (_ALIGNMENT_BYTES // torch.bfloat16.itemsize)
    left = F.pad(left, (0, padding)).contiguous()
    right = F.pad(right * scale, (0, 0, 0, padding)).contiguous()
    setattr(weight, _LOW_RANK, (left, right))
    try:
        yield
    finally:
        delattr(weight, _LOW_RANK)


def grouped_linear(
    original: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    is_transposed: bool = False,
) -> Tensor:
    """Run each expert's linear layer on its rows. With `is_transposed`, a matrix is [in, out] and not [out, in]."""
    output = original(input, weight, offs, bias, is_transposed)
    if not hasattr(weight, _LOW_RANK):
        return output
    left, right = getattr(weight, _LOW_RANK)
    first, second = (left, right) if is_transposed else (right, left)
    return output + original(original(input, first, offs, None, is_transposed), second, offs, None, is_transposed)
