"""The batches that a stage works on: collating them ahead of time, and cutting a stretch of them short."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from raypipe.data.batching import MicroBatcher
from raypipe.data.examples import Array, ExampleTable
from raypipe.engine.job import Job
from raypipe.ops.randomness import derive_seed
from raypipe.optim.lr_schedules import compute_lr
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import CollateOptions, MicroBatch


@dataclass(frozen=True)
class Batch:
    """One replica's part of a training step, or of one round of an evaluation."""

    number: int
    """The step, counted from 1. In an evaluation, the index of the round's first micro-batch."""
    micro_batches: list[MicroBatch]
    example_indices: list[Array]
    """The rows of each micro-batch."""
    seeds: list[int]
    """The seed of each micro-batch."""
    total_micro_batches: int
    """The number of micro-batches over all replicas."""
    label_count: int
    """The number of labels over all replicas. It is known from the data, so no stage has to ask another."""
    lr: float | None
    """The learning rate, or None in an evaluation."""

    @property
    def is_training(self) -> bool:
        """Whether this is an optimizer step, and not a round of an evaluation."""
        return self.lr is not None

    @property
    def loss_weight(self) -> float | None:
        """The factor that turns summed losses into the mean over the step's labels, or None in an evaluation."""
        if self.lr is None:
            return None
        return 1 / max(self.label_count, 1)


@dataclass(frozen=True)
class BatchLoader:
    """Collates the batches of one stage of one replica, each while the one before it is in use.

    Micro-batch i of a step goes to replica i mod `replicas`, and has the same seed however many replicas there are.
    """

    job: Job
    plan: Plan
    replica: int
    collate_options: CollateOptions

    def training_batches(self, steps: range) -> Iterator[Batch]:
        """Yield the batch of each of `steps`."""
        job = self.job
        batcher = job.make_batcher(self.plan.agg * self.plan.replicas)

        def load(step: int) -> Batch:
            index_lists = batcher.split_step(job.order.get_step_indices(step))
            lr = compute_lr(job.config.optimizer, step, job.steps)
            return self._collate(job.train, index_lists, number=step, epoch=job.order.epoch(step), lr=lr)

        return _prefetch(load, steps)

    def evaluation_batches(
        self, examples: ExampleTable, micro_batches: list[Array] | None, micro_batches_per_round: int
    ) -> Iterator[Batch]:
        """Yield a batch for each round of an evaluation on the examples of `micro_batches`, or with None on all."""
        index_lists = micro_batches or self._make_batcher(examples).split_evaluation()
        round_size = micro_batches_per_round * self.plan.replicas

        def load(start: int) -> Batch:
            return self._collate(examples, index_lists[start : start + round_size], number=start, epoch=0, lr=None)

        return _prefetch(load, range(0, len(index_lists), round_size))

    def generation_micro_batches(self, examples: ExampleTable, micro_batches: list[Array] | None) -> list[Array]:
        """Return this replica's share of `micro_batches`, or with None of those of all the examples."""
        index_lists = micro_batches or self._make_batcher(examples).split_evaluation()
        return index_lists[self.replica :: self.plan.replicas]

    def _make_batcher(self, examples: ExampleTable) -> MicroBatcher:
        return MicroBatcher(self.job.config, examples, self.plan.agg * self.plan.replicas)

    def _collate(
        self, examples: ExampleTable, index_lists: list[Array], number: int, epoch: int, lr: float | None
    ) -> Batch:
        """Collate this replica's micro-batches. `index_lists` holds the row indices of those of all replicas."""
        options = self.collate_options._replace(epoch=epoch)
        if lr is not None:
            options = options._replace(packed_width=self.job.auto_packed_width)
        micro_batches = []
        seeds = []
        for micro in range(self.replica, len(index_lists), self.plan.replicas):
            micro_batches.append(self.job.task.collate(examples, index_lists[micro], options))
            seeds.append(derive_seed(self.job.config.seed, number, micro))
        return Batch(
            number=number,
            micro_batches=micro_batches,
            example_indices=index_lists[self.replica :: self.plan.replicas],
            seeds=seeds,
            total_micro_batches=len(index_lists),
            label_count=sum(int(examples.label_counts[indices].sum()) for indices in index_lists),
            lr=lr,
        )


def _prefetch(load: Callable[[int], Batch], numbers: Iterable[int]) -> Iterator[Batch]:
    """Yield `load(number)` for each of `numbers`, while a background thread loads the next."""
    with ThreadPoolExecutor(1, "raypipe-prefetch") as thread:
        previous = None
        for number in numbers:
            following = thread.submit(load, number)
            if previous is not None:
                yield previous.result()
            previous = following
        if previous is not None:
            yield previous.result()


class StepGate:
    """Lets the driver end a stretch early, at a step on which all stages agree.

    The driver first calls `hold` on every stage. It then calls `release` with the latest step that any stage has begun.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_held = False
        self._latest_begun = 0
        self._last_allowed_step = math.inf

    def admit(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield `batches` up to the last step that is allowed, pausing for as long as the gate is held."""
        for batch in batches:
            with self._changed:
                self._changed.wait_for(lambda: not self._is_held)
                if batch.number > self._last_allowed_step:
                    return
                self._latest_begun = batch.number
            yield batch

    def hold(self) -> int:
        """Let no further step begin, and return the latest step that has begun."""
        with self._changed:
            self._is_held = True
            return self._latest_begun

    def release(self, last_step: float) -> None:
        """Let steps begin again, up to and including `last_step`."""
        with self._changed:
            self._is_held = False
            self._last_allowed_step = last_step
            self._changed.notify_all()
