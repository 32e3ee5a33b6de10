"""A stage's batches, each prepared while the one before it is in use."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from raypipe.data.batching import evaluation_batches, micro_batches
from raypipe.data.rows import Array, Rows
from raypipe.engine.job import Job
from raypipe.optim.rates import learning_rate
from raypipe.seeds import derive_seed
from raypipe.tasks.base import MicroBatch


@dataclass(frozen=True)
class Batch:
    """The work of one step, or of one round of an evaluation."""

    number: int
    micro_batches: list[MicroBatch]
    seeds: list[int]
    labels: int
    """The count that divides the loss. It is known from the data, so no stage has to ask another."""
    rate: float | None
    """The learning rate, or None when evaluating."""

    @property
    def scale(self) -> float | None:
        return None if self.rate is None else 1 / max(self.labels, 1)


def training_batches(job: Job, agg: int, steps: range, labelled: bool) -> Iterator[Batch]:
    def prepare(step: int) -> Batch:
        groups = micro_batches(job.order.rows_of(step), job.train.lengths, agg)
        return _batch(job, job.train, step, groups, labelled, learning_rate(job.config.optimizer, step, job.steps))

    return _ahead(prepare, steps)


def evaluation_rounds(job: Job, rows: Rows, agg: int, slots: int, labelled: bool) -> Iterator[Batch]:
    groups = evaluation_batches(rows.lengths, job.config.batch, agg)

    def prepare(start: int) -> Batch:
        return _batch(job, rows, start, groups[start : start + slots], labelled, None)

    return _ahead(prepare, range(0, len(groups), slots))


def _batch(job: Job, rows: Rows, number: int, groups: list[Array], labelled: bool, rate: float | None) -> Batch:
    collated = [job.task.collate(rows, group, labelled) for group in groups]
    seeds = [derive_seed(job.config.seed, number, micro) for micro in range(len(groups))]
    return Batch(number, collated, seeds, sum(int(rows.labels[group].sum()) for group in groups), rate)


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
