"""Everything that a stage needs to know about a run."""

from dataclasses import dataclass

import torch

from raypipe.config import Config
from raypipe.data.batching import BatchShape, RowOrder
from raypipe.data.rows import ExampleTable
from raypipe.io.manifest import FileManifest
from raypipe.models.source import ModelSource
from raypipe.models.trainable import DTYPES
from raypipe.partition.graph import ModelGraph
from raypipe.tasks.base import PipelineTask

PROBE_SHAPE = BatchShape(rows=2, length=8, targets=5)
"""The micro-batch of trial runs."""


@dataclass(frozen=True)
class Job:
    config: Config
    model: ModelSource
    graph: ModelGraph
    task: PipelineTask
    train: ExampleTable
    """In a job that only evaluates, the rows that it is planned for."""
    evals: dict[str, ExampleTable]

    @property
    def dtype(self) -> torch.dtype:
        """That of the arithmetic."""
        return DTYPES[self.config.precision or "fp32"]

    @property
    def manifest(self) -> list[FileManifest]:
        """The files that every stage's node needs."""
        return list(
            filter(None, [self.model.manifest, *(rows.manifest for rows in (self.train, *self.evals.values()))])
        )

    @property
    def order(self) -> RowOrder:
        return RowOrder(len(self.train), self.config.batch, self.config.data.shuffle, self.config.seed)

    @property
    def steps(self) -> int:
        if self.config.steps is not None:
            return self.config.steps
        return (self.config.epochs or 1) * self.order.steps_per_epoch
