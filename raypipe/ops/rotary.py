"""The rotary position embedding in three kernels for each pass, with no rotated copy of its input."""

from typing import Any

import torch
from torch import Tensor


def rotate(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `input * cos + rotate_half(input) * sin`. The angles are not trained, and broadcast to `input`."""
    output: Tensor = _Rotate.apply(input.to(torch.promote_types(input.dtype, cos.dtype)), cos, sin)
    return output


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, -1)
        return _mix_halves(input, cos, first_sin, second_sin, sign=-1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, -1)
        return _mix_halves(grad_output, cos, second_sin, first_sin, sign=1), None, None


def _mix_halves(input: Tensor, cos: Tensor, first_factor: Tensor, second_factor: Tensor, sign: int) -> Tensor:
    output = input * cos
    first_input, second_input = input.chunk(2, -1)
    first_output, second_output = output.chunk(2, -1)
    first_output.addcmul_(second_input, first_factor, value=sign)
    second_output.addcmul_(first_input, second_factor, value=-sign)
    return output
