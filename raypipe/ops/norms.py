"""RMSNorm in fewer passes over the activations than transformers' code makes, and with only its input saved."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize the last dimension in float32, scale it by `weight`, and round once to the dtype of `input`."""
    if input.is_cpu:  # there, torch's own function is made of as many operations as transformers' code
        output: Tensor = _RMSNorm.apply(input, weight, eps)
        return output
    with torch.autocast(input.device.type, enabled=False):
        return F.rms_norm(input, weight.shape, weight.to(input.dtype), eps)  # the fused kernel takes one dtype


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = input.float()
        squares = wide * wide
        inverse_rms = squares.mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(input, weight, inverse_rms)
        return torch.mul(wide, inverse_rms, out=squares).mul_(weight).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, inverse_rms = ctx.saved_tensors
        grad = grad_output.float()
        normalized = input * inverse_rms
        products = grad * normalized
        grad_weight = products.sum_to_size(weight.shape).clone() if ctx.needs_input_grad[1] else None
        projection = products.mul_(weight).mean(-1, keepdim=True)
        grad_input = torch.mul(grad, weight, out=products).addcmul_(normalized, projection, value=-1).mul_(inverse_rms)
        return grad_input.to(input.dtype), grad_weight, None
