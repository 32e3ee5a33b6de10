"""Two ways for asynchronous training to make up for stale weights.

`predict_weights` acts before a forward pass: it estimates the weights that the backward pass will meet.
`GapPenalty` acts after a backward pass: it shrinks the gradient of each weight that has moved since the forward pass.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from raypipe.optim.numerics import sqrt_add_eps_
from raypipe.optim.optimizers import OPTIMIZERS, StageOptimizer

PREDICTION_CHUNK_BYTES = 16 << 20
"""A prediction copies the optimizer state of at most this many bytes of weights at a time, or of one larger weight."""

# SGD has no settings of its own for the penalty's running mean.
_SGD_BETA = 0.999
_SGD_EPS = 1e-8

# The keys of the penalty's state in a checkpoint.
_MEAN_KEY = "gap_mean"
_COUNT_KEY = "gap_count"


def predict_weights(
    optimizer: StageOptimizer,
    names: Iterable[str],
    lrs: Mapping[int, float],
    gradients: dict[str, Tensor],
    grad_norm: Tensor,
    model_fraction: float,
) -> dict[str, Tensor]:
    """Return the weights `names` as they would be after some more steps. `lrs` has each one's learning rate.

    The real optimizer takes the steps, on copies. The first uses `gradients`, which it clips by `grad_norm` and
    `model_fraction` as `StageOptimizer.step` does. The others use gradients of zero, and so follow the momentum.
    """
    predicted: dict[str, Tensor] = {}
    for chunk in _split_into_chunks(optimizer.parameters, names):
        lookahead = optimizer.clone(chunk)
        for index, (number, lr) in enumerate(lrs.items()):
            is_first_step = index == 0
            for name, weight in lookahead.parameters.items():
                if is_first_step and name in gradients:
                    weight.grad = gradients[name].clone()
                else:
                    weight.grad = torch.zeros_like(weight)
            step_norm = grad_norm if is_first_step else torch.zeros_like(grad_norm)
            lookahead.step(number, lr, step_norm, model_fraction=model_fraction)
        for name, weight in lookahead.parameters.items():
            predicted[name] = weight.detach()
        lookahead.zero_grad()
    return predicted


def _split_into_chunks(weights: dict[str, Tensor], names: Iterable[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    chunk_bytes = 0
    for name in names:
        if chunk and chunk_bytes + weights[name].nbytes > PREDICTION_CHUNK_BYTES:
            yield chunk
            chunk = []
            chunk_bytes = 0
        chunk.append(name)
        chunk_bytes += weights[name].nbytes
    yield chunk


class GapPenalty:
    """The gap-aware penalty (Barkai et al. 2020), which divides each gradient element by `1 + gap / typical step`.

    The gap is how far the weight has moved since the forward pass. Its typical step comes from a running mean of
    squares: those of its momentum under SGD, and those of its updates under any other optimizer.
    """

    def __init__(self, optimizer: StageOptimizer) -> None:
        self._optimizer = optimizer
        self._config = optimizer.config
        self._is_sgd = "momentum" in OPTIMIZERS[self._config.name].settings
        self._beta = _SGD_BETA if self._is_sgd else self._config.betas[1]
        self.state: dict[str, dict[str, Tensor]] = {}
        """The running mean and its number of samples, by parameter name."""

    @property
    def needs_old_weights(self) -> bool:
        """Whether the weights given to `observe_step` must keep their values through the step."""
        return not self._is_sgd

    def apply(
        self,
        gradients: dict[str, Tensor],
        current_weights: dict[str, Tensor],
        forward_weights: dict[str, Tensor],
        step_fraction: float,
    ) -> None:
        """Penalize, in place, the gradients of a micro-batch that makes up `step_fraction` of its step."""
        for name, gradient in gradients.items():
            if name in self.state:  # a weight that has had no step yet has no typical step
                self._penalize(name, gradient, current_weights[name], forward_weights[name], step_fraction)

    @contextmanager
    def observe_step(self, old_weights: dict[str, Tensor], clip_divisor: Tensor | None) -> Iterator[None]:
        """Enclose an optimizer step that starts from `old_weights`, and add it to the running means."""
        parameters = self._optimizer.parameters
        gradients = {}
        for name in old_weights:
            gradient = parameters[name].grad
            if gradient is not None:
                gradients[name] = gradient

        if self._is_sgd and not self._config.momentum:  # there is no momentum buffer, and this is what it would hold
            divisor = 1 if clip_divisor is None else clip_divisor
            for name, gradient in gradients.items():
                clipped = (gradient / divisor).nan_to_num_(0, 0, 0)
                self._add_sample(name, clipped.add_(old_weights[name], alpha=self._optimizer.weight_decay_of(name)))
        yield
        for name in gradients:
            if not self._is_sgd:
                self._add_sample(name, parameters[name].detach() - old_weights[name])
            elif self._config.momentum:
                self._add_sample(name, self._optimizer.get_state(name)["momentum_buffer"])

    def load_state(self, name: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Load the penalty's part of a parameter's saved state, and return the rest, which is the optimizer's."""
        if _MEAN_KEY in state:
            device = self._optimizer.parameters[name].device
            self.state[name] = {
                _MEAN_KEY: state[_MEAN_KEY].to(device, copy=True),
                _COUNT_KEY: state[_COUNT_KEY].clone(),  # it stays on the host, which reads it
            }
        return {key: value for key, value in state.items() if key not in (_MEAN_KEY, _COUNT_KEY)}

    def _penalize(
        self, name: str, gradient: Tensor, current_weight: Tensor, forward_weight: Tensor, step_fraction: float
    ) -> None:
        typical_step = self._compute_typical_step(name)
        penalty = (current_weight - forward_weight).abs_().div_(typical_step).add_(1)
        weight_decay = self._optimizer.weight_decay_of(name)
        if self._is_sgd and weight_decay:
            # SGD's decay is penalized too. The optimizer adds it whole, so here it is put in and taken out again.
            decay = step_fraction * weight_decay
            gradient.add_(current_weight, alpha=decay).div_(penalty).sub_(current_weight, alpha=decay)
        else:
            gradient.div_(penalty)

    def _compute_typical_step(self, name: str) -> Tensor:
        """Return the size of a typical step for each element of a weight: the root of its bias-corrected mean."""
        mean = self.state[name][_MEAN_KEY]
        count = int(self.state[name][_COUNT_KEY])
        if self._is_sgd:
            typical_momentum = sqrt_add_eps_(mean / (1 - self._beta ** (count + 1)), _SGD_EPS)
            return typical_momentum.mul_(self._config.lr or 1)
        return sqrt_add_eps_(mean / (1 - self._beta**count), self._config.eps)

    def _add_sample(self, name: str, sample: Tensor) -> None:
        sample = sample.to(torch.promote_types(sample.dtype, torch.float32))  # a mean in bf16 would never decay
        if name not in self.state:
            self.state[name] = {_MEAN_KEY: torch.zeros_like(sample), _COUNT_KEY: torch.zeros((), dtype=torch.int64)}
        self.state[name][_MEAN_KEY].mul_(self._beta).addcmul_(sample, sample, value=1 - self._beta)
        self.state[name][_COUNT_KEY] += 1
