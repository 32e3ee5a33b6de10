"""Going through a model one unit at a time, on made-up weights, so that it never has to fit."""

from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from raypipe.data.batching import BatchShape
from raypipe.engine.job import Job
from raypipe.engine.passes import autocast
from raypipe.models.loading import as_ghost, load_skeleton, set_weights
from raypipe.models.patches import patch_model
from raypipe.ops.lazy_logits import LazyLogits
from raypipe.ops.randomness import FixedLayerDrop, isolated_rng
from raypipe.partition.block_halves import diverted
from raypipe.partition.graph import WeightSpec
from raypipe.partition.output_specs import leaves, map_leaves
from raypipe.partition.shape_only import virtual_zeros
from raypipe.partition.units import UnitCall

T = TypeVar("T")

Trial = Callable[[bool], Iterator[None]]
"""Runs a unit, with a split or a whole backward pass. It yields when ready, and after each of the three phases."""


class Walk(Generic[T]):
    """`examine(trial, output)` is called once for each distinct unit. Like blocks share its result."""

    def __init__(
        self,
        job: Job,
        shape: BatchShape,
        device: torch.device,
        examine: Callable[[Trial, Any], T],
        hollow: bool = False,
        pooled: Container[int] = (),
    ) -> None:
        self.job, self.device, self.examine, self.hollow, self.pooled = job, device, examine, hollow, pooled
        self.model, _ = load_skeleton(job.model, job.config, device)
        self.units, self.backlog = patch_model(self.model, job.graph, job.task.lazy_logits)
        self.batch = job.task.dummy_batch(shape, padded=job.train.is_ragged).to(device)
        self.results: list[T] = []
        self.seen: dict[Any, tuple[list[T], Any]] = {}

    def run(self) -> list[T]:
        draws = FixedLayerDrop(keep=True) if self.job.graph.drops_layers else torch.enable_grad()
        with isolated_rng(), torch.enable_grad(), draws, autocast(self.device, self.job.dtype):
            self._set(self.job.graph.glue_parameters, self._made_up)
            with self.units.handled_by(self._unit):
                self.units.call_model(self.batch.inputs)
        return self.results

    def _unit(self, call: UnitCall) -> Any:
        graph, index = self.job.graph, len(self.results)
        span = range(index, index + 1 + bool(graph.units[index].ends_with))
        units, pooled = [graph.units[each] for each in span], [each in self.pooled for each in span]
        names = {name for unit in units for name in unit.parameters}
        weights = sorted((graph.weights[name][1:] for name in names), key=str)
        inputs = [(each.shape, each.requires_grad) for each in _tensors((call.args, call.kwargs))]
        likeness = type(call.module), [unit.flops for unit in units], pooled, weights, inputs
        # Units that pass hidden state along all have to run.
        key = index if {index, span.stop} & graph.forbidden_cuts else repr(likeness)
        if key not in self.seen:
            self._set(names - graph.glue_parameters, self._made_up)
            with torch.no_grad():
                output = call._replace(args=map_leaves(call.args, _fresh)).run()
            parts = _halves(call, units[0].ends_with, output) if units[0].ends_with else [(call, output)]
            trials = zip(parts, pooled, strict=True)
            self.seen[key] = (
                [self.examine(partial(self._trial, part, is_pooled), given) for (part, given), is_pooled in trials],
                output,
            )
            if span.stop < len(graph.units):  # or lazy logits may still want them
                self._set(names - graph.glue_parameters, lambda _, weight: as_ghost(weight, self.device))
        results, output = self.seen[key]
        self.results += results
        passed = {id(each) for each in _tensors((call.args, call.kwargs))}

        def onward(_: int, leaf: Any) -> Any:
            if type(leaf) is not Tensor or not leaf.is_floating_point() or id(leaf) in passed:
                return leaf
            return leaf.detach().requires_grad_(span[-1] in graph.units_needing_grad).clone()

        return map_leaves(output, onward)

    def _trial(self, call: UnitCall, is_pooled: bool, split: bool) -> Iterator[None]:
        args, kwargs = map_leaves((call.args, call.kwargs), _fresh)
        with self.backlog.deferring("trial" if split else None):
            yield
            output = call.forward(*args, **kwargs)
            if isinstance(output, LazyLogits):
                scale = 1.0 if self.job.graph.units_needing_grad else None
                output = self.job.task.loss((output, None), self.batch.labels, scale).objective
            yield
            with torch.autocast(self.device.type, enabled=False):
                if roots := [each for each in _tensors(output) if each.requires_grad]:
                    # Hidden state may lead back into an earlier unit's graph.
                    torch.autograd.backward(
                        roots,
                        [_gradient(each, is_pooled) for each in roots],
                        retain_graph=bool(self.job.graph.forbidden_cuts),
                    )
                del output, roots, args, kwargs
                yield
                self.backlog.flush("trial")
        yield

    def _set(self, names: Iterable[str], make: Callable[[str, WeightSpec], Tensor]) -> None:
        set_weights(self.model, {name: self.job.graph.weights[name] for name in sorted(names)}, make)

    def _made_up(self, _: str, weight: WeightSpec) -> Tensor:
        if self.hollow or not weight.dtype.is_floating_point:
            parameter = nn.Parameter(virtual_zeros(weight.shape, weight.dtype).to(self.device), weight.trained)
        else:
            values = torch.empty(weight.shape, dtype=weight.dtype, device=self.device)
            parameter = nn.Parameter(values.uniform_(-0.02, 0.02), weight.trained)
        if self.hollow and weight.trained:
            parameter.grad = virtual_zeros(weight.shape, weight.dtype)
        return parameter


def _halves(block: UnitCall, child: str, output: Any) -> list[tuple[UnitCall, Any]]:
    """Each half as a call of its own, with its output."""
    found: list[tuple[UnitCall, Any]] = []

    def note(call: UnitCall) -> Any:
        found.append((call, call.run()))
        return found[0][1]

    def rest(given: Any, *args: Any, **kwargs: Any) -> Any:
        with diverted(block.module, child, lambda _: given):
            return block.forward(*args, **kwargs)

    with diverted(block.module, child, note):
        block._replace(args=map_leaves(block.args, _fresh)).run()
    return [found[0], (block._replace(forward=rest, args=(found[0][1], *block.args)), output)]


def _gradient(output: Tensor, is_pooled: bool) -> Tensor:
    gradient = torch.ones_like(output)
    if is_pooled and gradient.ndim == 3:
        gradient[:, 1:] = 0
    return gradient


def _fresh(_: int, leaf: Any) -> Any:
    if not isinstance(leaf, Tensor) or not leaf.is_floating_point():
        return leaf
    return leaf.detach().requires_grad_(leaf.requires_grad).clone()


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]
