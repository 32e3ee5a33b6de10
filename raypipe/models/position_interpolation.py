"""Stretching a vision transformer's position embeddings over a larger grid of patches (Dosovitskiy et al. 2021)."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.ops.randomness import isolated_rng

_MOST_EXTRA_TOKENS = 2  # a class token, and one for distillation


def is_grid(name: str) -> bool:
    return name.endswith("position_embeddings")


def is_possible(model_class: Any, old: Any, new: Any) -> bool:
    """Whether the two configs differ in the size of position embeddings, and of no other weight."""
    with isolated_rng(), torch.device("meta"):
        first, second = (dict(model_class(copy.deepcopy(each)).named_parameters()) for each in (old, new))
    changed = [name for name, each in first.items() if name not in second or second[name].shape != each.shape]
    return bool(changed) and all(
        is_grid(name) and first[name].ndim == 3 and _extra(first[name], second[name]) is not None for name in changed
    )


@torch.no_grad()
def fill(target: Tensor, source: Tensor) -> None:
    extra = _extra(source, target) or 0
    old, new = (math.isqrt(each.shape[1] - extra) for each in (source, target))
    grid = source[:, extra:].unflatten(1, (old, old)).permute(0, 3, 1, 2)
    stretched = F.interpolate(grid, (new, new), mode="bicubic", align_corners=False)
    target.copy_(torch.cat([source[:, :extra], stretched.flatten(2).transpose(1, 2)], dim=1))


def _extra(*embeddings: Tensor) -> int | None:
    """The tokens that come before the square grid."""

    def leaves_squares(extra: int) -> bool:
        return all(
            each.shape[1] > extra and math.isqrt(each.shape[1] - extra) ** 2 == each.shape[1] - extra
            for each in embeddings
        )

    return next(filter(leaves_squares, range(_MOST_EXTRA_TOKENS + 1)), None)
