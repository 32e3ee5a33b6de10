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
        norms = torch.stack(torch._foreach_norm(list(tensors)))
    else:
        # Row by row: over a whole tensor the CPU kernel keeps one float32 sum, 0.3% short for GPT-2's embedding.
        norms = torch.cat([torch.linalg.vector_norm(tensor, dim=-1).reshape(-1) for tensor in tensors])
    return norms.double().square().sum()


def squared_distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Return the squared Euclidean distance between two non-empty lists of tensors, as a float64 scalar."""
    distances: list[Tensor] = []
    for left, right in zip(first, second, strict=True):
        chunk_numel = _CPU_CHUNK_NUMEL if left.is_cpu else max(left.numel(), 1)
        left_chunks = left.reshape(-1).split(chunk_numel)
        right_chunks = right.reshape(-1).split(chunk_numel)
        distances.extend(map(torch.dist, left_chunks, right_chunks))
    return torch.stack(distances).double().square().sum()


def sqrt_add_eps_(squares: Tensor, eps: float) -> Tensor:
    """Compute `sqrt(squares) + eps` in place, which is the denominator of an adaptive update.

    On CPUs the root of zero takes seven times as long as any other, and an embedding's unused rows are all zeros. They
    become the smallest normal float32, whose root of 1e-19 is lost in rounding beside any `eps` above 1e-11.
    """
    return squares.clamp_min_(torch.finfo(torch.float32).tiny).sqrt_().add_(eps)
