"""Versions of the weights, and lending one to a pass.

No pass runs on the optimizer's own parameters. It runs on stand-ins that share the memory of a version. A step changes
the current version in place, unless a micro-batch still needs it: then the optimizer moves on to a copy.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from raypipe.models.backlog import Backlog
from raypipe.models.graph import Weight

Tensors = dict[str, Tensor]
"""By parameter name."""


class Bundle:
    """The trained weights that the same segments use. They follow the first of those."""

    def __init__(self, model: nn.Module, weights: dict[str, Weight], users: tuple[int, ...]) -> None:
        self.users = users
        self.parameters: Tensors = {name: model.get_parameter(name) for name in weights}
        self.places = [
            (model.get_submodule(path), leaf, name)
            for name, weight in weights.items()
            for path, _, leaf in (alias.rpartition(".") for alias in weight.names)
        ]
        self.current: Tensors = {name: each.data for name, each in self.parameters.items()}
        self.used: dict[int, Tensors] = {}
        """By slot: the weights of its forward pass, for as long as something needs them."""
        self.spare: dict[Hashable, Tensors] = {}
        """By source: weights that forward passes have yet to use."""
        self.sums: dict[Hashable, Tensors] = {}
        """The gradients of each unfinished step, and of slots whose gradients have to stay apart."""

    def make_way(self, copy: bool) -> Tensors:
        """Before a step. Return the version that is ending, which keeps its values if it is in use or with `copy`."""
        old = self.current
        if copy or any(each is old for each in self.used.values()):
            self.current = {name: each.clone() for name, each in old.items()}
            for name, parameter in self.parameters.items():
                parameter.data = self.current[name]
        return old


class Loan:
    """Stand-ins for the weights of a bundle, with the values of one version."""

    def __init__(self, bundle: Bundle, version: Tensors, backlog: Backlog) -> None:
        self.bundle = bundle
        self._stand_ins = {name: nn.Parameter(each.data) for name, each in version.items()}
        self._sum: Tensors = {}
        for each in self._stand_ins.values():
            backlog.guard(each)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        try:
            for module, leaf, name in self.bundle.places:
                module._parameters[leaf] = self._stand_ins[name]
            yield
        finally:
            for module, leaf, name in self.bundle.places:
                module._parameters[leaf] = self.bundle.parameters[name]  # type: ignore[assignment]

    def add_to(self, key: Hashable) -> None:
        """Until `close`, gradients go straight into that sum of the bundle."""
        total = self.bundle.sums.setdefault(key, {})
        if total is not self._sum:
            self._sum = total
            for name, gradient in total.items():
                self._stand_ins[name].grad = gradient

    def close(self) -> None:
        for name, each in self._stand_ins.items():
            if each.grad is not None:
                self._sum[name], each.grad = each.grad, None
