"""The product of a mixture's fused experts, in the precision of autocast.

Autocast does not cover torch's grouped product, and transformers casts the tokens to the dtype of the experts' weights,
which is float32. Here the weights are cast instead, as autocast would cast those of a linear layer.

models/overrides.py puts `grouped_product` in the place of transformers' own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypipe.ops.layers import arithmetic_dtype

_ALIGNMENT_BYTES = 16
"""The grouped product needs every row of a matrix to be a multiple of this size."""


class _DroppedCast(NamedTuple):
    """What autograd keeps in the place of a weight's cast copy."""

    weight: Tensor
    dtype: torch.dtype


def grouped_product(original: Callable[..., Tensor], input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Multiply each expert's rows of `input` by its matrix in `weight`. `offs` says where each expert's rows end."""
    dtype = arithmetic_dtype(weight)
    is_aligned = all(size * dtype.itemsize % _ALIGNMENT_BYTES == 0 for size in weight.shape[1:])
    if weight.dtype is not torch.float32 or dtype is torch.float32 or not is_aligned:
        return original(input, weight, offs)

    cast_weight = weight.to(dtype)
    base = weight if weight._base is None else weight._base
    if not isinstance(base, nn.Parameter):
        # LoRA makes a new weight for each pass. Of that and its cast copy, the copy is the cheaper one to keep.
        return original(input, cast_weight, offs)

    # Autograd keeps the hooks until the backward pass, so they must not refer to the copy.
    cast_id = id(cast_weight)

    def drop_cast(tensor: Tensor) -> Any:
        if id(tensor) == cast_id:
            return _DroppedCast(weight.detach(), dtype)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(drop_cast, _cast_again):
        return original(input, cast_weight, offs)


def _cast_again(saved: Any) -> Tensor:
    if isinstance(saved, _DroppedCast):
        return saved.weight.to(saved.dtype)
    return saved
