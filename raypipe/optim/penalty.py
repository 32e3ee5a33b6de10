"""The gap-aware penalty (Barkai et al. 2020): a gradient shrinks by how many usual steps its weight has since moved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from raypipe.optim.optimizers import OPTIMIZERS, StageOptimizer
from raypipe.optim.roots import root_plus_

_SGD_RATE, _SGD_FLOOR = 0.999, 1e-8
_MEAN, _COUNT = "gap_mean", "gap_count"


class GapPenalty:
    """Keeps a running mean of the square of each weight's momentum under SGD, and otherwise of its update."""

    def __init__(self, optimizer: StageOptimizer) -> None:
        self._optimizer, self._config = optimizer, optimizer.config
        self._of_momentum = "momentum" in OPTIMIZERS[self._config.name].settings
        self._rate = _SGD_RATE if self._of_momentum else self._config.betas[1]
        self.state: dict[str, dict[str, Tensor]] = {}

    @property
    def needs_old_weights(self) -> bool:
        return not self._of_momentum

    def apply(self, name: str, gradient: Tensor, now: Tensor, used: Tensor, part: float) -> None:
        """Change in place the gradient of a micro-batch, which is `part` of its step."""
        if name not in self.state:  # it has had no step yet, and so has no usual one
            return
        mean, count = self.state[name][_MEAN], int(self.state[name][_COUNT])
        if self._of_momentum:
            usual = root_plus_(mean / (1 - self._rate ** (count + 1)), _SGD_FLOOR).mul_(self._config.lr or 1)
        else:
            usual = root_plus_(mean / (1 - self._rate**count), self._config.eps)
        penalty = (now - used).abs_().div_(usual).add_(1)
        if self._of_momentum and self._config.weight_decay:
            # SGD's decay is penalized too. The optimizer adds it whole, so here it is put in and taken out again.
            decay = part * self._config.weight_decay
            gradient.add_(now, alpha=decay).div_(penalty).sub_(now, alpha=decay)
        else:
            gradient.div_(penalty)

    @contextmanager
    def watching(self, before: dict[str, Tensor], divisor: Tensor | None) -> Iterator[None]:
        """Around a step of the weights `before`, whose gradients clipping divides by `divisor`."""
        weights = self._optimizer.parameters
        stepped = {name: gradient for name in before if (gradient := weights[name].grad) is not None}
        if self._of_momentum and not self._config.momentum:  # there is no buffer, and this is what it would hold
            for name, gradient in stepped.items():
                clipped = (gradient / (1 if divisor is None else divisor)).nan_to_num_(0, 0, 0)
                self._observe(name, clipped.add_(before[name], alpha=self._config.weight_decay))
        yield
        for name in stepped:
            if not self._of_momentum:
                self._observe(name, weights[name].detach() - before[name])
            elif self._config.momentum:
                self._observe(name, self._optimizer.state_of(name)["momentum_buffer"])

    def restore(self, name: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Take this penalty's part of a weight's saved state, and return the rest."""
        if _MEAN in state:
            device = self._optimizer.parameters[name].device
            self.state[name] = {_MEAN: state[_MEAN].to(device, copy=True), _COUNT: state[_COUNT].clone()}
        return {key: each for key, each in state.items() if key not in (_MEAN, _COUNT)}

    def _observe(self, name: str, sample: Tensor) -> None:
        if name not in self.state:
            self.state[name] = {_MEAN: torch.zeros_like(sample), _COUNT: torch.zeros((), dtype=torch.int64)}
        self.state[name][_MEAN].mul_(self._rate).addcmul_(sample, sample, value=1 - self._rate)
        self.state[name][_COUNT] += 1
