"""Causal attention in half precision on a CPU, two or three times as fast as torch's kernel.

The queries are taken a tile at a time, each with only the keys that it can see. As in flash attention, the scores and
the softmax are in float32. Short rows keep their attention weights for the backward pass. Longer ones compute them
again, so that memory grows linearly with the length.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypipe.ops import cpu

MAX_KEPT_LENGTH = 512
"""Rows up to this length keep their attention weights."""
_MIN_LENGTH = 32
_TILE_LENGTH = 96
_LENGTH_STEP = 16  # lengths are rounded up to this, since oneDNN builds a kernel for each new shape


def suits(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `causal_attention` takes these tensors, and is the faster choice for arithmetic in `dtype`."""
    if not query.is_cpu or dtype.itemsize != 2 or not cpu.are_kernels_on():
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
        rows, key_heads, length, head_size = key.shape
        layout = _HeadLayout(rows, key_heads, length, head_size, query.shape[1] // key_heads, query.dtype)
        queries, keys, values = map(layout.by_key_head, (query, key, value))
        kept_weights = []
        with _computing(layout.dtype) as dtype:
            output = torch.empty_like(queries)
            cast_values = values.to(dtype)
            for tile, weights in zip(layout.tiles, _iter_weights(layout, queries, keys, scale), strict=True):
                output[:, tile.queries] = torch.bmm(weights.to(dtype), cast_values[:, tile.keys])
                if layout.length <= MAX_KEPT_LENGTH:
                    kept_weights.append(weights)
        ctx.save_for_backward(queries, keys, values, *kept_weights)
        ctx.layout = layout
        ctx.scale = scale
        return layout.by_position(output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        layout = ctx.layout
        queries, keys, values, *kept_weights = ctx.saved_tensors
        all_weights = kept_weights or _iter_weights(layout, queries, keys, ctx.scale)
        grads = layout.by_key_head(grad_output.transpose(1, 2))
        with _computing(layout.dtype) as dtype:
            queries, keys, values, grads = (tensor.to(dtype) for tensor in (queries, keys, values, grads))
            grad_queries = torch.empty_like(queries)
            grad_keys = torch.zeros_like(keys, dtype=torch.float32)
            grad_values = torch.zeros_like(grad_keys)
            for tile, weights in zip(layout.tiles, all_weights, strict=True):
                weights = weights.to(dtype)
                tile_grads = grads[:, tile.queries].contiguous()
                grad_weights = torch.bmm(tile_grads, values[:, tile.keys].contiguous().mT)
                grad_scores = torch._softmax_backward_data(grad_weights, weights, 2, dtype)
                grad_queries[:, tile.queries] = torch.bmm(grad_scores, keys[:, tile.keys])
                grad_keys[:, tile.keys].add_(torch.bmm(grad_scores.mT, queries[:, tile.queries]), alpha=ctx.scale)
                grad_values[:, tile.keys].add_(torch.bmm(weights.mT, tile_grads))
        grad_queries.mul_(ctx.scale)
        return *(layout.by_position(grad).transpose(1, 2) for grad in (grad_queries, grad_keys, grad_values)), None


class _Tile(NamedTuple):
    """Some consecutive positions, as the rows that they take in the matrices of the queries and of the keys."""

    start: int
    queries: slice
    keys: slice
    """All the keys that its queries can see."""


class _HeadLayout(NamedTuple):
    """The inputs as one matrix for each key head of each row, padded with zeros.

    The queries of all heads that share a key head make one matrix, ordered by position and then by head.
    """

    rows: int
    key_heads: int
    length: int
    head_size: int
    group_size: int
    dtype: torch.dtype

    @property
    def padded_length(self) -> int:
        return math.ceil(self.length / _LENGTH_STEP) * _LENGTH_STEP

    @property
    def tiles(self) -> Iterator[_Tile]:
        for start in range(0, self.padded_length, _TILE_LENGTH):
            end = min(start + _TILE_LENGTH, self.padded_length)
            yield _Tile(start, slice(start * self.group_size, end * self.group_size), slice(0, end))

    def by_key_head(self, tensor: Tensor) -> Tensor:
        """Return a tensor of [row, head, position, value] in this layout."""
        grouped = tensor.unflatten(1, (self.key_heads, -1)).transpose(2, 3)
        padded = tensor.new_empty(self.rows, self.key_heads, self.padded_length, *grouped.shape[3:])
        padded[:, :, : self.length] = grouped
        padded[:, :, self.length :] = 0
        return padded.view(self.rows * self.key_heads, -1, self.head_size)

    def by_position(self, matrices: Tensor) -> Tensor:
        """Return a result in this layout as [row, position, head, value], in the dtype of the inputs."""
        padded = matrices.view(self.rows, self.key_heads, self.padded_length, -1)
        heads = self.key_heads * padded.shape[3] // self.head_size
        result = matrices.new_empty(self.rows, self.length, heads, self.head_size, dtype=self.dtype)
        result.view(self.rows, self.length, self.key_heads, -1).copy_(padded[:, :, : self.length].transpose(1, 2))
        return result


def _iter_weights(layout: _HeadLayout, queries: Tensor, keys: Tensor, scale: float) -> Iterator[Tensor]:
    """Yield the attention weights of each tile, in the dtype of the inputs."""
    keys = keys.float()
    for tile in layout.tiles:
        scores = torch.bmm(queries[:, tile.queries].float(), keys[:, tile.keys].contiguous().mT).mul_(scale)
        scores[:, :, tile.start :].add_(_make_causal_bias(tile.keys.stop - tile.start, layout.group_size))
        yield scores.softmax(2).to(layout.dtype)


@cache
def _make_causal_bias(length: int, group_size: int) -> Tensor:
    """Return the bias of a tile on its own keys. NumPy makes it, since the planner skips torch's large operations."""
    bias = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    return torch.from_numpy(bias.repeat(group_size, axis=0))


@contextmanager
def _computing(dtype: torch.dtype) -> Iterator[torch.dtype]:
    """Set up the products for inputs of `dtype`, and yield the dtype of those whose results may be rounded.

    For bf16, float32 products are allowed to round their factors to it. That rounds nothing here, and sends them to
    oneDNN, which is twice as fast as MKL on AMD's cores.
    """
    is_native = cpu.has_instructions_for(dtype)
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous = settings.fp32_precision
    if is_native and dtype is torch.bfloat16:
        settings.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu", enabled=False):
            yield dtype if is_native else torch.float32
    finally:
        settings.fp32_precision = previous
