"""Several versions of the same weights, for asynchronous training.

No pass runs on the optimizer's own parameters. It runs on a `WeightVersion`: fresh `nn.Parameter` objects that share
the memory of one version of the weights, and are put into the model for the duration of the pass.

Versions are copied on write. An optimizer step changes the current weights in place, unless a micro-batch in flight
still needs them. In that case the optimizer moves on to a copy, and the old version lives until its last backward pass.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from raypipe.errors import SplitError
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.optim.numerics import squared_distance
from raypipe.partition.graph import WeightSpec

NamedTensors = dict[str, Tensor]
"""Weights or gradients, by parameter name."""


class ParamGroup:
    """The trained weights that are used by the same `segments`, with their versions and their gradients.

    Only tied weights are used by more than one segment. The first of the segments owns the group: its depth decides
    how stale the weights are, and it steps them.
    """

    def __init__(self, model: nn.Module, specs: dict[str, WeightSpec], segments: tuple[int, ...]) -> None:
        self.segments = segments
        self.owner = segments[0]
        self.is_tied = len(segments) > 1
        self.parameters: NamedTensors = {name: model.get_parameter(name) for name in specs}
        """The optimizer's own parameters."""
        self.locations: list[tuple[nn.Module, str, str]] = []
        """Every place where the model holds one of them, as (module, attribute, parameter name)."""
        for name, spec in specs.items():
            for alias in spec.names:
                module_path, _, attribute = alias.rpartition(".")
                self.locations.append((model.get_submodule(module_path), attribute, name))

        self.current_weights: NamedTensors = {}
        """The newest version, which shares its memory with `parameters`."""
        self.stashed_weights: dict[int, NamedTensors] = {}
        """The weights that each slot's forward pass used, for as long as something needs them."""
        self.upcoming_weights: dict[Hashable, NamedTensors] = {}
        """Predicted or delayed weights that forward passes have yet to use, by the algorithm's `weights_key`."""
        self.step_grads: dict[int, NamedTensors] = {}
        """The gradients that each step has accumulated so far."""
        self.slot_grads: dict[int, NamedTensors] = {}
        """The gradients of single slots that may not be added to those of their step yet."""
        self._squared_gaps: dict[Hashable, Tensor] = {}

    def refresh_current_weights(self) -> None:
        """Take the parameters' memory as the current version. Outside training, a module may have replaced it."""
        self.current_weights = {name: parameter.data for name, parameter in self.parameters.items()}

    def compute_squared_gap(self, weights_key: Hashable, weights: NamedTensors) -> Tensor:
        """Return the squared distance from `weights` to the current ones. It is cached by key until the next step."""
        if weights_key not in self._squared_gaps:
            current = list(self.current_weights.values())
            other = [weights[name] for name in self.current_weights]
            self._squared_gaps[weights_key] = squared_distance(current, other)
        return self._squared_gaps[weights_key]

    def prepare_for_step(self, keep_old_weights: bool) -> NamedTensors:
        """Make it safe for the optimizer to write to the parameters, and return the version that is ending.

        That version keeps its values if it is stashed, or with `keep_old_weights`. Otherwise the step overwrites it.
        """
        old_weights = self.current_weights
        self._squared_gaps.clear()
        if keep_old_weights or any(stashed is old_weights for stashed in self.stashed_weights.values()):
            self.current_weights = {name: weight.clone() for name, weight in old_weights.items()}
            for name, parameter in self.parameters.items():
                parameter.data = self.current_weights[name]
        return old_weights


class WeightVersion:
    """One version of a group's weights, as parameters on which one micro-batch runs through one segment."""

    def __init__(self, group: ParamGroup, weights: NamedTensors, grad_queue: WeightGradQueue) -> None:
        self.group = group
        self._weights = weights
        self._parameters = {name: nn.Parameter(weight.data) for name, weight in weights.items()}
        self._accumulator: NamedTensors = {}
        for parameter in self._parameters.values():
            grad_queue.keep_order(parameter)

    @contextmanager
    def swap_into_model(self) -> Iterator[None]:
        """Put these parameters in place of the optimizer's, for the duration of a pass."""
        try:
            for module, attribute, name in self.group.locations:
                module._parameters[attribute] = self._parameters[name]
            yield
        finally:
            for module, attribute, name in self.group.locations:
                module._parameters[attribute] = self.group.parameters[name]  # type: ignore[assignment]

    def accumulate_grads_into(self, accumulator: NamedTensors) -> None:
        """Add this version's gradients in place to those in `accumulator`, from now until `close`."""
        if accumulator is not self._accumulator:
            self._accumulator = accumulator
            for name, gradient in accumulator.items():
                self._parameters[name].grad = gradient

    def close(self) -> None:
        """Leave all gradients in the accumulator, and check that the model has not replaced a weight's values."""
        for name, parameter in self._parameters.items():
            weight = self._weights[name]
            if parameter.data_ptr() != weight.data_ptr() and not torch.equal(parameter, weight):
                raise SplitError(
                    f"The model replaces the values of {name} as it runs, and so has no versions. Use alg=sync."
                )
            if parameter.grad is not None:
                self._accumulator[name] = parameter.grad
                parameter.grad = None
