"""Stochastic rounding: of weights to bf16, and of an optimizer's state to 8 bits.

An update that is smaller than half the gap between two neighbouring values would be lost to ordinary rounding. Rounding
up or down at random, the more likely the nearer, keeps it on average.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NOISE_PERIOD = 1 << 16
"""`draw_noise` must start at a multiple of this."""
STATE_BLOCK_SIZE = 256
"""The number of 8-bit codes that share a scale."""

_NOISE_VALUES = 1 << 16  # as many as the bits that bf16 drops from a float32 can hold
# With a smaller second moment, the rounding of the first would make its weight leap.
_MIN_SECOND_MOMENT_CODE = 4


@cache
def get_noise_table(device: torch.device) -> Tensor:
    """Return the fixed random numbers of which all noise is made."""
    values = np.random.default_rng(0).integers(_NOISE_VALUES, size=4 * NOISE_PERIOD, dtype=np.int32)
    return torch.from_numpy(values).to(device)


def draw_noise(seed: int, start: int, count: int, device: torch.device) -> Tensor:
    """Return a random 16-bit number for each of `count` elements of a tensor, from the element `start` on.

    Each follows from `seed` and the element's index alone. A generator would draw other numbers on another kind of GPU,
    and the copies of a weight on two stages would drift apart.
    """
    table = get_noise_table(device)
    first_column = seed % NOISE_PERIOD
    first_row = (seed // NOISE_PERIOD + start // NOISE_PERIOD) % NOISE_PERIOD + 2 * NOISE_PERIOD
    columns = table[first_column : first_column + min(count, NOISE_PERIOD)]
    rows = table[first_row : first_row + -(-count // NOISE_PERIOD)] ^ (seed // NOISE_PERIOD**2 % _NOISE_VALUES)
    return (rows[:, None] ^ columns).view(-1)[:count]


def round_to_bf16_(values: Tensor, noise: Tensor) -> Tensor:
    """Round float32 `values` in place to values that bf16 has, and return them. Any that it has already stay."""
    values.view(torch.int32).add_(noise).bitwise_and_(-_NOISE_VALUES)
    return values


class EightBitCode(NamedTuple):
    """A way to hold one of Adam's moments in 8 bits: as a root of each value's share of the largest in its block.

    The root spends the codes on small values too, which span many orders of magnitude.
    """

    dtype: torch.dtype

    @property
    def _is_signed(self) -> bool:
        return self.dtype is torch.int8

    def encode(self, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes of flat float32 `values`, and the scale of each block."""
        shares = _as_blocks(values).abs()
        scales = shares.amax(1)
        tiny = torch.finfo(torch.float32).tiny  # the root of zero is slow on CPUs
        shares = shares.div_(scales.clamp(min=tiny)[:, None]).clamp_(min=tiny).view(-1)[: len(values)]
        largest_code = torch.iinfo(self.dtype).max
        if not self._is_signed:
            codes = shares.sqrt_().sqrt_().mul_(largest_code).add_(noise, alpha=1 / _NOISE_VALUES)
            return codes.clamp_(_MIN_SECOND_MOMENT_CODE, largest_code).to(self.dtype), scales

        # The noise spans the gap between two squares. Added to the root, it would make the smallest values larger.
        squares = shares.mul_(largest_code**2)
        half_gaps = squares.sqrt().floor_().add_(0.5)
        codes = squares.addcmul_(half_gaps, noise, value=2 / _NOISE_VALUES).sqrt_()
        return codes.clamp_(max=largest_code).copysign_(values).to(self.dtype), scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Return the float32 values that `encode` was given, as nearly as it kept them."""
        roots = _as_blocks(codes).float().div_(torch.iinfo(self.dtype).max)
        shares = roots.mul_(roots.abs()) if self._is_signed else roots.square_().square_()
        return shares.mul_(scales[:, None]).view(-1)[: len(codes)]


ADAM_STATE_CODES = {"exp_avg": EightBitCode(torch.int8), "exp_avg_sq": EightBitCode(torch.uint8)}
"""The code of each of Adam's moments, by its key in torch's state."""


def _as_blocks(values: Tensor) -> Tensor:
    if len(values) % STATE_BLOCK_SIZE:
        values = F.pad(values, (0, -len(values) % STATE_BLOCK_SIZE))
    return values.view(-1, STATE_BLOCK_SIZE)
