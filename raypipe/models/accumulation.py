"""Linear and embedding layers that add their weight gradients straight into `.grad`.

Autograd would build each micro-batch's gradient as a new tensor and then add it: for GPT-2's embedding, 154 MB of
mostly zeros each time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D


def accumulate_in_place(model: Any) -> None:
    """Switch every plain linear and embedding layer of `model` over. Results stay those of autograd."""
    for module in model.modules():
        if type(module).forward in (nn.Linear.forward, Conv1D.forward):
            module.forward = partial(_linear, module, module.forward)
        elif isinstance(module, nn.Embedding):
            module.forward = partial(_embedding, module.forward)  # type: ignore[method-assign]


def add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """`weight.grad += left @ right`."""
    if weight.grad is None:
        weight.grad = left @ right
    else:
        weight.grad.addmm_(left, right)


def is_trained(weight: Tensor) -> bool:
    """Whether this pass should leave a gradient in `weight.grad`."""
    return torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf


def _linear(module: Any, plain: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    if not is_trained(module.weight) or type(input) is not Tensor:
        return plain(input)
    rows = _Linear.apply(input.reshape(-1, input.shape[-1]), module.weight, module.bias, isinstance(module, Conv1D))
    return rows.view(*input.shape[:-1], rows.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, inputs_first: bool) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.weight, ctx.inputs_first = weight, inputs_first
        matrix = weight if inputs_first else weight.T
        return rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        (rows,), weight = ctx.saved_tensors, ctx.weight
        if ctx.inputs_first:
            add_product(weight, rows.T, gradient)
        else:
            add_product(weight, gradient.T, rows)
        for_rows = gradient @ (weight.T if ctx.inputs_first else weight) if ctx.needs_input_grad[0] else None
        return for_rows, None, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


def _embedding(plain: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    # Subclasses scale the rows or shift the positions, so their own code runs and only the look-up is replaced.
    with _LookUpMode():
        return plain(*args, **kwargs)


class _LookUpMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plain = kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq")
        if func is F.embedding and plain and is_trained(args[1]) and type(args[0]) is Tensor:
            return _LookUp.apply(args[0], args[1], kwargs.get("padding_idx"))
        return func(*args, **kwargs)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return F.embedding(ids, weight).detach()  # not a view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ids, weight = ctx.saved_tensors[0].reshape(-1), ctx.weight
        rows = gradient.reshape(-1, weight.shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding % len(weight))[:, None], 0)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        # On each device, the one of the two that adds repeated ids in a fixed order.
        if weight.is_cuda:
            weight.grad.index_put_((ids,), rows, accumulate=True)
        else:
            weight.grad.index_add_(0, ids, rows)
        return None, None, None
