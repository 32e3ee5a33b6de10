"""Weight prediction: the real optimizer, run ahead on copies."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from raypipe.optim.optimizers import StageOptimizer

GROUP_BYTES = 16 << 20
"""Of weights whose optimizer state is copied at once."""


def predict_weights(
    optimizer: StageOptimizer,
    names: Iterable[str],
    rates: Sequence[float],
    gradients: dict[str, Tensor],
    norm: Tensor,
    share: float,
) -> dict[str, Tensor]:
    """The weights after a step at each of `rates`. The first takes `gradients`, of that `norm`; the rest zeros."""
    predicted: dict[str, Tensor] = {}
    for group in _groups(optimizer.parameters, names):
        twin = optimizer.copy(group)
        for index, rate in enumerate(rates):
            for name, weight in twin.parameters.items():
                given = None if index else gradients.get(name)
                weight.grad = torch.zeros_like(weight) if given is None else given.clone()
            twin.step(rate, torch.zeros_like(norm) if index else norm, share=share)
        predicted |= {name: weight.detach() for name, weight in twin.parameters.items()}
        twin.zero_grad()
    return predicted


def _groups(weights: dict[str, Tensor], names: Iterable[str]) -> Iterator[list[str]]:
    group, size = list[str](), 0
    for name in names:
        if group and size + weights[name].nbytes > GROUP_BYTES:
            yield group
            group, size = [], 0
        group.append(name)
        size += weights[name].nbytes
    yield group
