"""Causal attention in half precision on a CPU, several times as fast as torch's kernel.

The queries are taken a tile at a time, each with only the keys that it can see. As in flash attention, the scores and
the softmax are in float32, and the backward pass computes them again, so memory grows linearly with the length.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from raypipe.ops import cpu

_TILE_LENGTH = 64
_LENGTH_STEP = 16  # lengths are rounded up to this, since oneDNN builds a kernel for each new shape
_MIN_LENGTH = 32


def suits(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `causal_attention` takes these tensors, and is the faster choice for arithmetic in `dtype`."""
    if not query.is_cpu or dtype.itemsize != 2 or not cpu.uses_own_kernels():
        return False
    if any(type(tensor) is not Tensor for tensor in (query, key, value)) or key.shape != value.shape:
        return False
    return len(query) == len(key) and query.shape[2] == key.shape[2] >= _MIN_LENGTH


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
    """Return attention's output as [row, query, head, value], from inputs of [row, head, position, value].

    Consecutive query heads may share a key head.
    """
    if scale is None:
        scale = query.shape[-1] ** -0.5
    output: Tensor = _CausalAttention.apply(query.to(dtype), key.to(dtype), value.to(dtype), scale)
    return output


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale = scale
        with _TiledProblem(query, key, scale).computing() as problem:
            values = problem.by_key_head(value, problem.product_dtype)
            output = torch.empty_like(problem.queries, dtype=problem.product_dtype)
            for rows, keys, weights in problem.iter_tiles():
                output[:, rows] = torch.bmm(weights, values[:, keys])
            return problem.by_position(output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        with _TiledProblem(query, key, ctx.scale).computing() as problem:
            dtype = problem.product_dtype
            values = problem.by_key_head(value, dtype)
            grads = problem.by_key_head(grad_output.transpose(1, 2), dtype)
            narrow_queries = problem.queries.to(dtype)
            narrow_keys = problem.keys.to(dtype)
            grad_queries = torch.empty_like(narrow_queries)
            grad_keys = torch.zeros_like(problem.keys)
            grad_values = torch.zeros_like(problem.keys)
            for rows, keys, weights in problem.iter_tiles():
                tile_grads = grads[:, rows].contiguous()
                grad_weights = torch.bmm(tile_grads, values[:, keys].contiguous().mT)
                grad_scores = torch._softmax_backward_data(grad_weights, weights, 2, dtype)
                grad_queries[:, rows] = torch.bmm(grad_scores, narrow_keys[:, keys])
                grad_keys[:, keys].add_(torch.bmm(grad_scores.mT, narrow_queries[:, rows]), alpha=ctx.scale)
                grad_values[:, keys].add_(torch.bmm(weights.mT, tile_grads))
            grad_queries.mul_(ctx.scale)
            results = (problem.by_position(grad).transpose(1, 2) for grad in (grad_queries, grad_keys, grad_values))
            return *results, None


class _TiledProblem:
    """The queries and the keys as one matrix for each key head, in float32 and padded with zeros.

    The queries of all heads that share a key head make one matrix, ordered by position and then by head.
    """

    def __init__(self, query: Tensor, key: Tensor, scale: float) -> None:
        self._rows, self._key_heads, self._length, self._head_size = key.shape
        self._padded_length = math.ceil(self._length / _LENGTH_STEP) * _LENGTH_STEP
        self._group_size = query.shape[1] // self._key_heads
        self._scale = scale
        self._dtype = query.dtype
        self.product_dtype = query.dtype if cpu.has_instructions_for(query.dtype) else torch.float32
        """The dtype of the products whose results may be rounded."""
        self.queries = self.by_key_head(query, torch.float32)
        self.keys = self.by_key_head(key, torch.float32)

    @contextmanager
    def computing(self) -> Iterator["_TiledProblem"]:
        """Turn autocast off, and allow float32 products to round their factors to bf16 if those have no more bits.

        That setting rounds nothing here. It sends the products to oneDNN, which is twice as fast as MKL on AMD's cores.
        """
        settings: Any = torch.backends.mkldnn.matmul
        previous = settings.fp32_precision
        if self.product_dtype is torch.bfloat16:
            settings.fp32_precision = "bf16"
        try:
            with torch.autocast("cpu", enabled=False):
                yield self
        finally:
            settings.fp32_precision = previous

    def by_key_head(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a tensor of [row, head, position, value] in the layout of the queries or of the keys."""
        grouped = tensor.unflatten(1, (self._key_heads, -1)).transpose(2, 3)
        padded = tensor.new_empty(self._rows, self._key_heads, self._padded_length, *grouped.shape[3:], dtype=dtype)
        padded[:, :, : self._length] = grouped
        padded[:, :, self._length :] = 0
        return padded.view(self._rows * self._key_heads, -1, self._head_size)

    def by_position(self, matrices: Tensor) -> Tensor:
        """Return a result in that layout as [row, position, head, value], in the dtype of the inputs."""
        padded = matrices.view(self._rows, self._key_heads, self._padded_length, -1)
        heads = self._key_heads * padded.shape[3] // self._head_size
        result = matrices.new_empty(self._rows, self._length, heads, self._head_size, dtype=self._dtype)
        result.view(self._rows, self._length, self._key_heads, -1).copy_(padded[:, :, : self._length].transpose(1, 2))
        return result

    def iter_tiles(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield each tile's rows among the queries, the keys that it sees, and its attention weights."""
        group_size = self._group_size
        for start in range(0, self._padded_length, _TILE_LENGTH):
            end = min(start + _TILE_LENGTH, self._padded_length)
            rows = slice(start * group_size, end * group_size)
            scores = torch.bmm(self.queries[:, rows], self.keys[:, :end].contiguous().mT).mul_(self._scale)
            scores[:, :, start:].add_(_make_causal_bias(end - start, group_size))
            yield rows, slice(end), torch.softmax(scores, 2, out=scores).to(self.product_dtype)


@cache
def _make_causal_bias(length: int, group_size: int) -> Tensor:
    return torch.full((length, length), -math.inf, dtype=torch.float32).triu(1).repeat_interleave(group_size, dim=0)
