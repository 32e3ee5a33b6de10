"""One stage: its share of the model on its device, and everything that the driver may ask of it."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from raypipe.checkpoint.shards import read_state, write_state
from raypipe.engine.feed import evaluation_rounds, training_batches
from raypipe.engine.job import Job
from raypipe.engine.meter import Meter
from raypipe.engine.passes import Passes
from raypipe.engine.ties import Ties
from raypipe.engine.worker import Waiting, Worker
from raypipe.models.accumulation import accumulate_in_place
from raypipe.models.export import write_shard
from raypipe.models.loading import load_share
from raypipe.models.logits import defer_logits
from raypipe.models.units import Units
from raypipe.optim.optimizers import Optimizer
from raypipe.plan import Plan
from raypipe.results.tables import StageReport
from raypipe.schedules.build import evaluation_program, training_program
from raypipe.transports.base import Transport


class Progress(NamedTuple):
    reports: list[StageReport]
    """The steps finished since the last time of asking."""
    evaluated: int
    """The micro-batches that this stage has scored in the current evaluation."""


class Stage:
    def __init__(self, job: Job, plan: Plan, index: int, device: torch.device, transport: Transport) -> None:
        self.job, self.plan, self.index = job, plan, index
        own = plan.segments_on(index)
        self.has_loss = len(plan.segments) - 1 in own
        names = job.graph.parameters(plan.segments[segment] for segment in own)
        share = {name: group for name, group in job.aliases.items() if name in names}
        self.model, self.new_weights = load_share(job.model, share, device, job.config.seed)
        accumulate_in_place(self.model)
        defer_logits(self.model, job.graph)
        units = Units(self.model)
        self.parameters: dict[str, Tensor] = {name: self.model.get_parameter(name) for name in share}
        self.optimizer = Optimizer(self.parameters, job.config.optimizer)
        self.ties = Ties(plan.ties, index, self.parameters)
        self.meter = Meter(index, device)
        passes = {segment: Passes(units, job.graph, job.task, plan, segment, device) for segment in own}
        self.worker = Worker(index, passes, self.optimizer, self.ties, transport, self.meter, device)
        self._training, self._evaluation = training_program(plan), evaluation_program(plan)

    def train(self, steps: range) -> Waiting:
        self.model.train()
        self.meter.start()
        yield from self.worker.run(self._training, training_batches(self.job, self.plan.agg, steps, self.has_loss))
        self.meter.finish()

    def evaluate(self) -> Waiting:
        """Return this stage's part of the summed loss over the evaluation set."""
        assert self.job.eval is not None
        self.model.eval()
        rounds = evaluation_rounds(self.job, self.job.eval, self.plan.agg, self._evaluation.slots, self.has_loss)
        self.worker.evaluated = 0
        return float((yield from self.worker.run(self._evaluation, rounds)))

    def progress(self) -> Progress:
        """Safe to call from another thread at any time."""
        return Progress(self.meter.collect(), self.worker.evaluated)

    def initialized(self) -> list[str]:
        """The weights that the model's checkpoint lacks, and that were drawn from the seed."""
        return self.new_weights

    def is_finite(self) -> bool:
        return all(bool(each.detach().sum(dtype=torch.float32).isfinite()) for each in self.parameters.values())

    def save(self, folder: Path) -> Path:
        state = self.optimizer.state()
        weights = self._saved_parameters()
        return write_state(folder, self.index, weights | self._saved_buffers(), {name: state[name] for name in weights})

    def restore(self, folder: Path) -> None:
        tensors = self.parameters | self._buffers()
        for name, tensor, state in read_state(folder, tensors):
            tensors[name].detach().copy_(tensor)
            if state:
                self.optimizer.restore(name, state)

    def export(self, folder: Path) -> tuple[Path, dict[str, int]]:
        tensors = {alias: each for name, each in self._saved_parameters().items() for alias in self.job.aliases[name]}
        path = folder / f"stage-{self.index}.safetensors"
        return path, write_shard(self.model, tensors | self._saved_buffers(), path)

    def _saved_parameters(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.parameters.items() if name not in self.ties.borrowed}

    def _buffers(self) -> dict[str, Tensor]:
        persistent = self.model.state_dict(keep_vars=True).keys()
        return {name: each for name, each in self.model.named_buffers(remove_duplicate=False) if name in persistent}

    def _saved_buffers(self) -> dict[str, Tensor]:
        """A buffer is saved by the stage that may update it: the one that runs its unit, else the first."""
        runs_on = {
            unit.module: segment.stage
            for segment in self.plan.segments
            for unit in self.job.graph.units[segment.first : segment.end]
        }

        def saver(name: str) -> int:
            return next((stage for module, stage in runs_on.items() if name.startswith(f"{module}.")), 0)

        return {name: each for name, each in self._buffers().items() if saver(name) == self.index}
