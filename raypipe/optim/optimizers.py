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
from raypipe.optim.nadamw import NAdamW


@dataclass(frozen=True)
class OptimizerSpec:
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


def _nadamw(parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    return NAdamW(parameters, config.lr, config.betas, config.eps, config.weight_decay)


def _adafactor(parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    return adafactor.Adafactor(parameters, config.lr, config.weight_decay)


OPTIMIZERS = {
    "sgd": OptimizerSpec(
        _sgd, lambda config, shape: math.prod(shape) if config.momentum else 0, ("momentum", "nesterov")
    ),
    "adam": OptimizerSpec(partial(_adam, torch.optim.Adam), lambda _, shape: 2 * math.prod(shape), ("betas", "eps")),
    "adamw": OptimizerSpec(partial(_adam, torch.optim.AdamW), lambda _, shape: 2 * math.prod(shape), ("betas", "eps")),
    "nadamw": OptimizerSpec(_nadamw, lambda _, shape: 2 * math.prod(shape), ("betas", "eps"), scratch_copies=1),
    "adafactor": OptimizerSpec(_adafactor, lambda _, shape: adafactor.state_size(shape), (), scratch_copies=1),
}


class StageOptimizer:
    """Updates one stage's trained parameters."""

    def __init__(self, parameters: dict[str, Tensor], config: OptimizerConfig) -> None:
        self.parameters, self.config = parameters, config
        # torch refuses an empty list, which a wholly frozen stage has.
        self._inner: Any = OPTIMIZERS[config.name].build(list(parameters.values()) or [torch.zeros(0)], config)

    def step(self, rate: float, norm: Tensor, loss_scale: Tensor | None = None, share: float = 1.0) -> None:
        """Update the parameters that have a gradient, which is `loss_scale` times too large.

        `norm` is the true gradient norm of `share` of the model. If that is not finite, nothing changes.
        """
        norm, divisor = norm.float(), self.divisor(norm, share)
        if loss_scale is not None:
            divisor = loss_scale if divisor is None else divisor * loss_scale
        self._inner.param_groups[0]["lr"] = rate
        # The two attributes through which torch's GradScaler drives a fused optimizer.
        self._inner.found_inf, self._inner.grad_scale = (~norm.isfinite()).float(), divisor
        self._inner.step()

    def zero_grad(self) -> None:
        self._inner.zero_grad(set_to_none=True)

    def divisor(self, norm: Tensor, share: float) -> Tensor | None:
        """What clipping divides by. The limits of all shares add up to `clip`, as their norms do to the whole norm."""
        if self.config.clip is None:
            return None
        return ((norm.float() + 1e-6) / (self.config.clip * math.sqrt(share))).clamp(min=1)

    def state_of(self, name: str) -> dict[str, Tensor]:
        return dict(self._inner.state.get(self.parameters[name], {}))

    def copy(self, names: list[str]) -> "StageOptimizer":
        """With copies of these parameters, and of their state."""
        twin = StageOptimizer({name: self.parameters[name].detach().clone() for name in names}, self.config)
        for name in names:
            twin.restore(name, self.state_of(name))
        return twin

    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        parameter = self.parameters[name]
        self._inner.state[parameter] = {key: value.to(parameter.device, copy=True) for key, value in state.items()}
