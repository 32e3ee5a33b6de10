"""Linear and embedding layers that add their weight gradients straight into `.grad`, through the gradient queue.

Autograd would build each micro-batch's gradient as a new tensor and then add it: for GPT-2's embedding, 154 MB of
mostly zeros each time. These layers also cast their weights only while they use them, so a weight may be packed or
held in another precision than that of the arithmetic, and no micro-batch keeps a copy. Finite results are those of
autograd, except that a GPU does not round a weight's gradient to half precision before it adds it.

models/patches.py puts `linear_forward` and `embedding_forward` in the place of the modules' own `forward`.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from raypipe.ops import cpu
from raypipe.ops.packed_weights import PackedWeight, as_plain
from raypipe.ops.weight_formats import PlainValues
from raypipe.ops.weight_grads import WeightGradQueue

# How much of a weight's gradient a GPU computes at once, when the product can't be added in place.
_GRAD_TILE_ELEMENTS = 1 << 26
# The attribute in which a layer's input keeps its copy in the dtype of the arithmetic.
_LAST_CAST = "_last_cast"


def is_linear(module: nn.Module) -> bool:
    """Return whether `module` runs the unchanged code of `nn.Linear`, or of GPT-2's transposed version of it."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def arithmetic_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype in which to compute with `weight`: that of autocast if it is on, or else full precision."""
    device_type = weight.device.type
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return _full_precision(weight.dtype)


