"""Squared norms, accurately."""

from collections.abc import Sequence

import torch
from torch import Tensor

_CPU_PIECE = 1 << 17  # the difference of a piece stays in the cache


def squared_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A float64 scalar on `device`."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if device.type == "cuda":
        norms = torch.stack(torch._foreach_norm(list(tensors)))
    else:
        # Row by row: over a whole tensor the CPU kernel keeps one float32 sum, 0.3% short for GPT-2's embedding.
        norms = torch.cat([torch.linalg.vector_norm(tensor, dim=-1).reshape(-1) for tensor in tensors])
    return norms.double().square().sum()


def squared_distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """A float64 scalar. There must be a tensor."""
    norms: list[Tensor] = []
    for one, other in zip(first, second, strict=True):
        size = _CPU_PIECE if one.is_cpu else max(one.numel(), 1)
        norms += map(torch.dist, one.reshape(-1).split(size), other.reshape(-1).split(size))
    return torch.stack(norms).double().square().sum()
