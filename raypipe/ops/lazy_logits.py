"""Logits that are not computed until the loss asks for them, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raypipe.ops.layers import arithmetic_dtype
from raypipe.ops.weight_grads import WeightGradQueue

Tail = tuple[Callable[[Tensor], Tensor], ...]

_ELEMENTWISE = {"add", "sub", "mul", "div", "true_divide", "tanh", "sigmoid", "clamp", "float", "to", "contiguous"}
_OPERATORS = {"__radd__", "__rmul__", "__add__", "__sub__", "__mul__", "__truediv__"}
_FORM: set[Any] = {Tensor.size, Tensor.dim, Tensor.is_contiguous, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "_version")
}


class LazyLogits(Tensor):
    """`tail(hidden @ weight.T + bias)`, unevaluated.

    The tail is what the model goes on to do to each logit: Gemma 2 caps them, Granite scales them, BART adds a bias.
    Any other use computes them whole, which is slower and just as right.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    grad_queue: WeightGradQueue
    tail: Tail
    materialized: Tensor | None

    @staticmethod
    def of(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        backlog: WeightGradQueue,
        tail: Tail = (),
        dtype: Any = None,
    ) -> "LazyLogits":
        """`hidden` has the dtype of the arithmetic."""
        shape = (*hidden.shape[:-1], len(weight))
        lazy = Tensor._make_wrapper_subclass(LazyLogits, shape, dtype=dtype or hidden.dtype, device=hidden.device)
        lazy.hidden, lazy.weight, lazy.bias, lazy.grad_queue = hidden, weight, bias, backlog
        lazy.tail, lazy.materialized = tail, None
        return lazy

    def finish(self, projected: Tensor) -> Tensor:
        """Apply the tail to some rows of the projection."""
        for operation in self.tail:
            projected = operation(projected)
        return projected

    def materialize(self) -> Tensor:
        if self.materialized is None:
            self.materialized = self.finish(F.linear(self.hidden, self.weight.to(self.hidden.dtype), self.bias))
        return self.materialized

    def last(self) -> Tensor:
        """Those of each row's last position."""
        if self.materialized is not None:
            return self.materialized[:, -1]
        return self.finish(F.linear(self.hidden[:, -1], self.weight.to(self.hidden.dtype), self.bias))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FORM:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        lazy, operands = (args[0], args[1:]) if args else (None, ())
        if (
            isinstance(lazy, LazyLogits)
            and lazy.materialized is None
            and _defers(func, lazy, (*operands, *kwargs.values()))
        ):
            operands = tree_map_only(Tensor, Tensor.flatten, operands)
            dtype = func(lazy.hidden.new_empty(0, len(lazy.weight), dtype=lazy.dtype), *operands, **kwargs).dtype
            if func.__name__ in ("float", "to", "contiguous") and dtype is lazy.dtype:
                return lazy
            tail = (*lazy.tail, lambda rows: func(rows, *operands, **kwargs))
            return cls.of(lazy.hidden, lazy.weight, lazy.bias, lazy.grad_queue, tail, dtype)
        args, kwargs = tree_map_only(LazyLogits, LazyLogits.materialize, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} reached logits that were never computed")


def _defers(func: Any, lazy: LazyLogits, operands: tuple[Any, ...]) -> bool:
    """Whether `func` treats every position alike and involves nothing that is trained."""
    name = getattr(func, "__name__", "")
    if name not in _ELEMENTWISE and name not in _OPERATORS:
        return False
    if name in ("float", "to"):
        return all(isinstance(each, torch.dtype) or each == lazy.device for each in operands)
    return all(
        isinstance(each, int | float)
        or (type(each) is Tensor and not each.requires_grad and each.shape[:-1].numel() == 1 and each.ndim <= lazy.ndim)
        for each in operands
    )


def project_lazily(backlog: WeightGradQueue, head: nn.Linear, input: Tensor) -> Tensor:
    if type(input) is not Tensor or type(head.weight) is not nn.Parameter:
        return F.linear(input, head.weight, head.bias)
    return LazyLogits.of(input.to(arithmetic_dtype(head.weight)), head.weight, head.bias, backlog)