def _full_precision(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def linear_forward(
    grad_queue: WeightGradQueue, module: Any, original_forward: Callable[[Tensor], Tensor], input: Tensor
) -> Tensor:
    """Run a linear layer. Ghosts and other tensor subclasses go to its original `forward`."""
    weight = module.weight
    bias = module.bias
    if type(input) is not Tensor or type(weight) not in (nn.Parameter, PackedWeight):
        return original_forward(input)
    if bias is not None:
        bias = bias.to(arithmetic_dtype(weight))
    rows: Tensor = _LinearFunction.apply(input, weight, bias, isinstance(module, Conv1D), grad_queue)
    return rows.view(*input.shape[:-1], rows.shape[-1])


def as_rows(input: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a layer's input as a matrix of `dtype`, outside autograd. The projections of one input share one cast."""
    shape = (input.shape[:-1].numel(), input.shape[-1])
    if input.dtype is dtype:
        return input.reshape(shape)
    version, cast = vars(input).get(_LAST_CAST, (None, None))
    if cast is None or cast.dtype is not dtype or version != input._version:
        cast = input.reshape(shape).to(dtype)
        if input.grad_fn is not None:  # any other input may be kept for long, as a recomputed block's is
            vars(input)[_LAST_CAST] = input._version, cast
    return cast


class _LinearFunction(torch.autograd.Function):
    """`F.linear` with a matrix for its output, whose weight gradient goes to the queue and not to autograd.

    `is_transposed` says that the weight is [in, out], as in `Conv1D`, and not [out, in].
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Any, is_transposed: bool, grad_queue: WeightGradQueue
    ) -> Tensor:
        rows = as_rows(input, arithmetic_dtype(weight))
        ctx.input_shape = input.shape
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.weight = weight
        ctx.is_transposed = is_transposed
        ctx.grad_queue = grad_queue
        ctx.may_wait = grad_queue.new_terms_may_wait
        return matmul(rows, weight if is_transposed else weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        weight = ctx.weight
        out_by_in = weight.T if ctx.is_transposed else weight
        nonzero_rows = NonzeroRows(grad_output, out_by_in)
        grad_output = nonzero_rows.select(grad_output)

        if rows is not None:
            rows = nonzero_rows.select(rows.detach())
            if ctx.is_transposed:
                term = partial(accumulate_weight_grad, weight, rows.T, grad_output)
            else:
                term = partial(accumulate_weight_grad, weight, grad_output.T, rows)
            ctx.grad_queue.add(weight, term, ctx.may_wait)

        grad_rows = None
        if ctx.needs_input_grad[0]:
            grad_rows = nonzero_rows.restore(matmul(grad_output, out_by_in)).view(ctx.input_shape)

        grad_bias = None
        if ctx.needs_input_grad[2]:
            grad_bias = grad_output.sum(0)
        return grad_rows, None, grad_bias, None, None


class NonzeroRows:
    """The rows of a gradient that a backward pass through `weight` computes. On a GPU those are all rows."""

    def __init__(self, grad_output: Tensor, weight: Tensor) -> None:
        self._num_rows = len(grad_output)
        self._indices = cpu.find_nonzero_rows(grad_output, weight) if grad_output.is_cpu else None

    def select(self, matrix: Tensor) -> Tensor:
        """Return those rows of `matrix`."""
        return matrix if self._indices is None else matrix.index_select(0, self._indices)

    def restore(self, matrix: Tensor) -> Tensor:
        """Undo `select`, with zeros in the other rows."""
        if self._indices is None:
            return matrix
        return matrix.new_zeros(self._num_rows, matrix.shape[1]).index_copy_(0, self._indices, matrix)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias` for two matrices. Use it only where autograd is not recording.

    `right` may be packed, or have another dtype than `left` and the result.
    """
    if left.is_cpu:
        return cpu.matmul(left, right, bias)
    right = as_plain(right, left.dtype)
    if bias is None:
        return left @ right
    return torch.addmm(bias, left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Do `total += left @ right` for ordinary matrices of one dtype, outside autograd."""
    if total.is_cpu and cpu.should_add_in_tiles(left, right):
        total.add_(cpu.matmul(left, right))
    else:
        total.addmm_(left, right)


def accumulate_weight_grad(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """Do `weight.grad += left @ right`. The factors may be in half precision."""
    if _can_add_unrounded(weight, left.dtype):
        _accumulate_unrounded(weight, left, right)
        return

    can_add_in_place = left.dtype is weight.dtype
    tile_elements = _GRAD_TILE_ELEMENTS
    if weight.is_cpu:
        can_add_in_place = can_add_in_place and not cpu.should_add_in_tiles(left, right)
        tile_elements = cpu.GRAD_TILE_ELEMENTS

    if not can_add_in_place:
        _accumulate_in_tiles(weight, left, right, tile_elements)
    elif weight.grad is None:
        weight.grad = torch.mm(left, right, out=_empty_grad(weight))
    else:
        weight.grad.addmm_(left, right)


def _can_add_unrounded(weight: Tensor, factor_dtype: torch.dtype) -> bool:
    """Return whether cuBLAS can add a product of half-precision factors straight into the gradient of `weight`."""
    if not weight.is_cuda or weight.dtype is not torch.float32 or factor_dtype not in (torch.bfloat16, torch.float16):
        return False
    is_vector = min(weight.shape) == 1  # torch would take its gradient for a bias, and choose another kernel
    return not is_vector and _has_float32_output(weight.device, factor_dtype)


@cache
def _has_float32_output(device: torch.device, factor_dtype: torch.dtype) -> bool:
    """Try `addmm` from half precision into float32. Some versions of torch refuse it, as older cards do for bf16."""
    factor = torch.zeros(8, 8, dtype=factor_dtype, device=device)
    total = torch.zeros(8, 8, dtype=torch.float32, device=device)
    try:
        torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def _accumulate_unrounded(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """Do `weight.grad += left @ right` in one kernel, which never rounds the product to the factors' precision."""
    beta = 1
    if weight.grad is None:
        weight.grad = _empty_grad(weight)
        beta = 0  # the gradient's values are then not read, so they may be NaN
    grad = weight.grad
    torch.addmm(grad, left, right, out_dtype=torch.float32, beta=beta, out=grad)


def _accumulate_in_tiles(weight: Tensor, left: Tensor, right: Tensor, tile_elements: int) -> None:
    """Do `weight.grad += left @ right` a few rows at a time, so that the temporary products stay small."""
    is_first_term = weight.grad is None
    if weight.grad is None:
        weight.grad = _empty_grad(weight)
    tile_rows = max(1, tile_elements // right.shape[1])
    tiles: Iterable[tuple[Tensor, Tensor]] = [(weight.grad, left)]
    if tile_rows < len(left):
        tiles = zip(weight.grad.split(tile_rows), left.split(tile_rows), strict=True)
    for grad_tile, left_tile in tiles:
        if is_first_term:
            grad_tile.copy_(matmul(left_tile, right))
        else:
            grad_tile.add_(matmul(left_tile, right))


def _empty_grad(weight: Tensor) -> Tensor:
    if weight.is_cpu:
        return cpu.take_grad_buffer(weight)
    return torch.empty_like(weight)


def embedding_forward(
    grad_queue: WeightGradQueue,
    get_on_host: Callable[[Tensor], Tensor],
    original_forward: Callable[..., Tensor],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Run an embedding layer. If its weight is in host memory, `get_on_host` is asked for the ids there.

    Subclasses scale the rows or shift the positions, so the layer's own code runs and only the lookup is replaced.
    """
    with _EmbeddingMode(grad_queue, get_on_host):
        return original_forward(*args, **kwargs)


class _EmbeddingMode(TorchFunctionMode):
    """Sends plain calls of `F.embedding` to `_EmbeddingFunction`."""

    def __init__(self, grad_queue: WeightGradQueue, get_on_host: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.grad_queue = grad_queue
        self.get_on_host = get_on_host

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq"):
            ids, weight = args[:2]
            if type(weight) is nn.Parameter and type(ids) is Tensor:
                return _EmbeddingFunction.apply(ids, weight, kwargs.get("padding_idx"), self.grad_queue)
            if type(weight) is PackedWeight and type(ids) is Tensor and isinstance(weight.packed, PlainValues):
                rows = F.embedding(self.get_on_host(ids), weight.packed.matrix).pin_memory()
                return rows.to(weight.device, non_blocking=True).to(_full_precision(rows.dtype))
        return func(*args, **kwargs)


class _EmbeddingFunction(torch.autograd.Function):
    """`F.embedding`, whose weight gradient goes to the queue and touches only the rows that were looked up."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None, grad_queue: WeightGradQueue) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        ctx.padding_idx = padding_idx
        ctx.grad_queue = grad_queue
        # Detached so that it is not a view, which the model could not change in place.
        return F.embedding(ids, weight).to(_full_precision(weight.dtype)).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, ...]:
        ids = ctx.saved_tensors[0].reshape(-1)
        weight = ctx.weight
        grad_rows = grad_output.reshape(-1, weight.shape[1])
        if ctx.padding_idx is not None:
            grad_rows = grad_rows.masked_fill((ids == ctx.padding_idx % len(weight))[:, None], 0)
        ctx.grad_queue.add(weight, partial(_accumulate_embedding_grad, weight, ids, grad_rows))
        return None, None, None, None


def _accumulate_embedding_grad(weight: Tensor, ids: Tensor, grad_rows: Tensor) -> None:
    if weight.grad is None:
        weight.grad = _empty_grad(weight).zero_()
    if weight.dtype is grad_rows.dtype:
        _add_rows(weight.grad, ids, grad_rows)
        return
    # In bf16 the many small terms of a common token would be lost, so those of each token are first summed in float32.
    slots = torch.searchsorted(ids.sort().values, ids)
    sums = torch.zeros_like(grad_rows)
    _add_rows(sums, slots, grad_rows)
    totals = sums.index_select(0, slots).add_(weight.grad.index_select(0, ids))
    weight.grad.index_put_((ids.long(),), totals.to(weight.dtype))  # repeated ids all write the same total


def _add_rows(matrix: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Do `matrix[indices] += rows`, with the operation that adds repeated indices in a fixed order on that device."""
    if matrix.is_cuda:
        matrix.index_put_((indices.long(),), rows, accumulate=True)
    else:
        matrix.index_add_(0, indices, rows)
