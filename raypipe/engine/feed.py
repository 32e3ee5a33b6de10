"""A stage's batches, each prepared while the one before it is in use."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from raypipe.data.batching import evaluation_batches, micro_batches
from raypipe.data.rows import Array, Rows
from raypipe.engine.job import Job
from raypipe.optim.rates import learning_rate
from raypipe.plan import Plan
from raypipe.seeds import derive_seed
from raypipe.tasks.base import MicroBatch


@dataclass(frozen=True)
class Batch:
    """The work of one step, or of one round of an evaluation."""

    number: int
    micro_batches: list[MicroBatch]
    seeds: list[int]
    parts: int
    """The number of micro-batches over all replicas."""
    labels: int
    """The count that divides the loss. It is known from the data, so no stage has to ask another."""
    rate: float | None
    """The learning rate, or None when evaluating."""

    @property
    def scale(self) -> float | None:
        return None if self.rate is None else 1 / max(self.labels, 1)


@dataclass(frozen=True)
class Feed:
    """Micro-batch i of a step goes to replica i mod `replicas`, and has the same seed whatever their number."""

    job: Job
    plan: Plan
    replica: int
    labelled: bool

    def training(self, steps: range) -> Iterator[Batch]:
        job = self.job

        def prepare(step: int) -> Batch:
            parts, regroup = self.plan.agg * self.plan.replicas, not job.config.is_asynchronous
            groups = micro_batches(job.order.rows_of(step), job.train.lengths, parts, regroup)
            return self._batch(job.train, step, groups, learning_rate(job.config.optimizer, step, job.steps))

        return _ahead(prepare, steps)

    def evaluation(self, rows: Rows, slots: int) -> Iterator[Batch]:
        groups = evaluation_batches(rows.lengths, self.job.config.batch, self.plan.agg * self.plan.replicas)
        size = slots * self.plan.replicas
        return _ahead(lambda at: self._batch(rows, at, groups[at : at + size], None), range(0, len(groups), size))

    def _batch(self, rows: Rows, number: int, groups: list[Array], rate: float | None) -> Batch:
        own = range(self.replica, len(groups), self.plan.replicas)
        collated = [self.job.task.collate(rows, groups[micro], self.labelled) for micro in own]
        seeds = [derive_seed(self.job.config.seed, number, micro) for micro in own]
        return Batch(number, collated, seeds, len(groups), sum(int(rows.labels[group].sum()) for group in groups), rate)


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
