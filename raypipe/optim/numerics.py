"""Norms and square roots, computed in ways that are accurate and fast on CPUs too."""

from collections.abc import Sequence

import torch
from torch import Tensor

_CPU_CHUNK_NUMEL = 1 << 17  # the difference of two such chunks stays in the cache


def squared_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the sum of the squares of all elements of `tensors`, as a float64 scalar on `device`."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if device.type == "cuda":
        # The fast kernel takes one dtype at a time.
        narrow = [tensor for tensor in tensors if tensor.dtype is torch.bfloat16]
        others = [tensor for tensor in tensors if tensor.dtype is not torch.bfloat16]
        tensor_norms = list(torch._foreach_norm(others)) if others else []
        if narrow:
            tensor_norms += torch._foreach_norm(narrow, dtype=torch.float32)
        norms = torch.stack(tensor_norms)
    else:
        norms = torch.cat([_compute_row_norms(tensor) for tensor in tensors])
    return norms.double().square().sum()


def _compute_row_norms(tensor: Tensor) -> Tensor:
    """Over a whole tensor the CPU kernel keeps one float32 sum, which is 0.3% short for GPT-2's embedding."""
    if tensor.dtype is not torch.bfloat16:
        return torch.linalg.vector_norm(tensor, dim=-1).reshape(-1)
    chunks = tensor.flatten(0, -2).split(max(1, _CPU_CHUNK_NUMEL // tensor.shape[-1]))
    return torch.cat([torch.linalg.vector_norm(chunk.float(), dim=-1) for chunk in chunks])


def squared_distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Return the squared Euclidean distance between two non-empty lists of tensors, as a float64 scalar."""
    distances: list[Tensor] = []
    for left, right in zip(first, second, strict=True):
        chunk_numel = _CPU_CHUNK_NUMEL if left.is_cpu else max(left.numel(), 1)
        left_chunks = left.reshape(-1).split(chunk_numel)
        right_chunks = right.reshape(-1).split(chunk_numel)
        for left_chunk, right_chunk in zip(left_chunks, right_chunks, strict=True):
            dtype = torch.promote_types(left.dtype, torch.float32)
            distances.append(torch.linalg.vector_norm(left_chunk - right_chunk, dtype=dtype))
    return torch.stack(distances).double().square().sum()


def sqrt_add_eps_(squares: Tensor, eps: float) -> Tensor:
    """Compute `sqrt(squares) + eps` in place, which is the denominator of an adaptive update.

    On CPUs the root of zero takes seven times as long as any other, and an embedding's unused rows are all zeros. They
    become the smallest normal float32, whose root of 1e-19 is lost in rounding beside any `eps` above 1e-11.
    """
    return squares.clamp_min_(torch.finfo(torch.float32).tiny).sqrt_().add_(eps)
