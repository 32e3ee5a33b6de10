"""The rotary position embedding with no rotated copy of its input, and the very results of transformers' code."""

from typing import Any

import torch
from torch import Tensor


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x * cos + rotate_half(x) * sin` for both. The angles are not trained, and broadcast to the inputs."""
    first_sin, second_sin = sin.chunk(2, -1)
    swapped_sin = torch.cat([second_sin, first_sin], -1)
    return _Rotate.apply(query, cos, sin, swapped_sin), _Rotate.apply(key, cos, sin, swapped_sin)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, cos: Tensor, sin: Tensor, swapped_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.input_dtype = input.dtype
        input = input.to(torch.promote_types(input.dtype, cos.dtype))
        return _add_swapped_halves(input * cos, input * swapped_sin, sign=-1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        cos_term, sin_term = ((grad_output * factor).to(ctx.input_dtype) for factor in ctx.saved_tensors)
        return _add_swapped_halves(cos_term, sin_term, sign=1), None, None, None


def _add_swapped_halves(output: Tensor, term: Tensor, sign: int) -> Tensor:
    """Add each half of `term` to the other half of `output`: to the first with `sign`, to the second with -`sign`."""
    first_output, second_output = output.chunk(2, -1)
    first_term, second_term = term.chunk(2, -1)
    first_output.add_(second_term, alpha=sign)
    second_output.add_(first_term, alpha=-sign)
    return output
