"""The divisor that adaptive updates share."""

import torch
from torch import Tensor


def root_plus_(squares: Tensor, floor: float) -> Tensor:
    """`sqrt(squares) + floor`, in place.

    On CPUs the root of zero takes seven times as long as any other, and an embedding's unused rows are all zeros. They
    become the least normal float32, whose root of 1e-19 is lost in rounding beside any floor above 1e-11.
    """
    return squares.clamp_min_(torch.finfo(torch.float32).tiny).sqrt_().add_(floor)
