"""Logits that are not computed until they are needed, so that the loss can take them a chunk at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raypipe.ops.layers import arithmetic_dtype
from raypipe.ops.weight_grads import WeightGradQueue

PostOps = tuple[Callable[[Tensor], Tensor], ...]
"""Elementwise functions to apply, in order, to the output of the vocabulary projection."""

_CONVERSIONS = {"float", "to", "contiguous"}
_ARITHMETIC = {"add", "sub", "mul", "div", "true_divide", "tanh", "sigmoid", "clamp"}
_OPERATORS = {"__radd__", "__rmul__", "__add__", "__sub__", "__mul__", "__truediv__"}
_ELEMENTWISE = _CONVERSIONS | _ARITHMETIC | _OPERATORS

# The methods and properties that need no data.
_METADATA_GETTERS: set[Any] = {Tensor.size, Tensor.dim, Tensor.is_contiguous, Tensor.is_floating_point}
_METADATA_GETTERS |= {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "_version")}


class ReplacedLogits(NamedTuple):
    """The output of the vocabulary projection for a few tokens, whose trained rows stand in for frozen ones."""

    ids: Tensor
    values: Tensor
    """One value for each position and each of `ids`."""


class LazyLogits(Tensor):
    """A tensor that stands for `post_ops(hidden @ weight.T + bias)` without computing it.

    Models go on to change each logit: Gemma 2 caps them, Granite scales them and BART adds a bias. Such operations
    are recorded in `post_ops`. Any other use computes all the logits, which is slower and equally correct.
    """

    hidden: Tensor
    """The input of the vocabulary projection, in the dtype of the arithmetic."""
    weight: Tensor
    bias: Tensor | None
    grad_queue: WeightGradQueue
    """The queue to which the loss gives the gradient of `weight`."""
    replaced: ReplacedLogits | None
    """What replaces some of the projection's output, before `post_ops`."""
    post_ops: PostOps
    materialized: Tensor | None
    """All the logits, once something has needed them."""
    chunked_for: str | None = None
    """The type of device whose chunks the loss takes, if not their own. The planner counts for GPUs on a CPU."""

    @staticmethod
    def create(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        grad_queue: WeightGradQueue,
        post_ops: PostOps = (),
        dtype: torch.dtype | None = None,
    ) -> "LazyLogits":
        """Return lazy logits with these attributes. `dtype` is that of the result, and by default that of `hidden`."""
        shape = (*hidden.shape[:-1], len(weight))
        logits = Tensor._make_wrapper_subclass(LazyLogits, shape, dtype=dtype or hidden.dtype, device=hidden.device)
        logits.hidden = hidden
        logits.weight = weight
        logits.bias = bias
        logits.grad_queue = grad_queue
        logits.replaced = None
        logits.post_ops = post_ops
        logits.materialized = None
        return logits

    def apply_post_ops(self, projected: Tensor) -> Tensor:
        """Turn any rows of the projection's output into logits."""
        for operation in self.post_ops:
            projected = operation(projected)
        return projected

    def materialize(self) -> Tensor:
        """Return all the logits as an ordinary tensor. They are computed only once."""
        if self.materialized is None:
            self.materialized = self._compute(...)
        return self.materialized

    def at_last_position(self) -> Tensor:
        """Return the logits at the last position of each sequence, without computing the others."""
        return self.at_positions((slice(None), -1))

    def at_positions(self, positions: Any) -> Tensor:
        """Return the logits at an index into the leading dimensions, without computing the others."""
        return self._compute(positions) if self.materialized is None else self.materialized[positions]

    def _compute(self, positions: Any) -> Tensor:
        """Return the logits at `positions`, which is an index into the leading dimensions."""
        projected = F.linear(self.hidden[positions], self.weight.to(self.hidden.dtype), self.bias)
        if self.replaced is not None:
            projected = projected.index_copy(-1, self.replaced.ids, self.replaced.values[positions].to(projected.dtype))
        return self.apply_post_ops(projected)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA_GETTERS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(args[0], LazyLogits) and args[0]._can_defer(func, (*args[1:], *kwargs.values())):
            return args[0]._defer(func, args[1:], kwargs)
        args, kwargs = tree_map_only(LazyLogits, LazyLogits.materialize, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} reached logits that were never computed")

    def _can_defer(self, func: Any, operands: tuple[Any, ...]) -> bool:
        """Return whether `func(self, *operands)` treats every position alike and involves nothing that is trained."""
        name = getattr(func, "__name__", "")
        if self.materialized is not None or name not in _ELEMENTWISE:
            return False
        if name in ("float", "to"):
            return all(isinstance(operand, torch.dtype) or operand == self.device for operand in operands)
        return all(self._is_constant(operand) for operand in operands)

    def _is_constant(self, operand: Any) -> bool:
        """Return whether `operand` is a number, or an untrained tensor that is the same at every position."""
        if isinstance(operand, int | float):
            return True
        if type(operand) is not Tensor or operand.requires_grad:
            return False
        return operand.shape[:-1].numel() == 1 and operand.ndim <= self.ndim

    def _defer(self, func: Any, operands: tuple[Any, ...], kwargs: dict[str, Any]) -> "LazyLogits":
        """Return lazy logits that stand for `func(self, *operands, **kwargs)`."""
        operands = tree_map_only(Tensor, Tensor.flatten, operands)

        def post_op(rows: Tensor) -> Tensor:
            return func(rows, *operands, **kwargs)

        dtype = post_op(self.hidden.new_empty(0, len(self.weight), dtype=self.dtype)).dtype
        if func.__name__ in _CONVERSIONS and dtype is self.dtype:
            return self
        result = self.create(self.hidden, self.weight, self.bias, self.grad_queue, (*self.post_ops, post_op), dtype)
        result.replaced = self.replaced
        return result


def lazy_head_forward(grad_queue: WeightGradQueue, head: nn.Linear, input: Tensor) -> Tensor:
    """Run the vocabulary projection `head` lazily. Ghosts and other tensor subclasses are projected at once."""
    if type(input) is not Tensor or type(head.weight) is not nn.Parameter:
        return F.linear(input, head.weight, head.bias)
    return LazyLogits.create(input.to(arithmetic_dtype(head.weight)), head.weight, head.bias, grad_queue)
