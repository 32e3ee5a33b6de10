"""Resizing a vision transformer's position embeddings to another grid of patches (Dosovitskiy et al. 2021).

Such an embedding has the shape [1, tokens, width]. Its tokens are a few extra ones, and then a square grid of patches.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.ops.randomness import isolated_rng

_MAX_EXTRA_TOKENS = 2  # a class token, and one for distillation


def is_position_embedding(name: str) -> bool:
    """Return whether the parameter with this name is a vision transformer's position embedding."""
    return name.endswith("position_embeddings")


def can_interpolate(model_class: Any, old_config: Any, new_config: Any) -> bool:
    """Return whether two configs differ in the grid of their position embeddings, and in no other weight's shape."""
    with isolated_rng(), torch.device("meta"):
        old_weights = dict(model_class(copy.deepcopy(old_config)).named_parameters())
        new_weights = dict(model_class(copy.deepcopy(new_config)).named_parameters())

    any_resized = False
    for name, old in old_weights.items():
        new = new_weights.get(name)
        if new is None:
            return False
        if new.shape == old.shape:
            continue
        if not is_position_embedding(name) or old.ndim != 3 or _count_extra_tokens(old, new) is None:
            return False
        any_resized = True
    return any_resized


@torch.no_grad()
def interpolate_into(target: Tensor, source: Tensor) -> None:
    """Fill the embedding `target` from `source`, by copying the extra tokens and interpolating the grid."""
    num_extra = _count_extra_tokens(source, target) or 0
    old_side = math.isqrt(source.shape[1] - num_extra)
    new_side = math.isqrt(target.shape[1] - num_extra)
    grid = source[:, num_extra:].float().unflatten(1, (old_side, old_side)).permute(0, 3, 1, 2)
    resized = F.interpolate(grid, (new_side, new_side), mode="bicubic", align_corners=False)
    target.copy_(torch.cat([source[:, :num_extra], resized.flatten(2).transpose(1, 2)], dim=1))


def _count_extra_tokens(first: Tensor, second: Tensor) -> int | None:
    """Return how many tokens must come before the grid for it to be square in both embeddings, or None."""
    for num_extra in range(_MAX_EXTRA_TOKENS + 1):
        if _is_square(first.shape[1] - num_extra) and _is_square(second.shape[1] - num_extra):
            return num_extra
    return None


def _is_square(number: int) -> bool:
    return number > 0 and math.isqrt(number) ** 2 == number
