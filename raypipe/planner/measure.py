"""Timing a model on a stage's device, one unit at a time and on made-up weights, so that it never has to fit."""

import platform
import time
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.engine.job import Job
from raypipe.models.accumulation import accumulate_in_place
from raypipe.models.loading import as_ghost, load_skeleton, replace_parameters
from raypipe.models.logits import LazyLogits, defer_logits
from raypipe.models.outline import leaves, map_leaves
from raypipe.models.units import Call, Units
from raypipe.optim.norm import squared_norm
from raypipe.optim.optimizers import Optimizer
from raypipe.planner.costs import Costs, UnitCost
from raypipe.tasks.cross_entropy import CHUNK_ELEMENTS

_REPEATS = 5
_ENOUGH_SECONDS = 1.0


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    kind = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{kind}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def measure(job: Job, rows: int, length: int, device: torch.device) -> Costs:
    with torch.random.fork_rng(devices=[]):
        units = _Profiler(job, rows, length, device).run()
    return Costs(rows * length, units, _update_seconds(job, device))


class _Profiler:
    def __init__(self, job: Job, rows: int, length: int, device: torch.device) -> None:
        self.job, self.device = job, device
        self.model = load_skeleton(job.model, device)
        accumulate_in_place(self.model)
        defer_logits(self.model, job.graph)
        self.batch = job.task.sample(job.model, rows, length, padded=False).to(device)
        self.costs: list[UnitCost] = []
        self.seen: dict[Any, tuple[UnitCost, Any]] = {}

    def run(self) -> list[UnitCost]:
        self._set_weights(self.job.graph.glue_parameters, self._made_up)
        with torch.no_grad(), Units(self.model).handled_by(self._unit):
            self.model(**self.batch.inputs)
        return self.costs

    def _unit(self, call: Call) -> Any:
        graph, index = self.job.graph, len(self.costs)
        unit = graph.units[index]
        shapes = tuple(each.shape for each in (*call.module.parameters(), *_tensors((call.args, call.kwargs))))
        # Like blocks are measured once, unless they pass hidden state along.
        key = index if graph.bonds else (type(call.module), unit.flops, shapes)
        if key not in self.seen:
            names = unit.parameters - graph.glue_parameters
            self._set_weights(names, self._made_up)
            output = call.run()
            self.seen[key] = self._time(call, output), output
            self._set_weights(names, lambda parameter: as_ghost(parameter, self.device))
        cost, output = self.seen[key]
        self.costs.append(cost)
        return output

    def _time(self, call: Call, output: Any) -> UnitCost:
        timings: list[tuple[float, float, int]] = []
        began = self._now()
        while len(timings) < 2 or (len(timings) < _REPEATS and self._now() - began < _ENOUGH_SECONDS):
            timings.append(self._pass(call))
        forward, backward, kept = (min(column) for column in zip(*timings, strict=True))
        if isinstance(output, LazyLogits):
            return UnitCost(
                forward, backward, int(kept), 4 * min(output.shape.numel(), CHUNK_ELEMENTS[self.device.type]), [0]
            )
        sizes = [leaf.nbytes if isinstance(leaf, Tensor) else 0 for leaf in leaves(output)]
        return UnitCost(forward, backward, int(kept), int(kept) // 2, sizes)

    @torch.enable_grad()
    def _pass(self, call: Call) -> tuple[float, float, int]:
        """The seconds of a forward and of a backward pass, and the bytes kept between them."""
        weights = {each.untyped_storage().data_ptr() for each in call.module.parameters()}
        kept: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        args, kwargs = map_leaves((call.args, call.kwargs), _needing_gradient)
        start = self._now()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = call.forward(*args, **kwargs)
            if isinstance(output, LazyLogits):
                output = self.job.task.loss(output, self.batch.labels, 1.0).objective
        middle = self._now()
        if roots := [each for each in _tensors(output) if each.requires_grad]:
            torch.autograd.backward(roots, [torch.ones_like(each) for each in roots])
        return middle - start, self._now() - middle, sum(size for at, size in kept.items() if at not in weights)

    def _set_weights(self, names: frozenset[str], change: Any) -> None:
        replace_parameters(self.model, {name: self.job.aliases[name] for name in names}, change)

    def _made_up(self, ghost: Tensor) -> Tensor:
        values = torch.empty(ghost.shape, dtype=ghost.dtype, device=self.device)
        if not values.is_floating_point():
            return nn.Parameter(values.zero_(), requires_grad=False)
        return nn.Parameter(values.uniform_(-0.02, 0.02))

    def _now(self) -> float:
        return _now(self.device)


def _update_seconds(job: Job, device: torch.device) -> float:
    weight = nn.Parameter(torch.ones(4096, 1024, device=device))
    weight.grad = gradient = torch.ones_like(weight)
    optimizer, timings = Optimizer({"weight": weight}, job.config.optimizer), []
    for _ in range(3):
        start = _now(device)
        optimizer.step(0.0, squared_norm([gradient], device).sqrt())
        timings.append(_now(device) - start)
    return min(timings) / weight.numel()


def _needing_gradient(_: int, leaf: Any) -> Any:
    return leaf.detach().requires_grad_().clone() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
