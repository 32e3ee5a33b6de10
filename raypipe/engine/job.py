"""What the driver sends to every stage: the settings, the model's description, the task and the examples."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from raypipe.config import Config, ResolvedConfig
from raypipe.data.batching import BatchShape, ExampleOrder, MicroBatcher, SourceShare
from raypipe.data.examples import ExampleTable
from raypipe.io.cache import FileManifest
from raypipe.models.loading import ModelSource
from raypipe.models.weight_specs import DTYPES, for_precision
from raypipe.partition.graph import ModelGraph
from raypipe.schedules.plan import Segment
from raypipe.tasks.base import PipelineTask

PROBE_SHAPE = BatchShape(rows=2, length=8, targets=5)
"""The shape of the dummy micro-batch on which a model is traced and checked before training."""


@dataclass(frozen=True)
class Workload:
    """What is to be trained. It is known before any device is."""

    config: Config
    model: ModelSource
    graph: ModelGraph
    task: PipelineTask
    train: ExampleTable
    """The training examples. When only evaluating, the examples whose shapes the plan is made for."""
    evals: dict[str, ExampleTable]
    """The examples of each evaluation set, by its name."""
    shares: tuple[SourceShare, ...] = ()
    """What an epoch takes from each of the sources that make up `train`. By default, each example once."""
    auto_packed_width: int | None = None
    """The most tokens in a row, if the training examples are packed although `data.pack` is not set."""

    @property
    def files_to_send(self) -> list[FileManifest]:
        """The files that the node of every stage needs."""
        manifests = [table.manifest for table in (self.train, *self.evals.values())]
        if self.model.manifest is not None:
            manifests.insert(0, self.model.manifest)
        if self.model.adapter is not None:
            manifests.append(self.model.adapter.manifest)
        return manifests

    @property
    def order(self) -> ExampleOrder:
        """The order in which the training examples are used."""
        config = self.config
        return ExampleOrder(len(self.train), config.batch, config.data.shuffle, config.seed, self.shares)

    @property
    def steps(self) -> int:
        """The number of optimizer steps in the whole run."""
        if self.config.steps is not None:
            return self.config.steps
        return (self.config.epochs or 1) * self.order.steps_per_epoch

    def get_examples(self, name: str | None) -> ExampleTable:
        """Return the evaluation set `name`, or with None the training set."""
        return self.train if name is None else self.evals[name]

    def make_batcher(self, micro_batch_count: int) -> MicroBatcher:
        """Return what divides each training step into that many micro-batches."""
        return MicroBatcher(self.config, self.train, micro_batch_count, self.auto_packed_width)

    def find_unread_inputs(self, segments: Iterable[Segment]) -> frozenset[str]:
        """Return the task's large inputs of which `segments` need only the shapes."""
        return frozenset(self.task.large_inputs) - self.graph.large_inputs_read(segments)

    def to_job(self, config: ResolvedConfig) -> "Job":
        """Return this workload on the devices that `config` names."""
        graph = replace(self.graph, weights=for_precision(self.graph.weights, config.precision))
        return Job(config, self.model, graph, self.task, self.train, self.evals, self.shares, self.auto_packed_width)


@dataclass(frozen=True)
class Job(Workload):
    """A workload whose devices and precision are decided. With a `Plan`, it is all that a stage needs."""

    config: ResolvedConfig

    @property
    def dtype(self) -> torch.dtype:
        """The type of the arithmetic."""
        return DTYPES[self.config.precision]
