"""A frozen linear layer and its LoRA adapter as one function.

peft makes the adapter's output as a tensor of its own, scales it and adds it, and autograd does as much again for the
input's gradient. Here the adapter's product is added by the kernel that computes it, and only tensors as narrow as
the rank are scaled. The adapter's weight gradients go to the gradient queue.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.ops.layers import NonzeroRows, accumulate_weight_grad, add_product, arithmetic_dtype, as_rows, matmul
from raypipe.ops.weight_grads import WeightGradQueue


class FrozenLinear(NamedTuple):
    """The parameters of a linear layer that is not trained."""

    weight: Tensor
    """As [out, in]. It may be packed."""
    bias: Tensor | None


def adapted_linear(
    input: Tensor,
    dropped: Tensor,
    base: FrozenLinear,
    down: Tensor,
    up: Tensor,
    scale: float,
    grad_queue: WeightGradQueue,
) -> Tensor:
    """Return `F.linear(input, *base) + scale * dropped @ down.T @ up.T`. Without dropout, `dropped` is `input`."""
    other_input = None if dropped is input else dropped
    output: Tensor = _AdaptedLinear.apply(input, other_input, down, up, base, scale, grad_queue)
    return output.view(*input.shape[:-1], len(up))


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        base: FrozenLinear,
        scale: float,
        grad_queue: WeightGradQueue,
    ) -> Tensor:
        dtype = arithmetic_dtype(down)
        rows = as_rows(input, dtype)
        adapter_rows = rows if dropped is None else as_rows(dropped, dtype)
        low_rank = matmul(adapter_rows, down.to(dtype).T).mul_(scale)
        output = matmul(rows, base.weight.T, None if base.bias is None else base.bias.to(dtype))
        add_product(output, low_rank, up.to(dtype).T)

        ctx.save_for_backward(adapter_rows, low_rank)
        ctx.weights = base.weight, down, up
        ctx.input_shape = input.shape
        ctx.has_dropout = dropped is not None
        ctx.scale = scale
        ctx.grad_queue = grad_queue
        ctx.may_wait = grad_queue.new_terms_may_wait
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up = ctx.weights
        nonzero_rows = NonzeroRows(grad_output, weight)
        grad_output = nonzero_rows.select(grad_output)
        rows, low_rank = (nonzero_rows.select(tensor.detach()) for tensor in ctx.saved_tensors)

        grad_low_rank = matmul(grad_output, up.to(rows.dtype)).mul_(ctx.scale)
        if up.requires_grad:
            ctx.grad_queue.add(up, partial(accumulate_weight_grad, up, grad_output.T, low_rank), ctx.may_wait)
        if down.requires_grad:
            ctx.grad_queue.add(down, partial(accumulate_weight_grad, down, grad_low_rank.T, rows), ctx.may_wait)

        grad_input = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_input = matmul(grad_output, weight)
            if not ctx.has_dropout:
                add_product(grad_input, grad_low_rank, down.to(rows.dtype))
        if ctx.needs_input_grad[1]:
            grad_dropped = matmul(grad_low_rank, down.to(rows.dtype))

        input_grads = []
        for grad in (grad_input, grad_dropped):
            input_grads.append(None if grad is None else nonzero_rows.restore(grad).view(ctx.input_shape))
        return *input_grads, None, None, None, None, None
