"""The optimizers: torch's fused kernels, which also clip and skip without asking the device anything."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raypipe.config import OptimizerConfig


@dataclass(frozen=True)
class Kind:
    build: Callable[[list[Tensor], OptimizerConfig], torch.optim.Optimizer]
    state_copies: Callable[[OptimizerConfig], int]
    """How many tensors of a parameter's size its state holds."""
    settings: tuple[str, ...]
    """The keys of the config that only some optimizers read, and this one does."""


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


OPTIMIZERS = {
    "sgd": Kind(_sgd, lambda config: 1 if config.momentum else 0, ("momentum", "nesterov")),
    "adam": Kind(partial(_adam, torch.optim.Adam), lambda config: 2, ("betas", "eps")),
    "adamw": Kind(partial(_adam, torch.optim.AdamW), lambda config: 2, ("betas", "eps")),
}


class Optimizer:
    """Updates one stage's parameters, of which there is at least one."""

    def __init__(self, parameters: dict[str, Tensor], config: OptimizerConfig) -> None:
        self.parameters, self.clip = parameters, config.clip
        self._inner: Any = OPTIMIZERS[config.name].build(list(parameters.values()), config)

    def step(self, rate: float, norm: Tensor) -> None:
        """Update with gradients whose norm over all stages is `norm`. If that is not finite, nothing changes."""
        norm = norm.float()
        self._inner.param_groups[0]["lr"] = rate
        # The two attributes through which torch's GradScaler drives a fused optimizer.
        self._inner.found_inf = (~norm.isfinite()).float()
        self._inner.grad_scale = None if self.clip is None else ((norm + 1e-6) / self.clip).clamp(min=1)
        self._inner.step()

    def zero_grad(self) -> None:
        self._inner.zero_grad(set_to_none=True)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """By parameter name, so that it can follow a parameter to another stage."""
        return {name: dict(self._inner.state.get(parameter, {})) for name, parameter in self.parameters.items()}

    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        parameter = self.parameters[name]
        self._inner.state[parameter] = {key: value.to(parameter.device, copy=True) for key, value in state.items()}
