"""Running any optimizer on a bf16 weight, or with 8-bit state.

A tile of the weight, of its gradient and of its state is widened to float32, updated by the ordinary optimizer, and
rounded back stochastically (rounding.py). The 8-bit optimizers of bitsandbytes can't serve: they round a bf16 weight to
the nearest value, and they can't skip a step without asking the device.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.ops.randomness import derive_seed
from raypipe.optim.rounding import STATE_BLOCK_SIZE, EightBitCode, draw_noise, get_noise_table, round_to_bf16_

TILE_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 23}
"""How much of a weight is updated at once. The result does not depend on it."""
SCRATCH_BYTES_PER_ELEMENT = 36
"""The memory that the update of a tile takes."""

_SCALES_SUFFIX = "_scales"


class StepSettings(NamedTuple):
    """What one step does to one weight."""

    lr: float
    weight_decay: float
    grad_scale: Tensor | None
    """What the gradient is divided by."""
    found_inf: Tensor
    """1.0 to skip the step, and otherwise 0.0."""
    seed: int
    """The seed of the rounding."""


class LowPrecisionUpdater:
    """Updates one weight, and holds its optimizer state.

    Args:
        weight: The weight, in bf16 or float32.
        build: Builds the ordinary optimizer for a list of float32 tensors.
        is_elementwise: Whether that optimizer treats each element alone. If not, the whole weight is one tile.
        codes: How to hold those of its state tensors that have 8 bits, by their keys.
    """

    def __init__(
        self,
        weight: Tensor,
        build: Callable[[list[Tensor]], Any],
        is_elementwise: bool,
        codes: Mapping[str, EightBitCode],
    ) -> None:
        self.weight = weight
        self.state: dict[str, Tensor] = {}
        self._is_elementwise = is_elementwise
        self._codes = codes
        self._probe = torch.zeros(1, device=weight.device)
        self._optimizer = build([self._probe])
        self._probe_state = self._optimizer.state[self._probe]
        get_noise_table(weight.device)  # copying it to a GPU during a step would make the host wait

    @torch.no_grad()
    def step(self, settings: StepSettings) -> None:
        """Update the weight, if it has a gradient."""
        if self.weight.grad is None:
            return
        weights = self.weight.detach().view(-1)
        gradients = self.weight.grad.reshape(-1)
        if not self._is_elementwise:
            widened = self.weight.detach().float()
            self._run_optimizer(widened, self.weight.grad.float(), self.state, settings)
            self._store_weights(weights, widened.view(-1), 0, settings)
            return

        if not self.state:
            self.state = self._make_state(settings)
        tile_size = TILE_ELEMENTS[weights.device.type]
        scalars = {key: value for key, value in self.state.items() if value.ndim == 0}
        tile_state: dict[str, Tensor] = {}
        for start in range(0, len(weights), tile_size):
            tile = slice(start, start + tile_size)
            tile_state = self._read_state(tile) | {key: value.clone() for key, value in scalars.items()}
            widened = weights[tile].float()
            self._run_optimizer(widened, gradients[tile].float(), tile_state, settings)
            self._store_weights(weights[tile], widened, start, settings)
            self._store_codes(tile, tile_state, settings)
        self.state.update({key: tile_state[key] for key in scalars})

    def _run_optimizer(
        self, weights: Tensor, gradients: Tensor, state: dict[str, Tensor], settings: StepSettings
    ) -> None:
        """Take a step of the ordinary optimizer, in place, on float32 tensors."""
        optimizer = self._optimizer
        (group,) = optimizer.param_groups
        weights.grad = gradients
        group.update(params=[weights], lr=settings.lr, weight_decay=settings.weight_decay)
        optimizer.state = defaultdict(dict, {weights: state})
        optimizer.grad_scale = settings.grad_scale
        optimizer.found_inf = settings.found_inf
        optimizer.step()
        weights.grad = None
        group["params"] = []
        optimizer.state.clear()

    def _make_state(self, settings: StepSettings) -> dict[str, Tensor]:
        """Return the state before any step. A skipped step on one element shows what the optimizer keeps."""
        skipped = settings._replace(found_inf=torch.ones_like(settings.found_inf))
        self._run_optimizer(self._probe, torch.zeros_like(self._probe), self._probe_state, skipped)
        state = {}
        for key, value in self._probe_state.items():
            if value.ndim == 0:
                state[key] = value
            elif key in self._codes:
                state[key] = value.new_zeros(self.weight.shape, dtype=self._codes[key].dtype)
                state[key + _SCALES_SUFFIX] = value.new_zeros(math.ceil(self.weight.numel() / STATE_BLOCK_SIZE))
            else:
                state[key] = value.new_zeros(self.weight.shape)
        return state

    def _read_state(self, tile: slice) -> dict[str, Tensor]:
        """Return a tile of each state tensor in float32: a view, or for 8-bit codes a copy."""
        tile_state = {}
        for key, value in self.state.items():
            if key in self._codes:
                tile_state[key] = self._codes[key].decode(*self._get_codes(key, tile))
            elif value.ndim > 0 and not key.endswith(_SCALES_SUFFIX):
                tile_state[key] = value.view(-1)[tile]
        return tile_state

    def _get_codes(self, key: str, tile: slice) -> tuple[Tensor, Tensor]:
        """Return views of a tile's 8-bit codes, and of their scales."""
        blocks = slice(tile.start // STATE_BLOCK_SIZE, tile.stop // STATE_BLOCK_SIZE)
        return self.state[key].view(-1)[tile], self.state[key + _SCALES_SUFFIX][blocks]

    def _store_weights(self, weights: Tensor, widened: Tensor, start: int, settings: StepSettings) -> None:
        if weights.dtype is torch.bfloat16:  # float32 weights were updated in place
            weights.copy_(round_to_bf16_(widened, draw_noise(settings.seed, start, len(weights), weights.device)))

    def _store_codes(self, tile: slice, tile_state: dict[str, Tensor], settings: StepSettings) -> None:
        is_skipped = settings.found_inf.bool()
        for key, code in self._codes.items():
            values = tile_state.pop(key)
            noise = draw_noise(derive_seed(settings.seed, key), tile.start, len(values), values.device)
            for old, new in zip(self._get_codes(key, tile), code.encode(values, noise), strict=True):
                torch.where(is_skipped, old, new, out=old)
