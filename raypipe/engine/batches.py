"""A stage's batches, each prepared while the one before it is in use."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from raypipe.data.batching import MicroBatcher
from raypipe.data.rows import Array, ExampleTable
from raypipe.engine.job import Job
from raypipe.ops.randomness import derive_seed
from raypipe.optim.lr_schedules import learning_rate
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import CollateOptions, MicroBatch


@dataclass(frozen=True)
class Batch:
    """The work of one step, or of one round of an evaluation."""

    number: int
    micro_batches: list[MicroBatch]
    rows: list[Array]
    seeds: list[int]
    parts: int
    """The number of micro-batches over all replicas."""
    label_count: int
    """The count that divides the loss. It is known from the data, so no stage has to ask another."""
    lr: float | None
    """The learning rate, or None when evaluating."""

    @property
    def scale(self) -> float | None:
        return None if self.lr is None else 1 / max(self.label_count, 1)


@dataclass(frozen=True)
class BatchLoader:
    """Micro-batch i of a step goes to replica i mod `replicas`, and has the same seed whatever their number."""

    job: Job
    plan: Plan
    replica: int
    request: CollateOptions

    def training(self, steps: range) -> Iterator[Batch]:
        job, batching = self.job, self._batching(self.job.train)

        def prepare(step: int) -> Batch:
            groups, rate = (
                batching.split_step(job.order.rows_of(step)),
                learning_rate(job.config.optimizer, step, job.steps),
            )
            return self._batch(job.train, step, job.order.epoch(step), groups, rate)

        return _ahead(prepare, steps)

    def evaluation(self, rows: ExampleTable, slots: int) -> Iterator[Batch]:
        groups, size = self._batching(rows).split_evaluation(), slots * self.plan.replicas
        return _ahead(lambda at: self._batch(rows, at, 0, groups[at : at + size], None), range(0, len(groups), size))

    def generation(self, rows: ExampleTable) -> list[Array]:
        return self._batching(rows).split_evaluation()[self.replica :: self.plan.replicas]

    def _batching(self, rows: ExampleTable) -> MicroBatcher:
        return MicroBatcher(self.job.config, rows, self.plan.agg * self.plan.replicas)

    def _batch(self, rows: ExampleTable, number: int, epoch: int, groups: list[Array], rate: float | None) -> Batch:
        own, request = range(self.replica, len(groups), self.plan.replicas), self.request._replace(epoch=epoch)
        collated = [self.job.task.collate(rows, groups[micro], request) for micro in own]
        seeds = [derive_seed(self.job.config.seed, number, micro) for micro in own]
        labels = sum(int(rows.label_counts[group].sum()) for group in groups)
        return Batch(number, collated, [groups[micro] for micro in own], seeds, len(groups), labels, rate)


def _ahead(prepare: Callable[[int], Batch], numbers: Iterable[int]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1, "raypipe-feed") as thread:
        previous = None
        for number in numbers:
            following = thread.submit(prepare, number)
            if previous is not None:
                yield previous.result()
            previous = following
        if previous is not None:
            yield previous.result()
