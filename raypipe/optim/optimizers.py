"""The optimizers. They also clip and skip, without asking the device anything."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raypipe.config import OptimizerConfig
from raypipe.optim import adafactor


@dataclass(frozen=True)
class Kind:
    build: Callable[[list[Tensor], OptimizerConfig], torch.optim.Optimizer]
    state_size: Callable[[OptimizerConfig, tuple[int, ...]], int]
    """The numbers in its state for a parameter of some shape."""
    settings: tuple[str, ...]
    """The keys of the config that only some optimizers read, and this one does."""
    scratch_copies: int = 0
    """How many tensors of a parameter's size an update holds at once."""


def _sgd(parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(
        parameters, config.lr, config.momentum, weight_decay=config.weight_decay, nesterov=config.nesterov, fused=True
    )
    if config.momentum:
        # Left to itself the kernel makes these on its first call, and leaves them unfilled if that step is skipped.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _adam(kind: Any, parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    return kind(parameters, config.lr, config.betas, config.eps, config.weight_decay, fused=True)


def _adafactor(parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    return adafactor.Adafactor(parameters, config.lr, config.weight_decay)


OPTIMIZERS = {
    "sgd": Kind(_sgd, lambda config, shape: math.prod(shape) if config.momentum else 0, ("momentum", "nesterov")),
    "adam": Kind(partial(_adam, torch.optim.Adam), lambda _, shape: 2 * math.prod(shape), ("betas", "eps")),
    "adamw": Kind(partial(_adam, torch.optim.AdamW), lambda _, shape: 2 * math.prod(shape), ("betas", "eps")),
    "adafactor": Kind(_adafactor, lambda _, shape: adafactor.state_size(shape), (), scratch_copies=1),
}


class Optimizer:
    """Updates one stage's trained parameters."""

    def __init__(self, parameters: dict[str, Tensor], config: OptimizerConfig) -> None:
        self.parameters, self.clip = parameters, config.clip
        # torch refuses an empty list, which a wholly frozen stage has.
        self._inner: Any = OPTIMIZERS[config.name].build(list(parameters.values()) or [torch.zeros(0)], config)

    def step(self, rate: float, norm: Tensor, loss_scale: Tensor | None = None) -> None:
        """Update with gradients that are `loss_scale` times too large, and whose true norm over all stages is `norm`.

        If that is not finite, nothing changes.
        """
        norm = norm.float()
        divisor = loss_scale
        if self.clip is not None:
            divisor = ((norm + 1e-6) / self.clip).clamp(min=1) * (1 if loss_scale is None else loss_scale)
        self._inner.param_groups[0]["lr"] = rate
        # The two attributes through which torch's GradScaler drives a fused optimizer.
        self._inner.found_inf, self._inner.grad_scale = (~norm.isfinite()).float(), divisor
        self._inner.step()

    def zero_grad(self) -> None:
        self._inner.zero_grad(set_to_none=True)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """By parameter name, so that it can follow a parameter to another stage."""
        return {name: dict(self._inner.state.get(parameter, {})) for name, parameter in self.parameters.items()}

    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        parameter = self.parameters[name]
        self._inner.state[parameter] = {key: value.to(parameter.device, copy=True) for key, value in state.items()}
