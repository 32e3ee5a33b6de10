"""Linear and embedding layers that add their weight gradients straight into `.grad`, at once or through a backlog.

Autograd would build each micro-batch's gradient as a new tensor and then add it: for GPT-2's embedding, 154 MB of
mostly zeros each time. These layers also cast their weights only while they use them, so a weight may be held in
another precision than that of the arithmetic, and no micro-batch keeps a copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from raypipe.ops.cpu import new_grad_buffer
from raypipe.ops.matmul import accumulate_weight_grad, matmul, nonzero_rows
from raypipe.ops.weight_grads import WeightGradQueue


def is_linear(module: nn.Module) -> bool:
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def accumulate_in_place(model: nn.Module, backlog: WeightGradQueue) -> None:
    """Switch every plain linear and embedding layer of `model` over. Finite results stay those of autograd."""
    module: Any
    for module in model.modules():
        if is_linear(module):
            module.forward = partial(_linear, backlog, module, module.forward)
        elif isinstance(module, nn.Embedding):
            module.forward = partial(_embedding, backlog, module.forward)  # type: ignore[method-assign]
    for weight in model.parameters():
        backlog.keep_order(weight)


def arithmetic_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else _widened(weight.dtype)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def _linear(backlog: WeightGradQueue, module: Any, plain: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    if type(input) is not Tensor or type(weight) is not nn.Parameter:
        return plain(input)
    dtype = arithmetic_dtype(weight)
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1]).to(dtype)
    rows = _Linear.apply(rows, weight, None if bias is None else bias.to(dtype), isinstance(module, Conv1D), backlog)
    return rows.view(*input.shape[:-1], rows.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Any, inputs_first: bool, backlog: WeightGradQueue
    ) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.weight, ctx.inputs_first, ctx.backlog = weight, inputs_first, backlog
        return matmul(rows, (weight if inputs_first else weight.T).to(rows.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), weight = ctx.saved_tensors, ctx.weight
        count, matrix = len(gradient), weight.T if ctx.inputs_first else weight
        if (kept := nonzero_rows(gradient, matrix)) is not None:
            gradient = gradient.index_select(0, kept)
        if rows is not None:
            rows = rows.detach() if kept is None else rows.detach().index_select(0, kept)
            left, right = (rows.T, gradient) if ctx.inputs_first else (gradient.T, rows)
            ctx.backlog.add(weight, partial(accumulate_weight_grad, weight, left, right))
        for_rows = None
        if ctx.needs_input_grad[0]:
            for_rows = matmul(gradient, matrix.to(gradient.dtype))
            if kept is not None:
                for_rows = for_rows.new_zeros(count, matrix.shape[1]).index_copy_(0, kept, for_rows)
        return for_rows, None, gradient.sum(0) if ctx.needs_input_grad[2] else None, None, None


def _embedding(backlog: WeightGradQueue, plain: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    # Subclasses scale the rows or shift the positions, so their own code runs and only the look-up is replaced.
    with _LookUpMode(backlog):
        return plain(*args, **kwargs)


class _LookUpMode(TorchFunctionMode):
    def __init__(self, backlog: WeightGradQueue) -> None:
        super().__init__()
        self.backlog = backlog

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plain = kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq")
        if func is F.embedding and plain and type(args[1]) is nn.Parameter and type(args[0]) is Tensor:
            return _LookUp.apply(args[0], args[1], kwargs.get("padding_idx"), self.backlog)
        return func(*args, **kwargs)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, backlog: WeightGradQueue) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding, ctx.backlog = weight, padding, backlog
        # Not a view, so that the model may change it in place.
        return F.embedding(ids, weight).to(_widened(weight.dtype)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ids, weight = ctx.saved_tensors[0].reshape(-1), ctx.weight
        rows = gradient.reshape(-1, weight.shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding % len(weight))[:, None], 0)
        ctx.backlog.add(weight, partial(_add_rows, weight, ids, rows))
        return None, None, None, None


def _add_rows(weight: Tensor, ids: Tensor, rows: Tensor) -> None:
    if weight.grad is None:
        weight.grad = new_grad_buffer(weight).zero_()
    # On each device, the one of the two that adds repeated ids in a fixed order.
    if weight.is_cuda:
        weight.grad.index_put_((ids.long(),), rows, accumulate=True)
    else:
        weight.grad.index_add_(0, ids, rows)
