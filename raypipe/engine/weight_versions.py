"""Versions of the weights, and lending one to a pass.

No pass runs on the optimizer's own parameters. It runs on stand-ins that share the memory of a version. A step changes
the current version in place, unless a micro-batch still needs it: then the optimizer moves on to a copy.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from raypipe.errors import SplitError
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.optim.norm import squared_distance
from raypipe.partition.graph import WeightSpec

Tensors = dict[str, Tensor]
"""By parameter name."""


class ParamGroup:
    """The trained weights that the same segments use. They follow the first of those."""

    def __init__(self, model: nn.Module, weights: dict[str, WeightSpec], users: tuple[int, ...]) -> None:
        self.users = users
        self.parameters: Tensors = {name: model.get_parameter(name) for name in weights}
        self.places = [
            (model.get_submodule(path), leaf, name)
            for name, weight in weights.items()
            for path, _, leaf in (alias.rpartition(".") for alias in weight.names)
        ]
        self.current: Tensors = {}
        self.used: dict[int, Tensors] = {}
        """By slot: the weights of its forward pass, for as long as something needs them."""
        self.spare: dict[Hashable, Tensors] = {}
        """By source: weights that forward passes have yet to use."""
        self.sums: dict[int, Tensors] = {}
        """By step: its gradients so far."""
        self.apart: dict[int, Tensors] = {}
        """By slot: gradients that may not join their step's yet."""
        self._gaps: dict[Hashable, Tensor] = {}

    def begin(self) -> None:
        """Outside training, a module may have moved its weights to other memory."""
        self.current = {name: each.data for name, each in self.parameters.items()}

    def squared_gap(self, source: Hashable, version: Tensors) -> Tensor:
        """Between the current weights and `version`, which is the same for all slots of one `source`."""
        if source not in self._gaps:
            self._gaps[source] = squared_distance(list(self.current.values()), [version[name] for name in self.current])
        return self._gaps[source]

    def make_way(self, copy: bool) -> Tensors:
        """Before a step. Return the version that is ending, which keeps its values if it is in use or with `copy`."""
        old = self.current
        self._gaps.clear()
        if copy or any(each is old for each in self.used.values()):
            self.current = {name: each.clone() for name, each in old.items()}
            for name, parameter in self.parameters.items():
                parameter.data = self.current[name]
        return old


class WeightVersion:
    """Stand-ins for the weights of a bundle, with the values of one version."""

    def __init__(self, bundle: ParamGroup, version: Tensors, backlog: WeightGradQueue) -> None:
        self.bundle, self._version = bundle, version
        self._stand_ins = {name: nn.Parameter(each.data) for name, each in version.items()}
        self._sum: Tensors = {}
        for each in self._stand_ins.values():
            backlog.keep_order(each)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        try:
            for module, leaf, name in self.bundle.places:
                module._parameters[leaf] = self._stand_ins[name]
            yield
        finally:
            for module, leaf, name in self.bundle.places:
                module._parameters[leaf] = self.bundle.parameters[name]  # type: ignore[assignment]

    def add_to(self, total: Tensors) -> None:
        """Until `close`, gradients go straight into `total`."""
        if total is not self._sum:
            self._sum = total
            for name, gradient in total.items():
                self._stand_ins[name].grad = gradient

    def close(self) -> None:
        for name, each in self._stand_ins.items():
            if each.data_ptr() != self._version[name].data_ptr() and not torch.equal(each, self._version[name]):
                raise SplitError(
                    f"The model replaces the values of {name} as it runs, and so has no versions. Use alg=sync."
                )
            if each.grad is not None:
                self._sum[name], each.grad = each.grad, None
