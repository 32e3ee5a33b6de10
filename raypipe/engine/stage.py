"""One stage: its share of the model on its device, and everything that the driver may ask of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from raypipe.checkpoint.model_files import Shard, write_shard
from raypipe.checkpoint.shards import flattened, read_state, read_weights
from raypipe.checkpoint.store import CheckpointStore, shard_name
from raypipe.checkpoint.writer import Writer, spare_memory
from raypipe.engine.asynchronous import AsynchronousUpdater
from raypipe.engine.batches import BatchLoader
from raypipe.engine.executor import ProgramExecutor
from raypipe.engine.job import Job
from raypipe.engine.passes import SegmentRunner
from raypipe.engine.replicas import ReplicaReducer
from raypipe.engine.step_gate import StepGate
from raypipe.engine.step_meter import StepMeter
from raypipe.engine.synchronous import SynchronousUpdater
from raypipe.engine.tied_weights import TiedWeights
from raypipe.engine.updater import Updater
from raypipe.generation.decoding import PipelinedDecoder
from raypipe.io.storage import Location
from raypipe.models import lora
from raypipe.models.loading import load_stage_weights
from raypipe.models.patches import patch_model
from raypipe.optim.loss_scale import LossScaler
from raypipe.optim.optimizers import StageOptimizer
from raypipe.results.tables import StageReport
from raypipe.schedules.build import evaluation_program, training_program
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import CollateOptions
from raypipe.transports.base import StageCoroutine, Transport
from raypipe.transports.replica_groups import ReplicaGroup


class StageProgress(NamedTuple):
    reports: list[StageReport]
    """The steps finished since the last time of asking."""
    evaluated: int
    """The micro-batches that this stage has scored in the current evaluation."""


class Stage:
    def __init__(
        self,
        job: Job,
        plan: Plan,
        worker: int,
        device: torch.device,
        transport: Transport,
        team: ReplicaGroup | None = None,
    ) -> None:
        self.job, self.plan, config = job, plan, job.config
        self.replica, self.index = divmod(worker, plan.stages)
        own = plan.segments_on(self.index)
        names = job.graph.parameters(plan.segments[segment] for segment in own)
        self.model, self.new_weights = load_stage_weights(job.model, config, job.graph.weights, names, device)
        units, backlog = patch_model(self.model, job.graph, job.task.lazy_logits)

        self.parameters: dict[str, Tensor] = {
            name: self.model.get_parameter(name) for name in job.graph.weights if name in names
        }
        self.trained = {name: each for name, each in self.parameters.items() if each.requires_grad}
        self.optimizer = StageOptimizer(self.trained, config.optimizer)
        self.loss_scale = LossScaler(config.loss_scale, device) if job.dtype is torch.float16 else None
        self.ties = TiedWeights(plan.ties, self.index, self.parameters)
        self.replicas = None if team is None else ReplicaReducer(team, self.replica, self.trained.values(), backlog)
        self.meter = StepMeter(worker, device, config.trace)
        read = job.graph.inputs_read(plan.segments[segment] for segment in own)
        request = CollateOptions(
            labelled=len(plan.segments) - 1 in own, unused_inputs=frozenset(job.task.large_inputs) - read
        )
        self.loader = BatchLoader(job, plan, self.replica, request)
        passes = {
            segment: SegmentRunner(units, job.graph, job.task, plan, segment, device, job.dtype) for segment in own
        }
        self.updater: Updater = (
            AsynchronousUpdater(job, plan, self.index, self.model, self.optimizer, backlog, self.replicas, device)
            if config.is_asynchronous
            else SynchronousUpdater(self.optimizer, self.loss_scale, self.ties, self.replicas, device)
        )
        self.executor = ProgramExecutor(self.index, passes, backlog, self.updater, transport, self.meter, device)
        self._training, self._evaluation = training_program(plan), evaluation_program(plan)
        self.gate, self.writer = StepGate(), Writer()

    def train(self, steps: range) -> StageCoroutine:
        self.model.train()
        self.updater.begin()
        self.meter.start()
        yield from self.executor.run(self._training, self.gate.admit(self.loader.training(steps)))
        self.updater.drain()
        self.meter.finish()

    def evaluate(self, name: str) -> StageCoroutine:
        """Return this stage's part of the `Outcome` on that evaluation set."""
        self.model.eval()
        if self.replicas is not None:
            yield from self.replicas.align(self._buffers().values())
        rounds = self.loader.evaluation(self.job.evals[name], self._evaluation.slots)
        yield from self.executor.run(self._evaluation, rounds)
        return self.executor.outcome()

    def generate(self, name: str, with_cache: bool) -> StageCoroutine:
        """After `evaluate`. Return the new tokens, by row, if this stage chose them."""
        rows = self.job.evals[name]
        generation = PipelinedDecoder(
            self.job, self.plan, self.executor, rows, self.loader.generation(rows), with_cache
        )
        return (yield from generation.run())

    def reset_progress(self) -> None:
        self.executor.evaluated = 0

    def progress(self) -> StageProgress:
        """Safe to call from another thread at any time."""
        return StageProgress(self.meter.collect(), self.executor.evaluated)

    def initialized(self) -> list[str]:
        """The weights that the model's checkpoint lacks, and that were drawn from the seed."""
        return self.new_weights

    def is_finite(self) -> bool:
        weights = all(bool(each.detach().sum(dtype=torch.float32).isfinite()) for each in self.trained.values())
        return weights and not any(each.isnan().any() for each in self._saved_buffers().values())  # masks hold -inf

    def save(self, folder: Location, in_background: bool) -> None:
        """Begin this stage's file. Frozen weights are left out: a resumed run reads them from the model again."""
        if not self.replica:
            state, weights = self.updater.state(), self._own(self.trained)
            others = self._saved_buffers() | (self._scale_state() if self.index == 0 else {})
            tensors = flattened(weights | others, {name: state[name] for name in weights})
            self.writer.start(tensors, folder / shard_name(self.index), self._room() if in_background else 0)

    def altered(self, checkpoints: CheckpointStore, step: int) -> list[str]:
        """This worker's share of checking a checkpoint."""
        return checkpoints.corrupt_files(step, self.replica * self.plan.stages + self.index, self.plan.workers)

    def restore(self, folder: Location) -> None:
        tensors = self.trained | self._buffers() | self._scale_state()
        for name, tensor, state in read_state(folder, tensors):
            tensors[name].detach().copy_(tensor)
            if state:
                self.updater.restore(name, state)

    def adopt(self, folder: Location) -> None:
        """Take a checkpoint's weights alone. Those that it lacks were frozen, and are loaded already."""
        tensors = self.parameters | self._buffers()
        for name, tensor in read_weights(folder, tensors):
            tensors[name].detach().copy_(tensor)

    def export(self, folder: Location) -> Shard:
        """Write this stage's shard of the whole model, with any adapters merged."""
        tensors = {
            alias: each
            for name, each in self._own(self.parameters).items()
            for alias in self.job.graph.weights[name].names
        }
        merged = {} if self.replica else lora.merge_adapters(self.model, tensors | self._saved_buffers())
        saved = self.job.model.as_saved(self.model, merged) if merged else {}
        return write_shard(saved, folder, self.index, self.plan.stages)

    def adapter(self, whole: list[str]) -> dict[str, Tensor]:
        """This stage's part of the adapter file, which also holds the modules `whole`."""
        prefixes, weights = tuple(f"{module}." for module in whole), self.job.graph.weights
        tensors = {alias: each for name, each in self._own(self.parameters).items() for alias in weights[name].names}
        return {
            lora.saved_name(name): each.detach().cpu()
            for name, each in (tensors | self._saved_buffers()).items()
            if not self.replica and (lora.is_adapter(name) or name.startswith(prefixes))
        }

    def _room(self) -> float:
        """For a copy in host memory. All stages may share the host, and half of what is spare stays free."""
        room, caps = spare_memory() / 2 / self.plan.stages, self.job.config.memory
        if caps is None or self.executor.device.type != "cpu" or not self.plan.forecast:
            return room
        return min(room, (caps[self.index] if isinstance(caps, list) else caps) - self.plan.forecast[self.index].memory)

    def _own(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: each for name, each in parameters.items() if name not in self.ties.borrowed}

    def _scale_state(self) -> dict[str, Tensor]:
        return {} if self.loss_scale is None else self.loss_scale.state()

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
