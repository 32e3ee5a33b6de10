"""Reusing the memory of a step's gradients for the next step's."""

from collections.abc import Iterable

import torch
from torch import Tensor


def recycle_gradients(weights: Iterable[Tensor]) -> None:
    """Allocated afresh, they would fragment a CPU's heap."""
    for weight in weights:
        if weight.is_cpu and weight.grad is not None and "_spare" in vars(weight):
            vars(weight)["_spare"] = weight.grad


def new_grad_buffer(weight: Tensor) -> Tensor:
    """A tensor of the weight's form, with any content."""
    spare, vars(weight)["_spare"] = vars(weight).get("_spare"), None
    return torch.empty_like(weight) if spare is None else spare
