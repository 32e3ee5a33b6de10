"""Everything that a stage needs to know about a run."""

from dataclasses import dataclass

from raypipe.config import Config
from raypipe.data.batching import Order
from raypipe.data.rows import Rows
from raypipe.models.graph import ModelGraph
from raypipe.models.loading import Aliases
from raypipe.models.source import ModelSource
from raypipe.tasks import TASKS
from raypipe.tasks.base import Task


@dataclass(frozen=True)
class Job:
    config: Config
    model: ModelSource
    graph: ModelGraph
    aliases: Aliases
    train: Rows
    eval: Rows | None

    @property
    def task(self) -> Task:
        return TASKS[self.config.task]

    @property
    def order(self) -> Order:
        return Order(len(self.train), self.config.batch, self.config.data.shuffle, self.config.seed)

    @property
    def steps(self) -> int:
        if self.config.steps is not None:
            return self.config.steps
        return (self.config.epochs or 1) * self.order.steps_per_epoch
