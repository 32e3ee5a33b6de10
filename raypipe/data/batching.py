"""Which examples make up each step, each micro-batch and each packed row.

Everything here is a function of the config and the examples' lengths, so every stage works it out alone and gets the
same answer. Examples are named by their indices in the `ExampleTable`.
"""

import heapq
import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raypipe.config import Config
from raypipe.data.examples import Array, ExampleTable

_MAX_PACKED_WIDTH = 1024  # attention costs the square of the width, so only a longer example makes rows longer


class RowImages(NamedTuple):
    """The images of one row."""

    tokens: int
    """The number of tokens that they become. A vision tower's work grows with it."""
    sizes: tuple[tuple[int, int], ...]
    """The width and the height of each, in pixels."""


class BatchShape(NamedTuple):
    """The size of a micro-batch, padding included."""

    rows: int
    length: int
    """The number of tokens in each row."""
    targets: int
    """The number of positions in each row at which the model's head has work."""
    images: tuple[RowImages, ...] = ()
    """The images of the rows that have any, those with the most tokens first. Any beyond `rows` don't count."""

    @property
    def image_tokens(self) -> int:
        """The number of tokens that stand for images."""
        return sum(row.tokens for row in self.images[: self.rows])

    @property
    def tokens(self) -> int:
        """The number of tokens in all rows."""
        return self.rows * self.length


class SourceShare(NamedTuple):
    """How much an epoch takes from one training source."""

    size: int
    """The number of examples that the source has."""
    per_epoch: int
    """The number that an epoch takes. If that is more than `size`, examples repeat."""

    @staticmethod
    def of(size: int, weight: float) -> "SourceShare":
        """Return the share for `weight` passes over a source. It has at least one example."""
        return SourceShare(size, max(1, round(size * weight)))


@dataclass(frozen=True)
class ExampleOrder:
    """The examples of every step of a run. Steps and epochs count from 1."""

    example_count: int
    """The number of examples in the training set."""
    batch: int
    """The number of examples in a step. The last step of an epoch may have fewer."""
    shuffle: bool
    seed: int
    shares: tuple[SourceShare, ...] = ()
    """The sources, whose examples follow one another in the training set. By default each example is taken once."""

    @property
    def epoch_size(self) -> int:
        """The number of examples in an epoch."""
        return sum(share.per_epoch for share in self.shares) or self.example_count

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in an epoch."""
        return math.ceil(self.epoch_size / self.batch)

    def epoch(self, step: int) -> int:
        """Return the epoch to which a step belongs."""
        return math.ceil(step / self.steps_per_epoch)

    def get_step_indices(self, step: int) -> Array:
        """Return the indices of a step's examples."""
        start = (step - 1) % self.steps_per_epoch * self.batch
        return _list_epoch(self, self.epoch(step))[start : start + self.batch]

    def sample_steps(self, max_steps: int) -> list[Array]:
        """Return the indices of the examples of a few typical steps, which don't depend on the run's seed."""
        epoch = _list_epoch(replace(self, shuffle=False, seed=0), 1)
        return [epoch[positions] for positions in sample_steps(len(epoch), self.batch, max_steps)]


@lru_cache(maxsize=2)
def _list_epoch(order: ExampleOrder, epoch: int) -> Array:
    """Return the indices of an epoch's examples, in order.

    For a part of a pass, the epochs take turns along one seeded order of the source, so they get through all of it.
    """
    pieces = []
    first = 0
    for number, share in enumerate(order.shares or [SourceShare.of(order.example_count, 1)]):
        passes, remainder = divmod(share.per_epoch, share.size)
        pieces.append(first + np.tile(np.arange(share.size), passes))
        if remainder:
            turns = np.random.default_rng([order.seed, 0, 0, number + 1]).permutation(share.size)
            positions = ((epoch - 1) * remainder + np.arange(remainder)) % share.size
            pieces.append(first + np.sort(turns[positions]))
        first += share.size
    indices = np.concatenate(pieces)
    if not order.shuffle:
        return indices
    return indices[np.random.default_rng([order.seed, epoch]).permutation(len(indices))]


def sample_steps(example_count: int, batch: int, max_steps: int) -> list[Array]:
    """Return the indices of the examples of a few typical steps, which don't depend on the run's seed."""
    order = np.random.default_rng(0).permutation(example_count)[: max_steps * batch]
    return np.split(order, range(batch, len(order), batch))


@dataclass(frozen=True)
class MicroBatcher:
    """Divides the examples of a step, or of an evaluation, into micro-batches."""

    config: Config
    examples: ExampleTable
    micro_batch_count: int
    """The number of micro-batches in a step, over all replicas."""
    auto_packed_width: int | None = None
    """The most tokens in a row, if the examples are packed although `data.pack` is not set."""

    def split_step(self, indices: Array) -> list[Array]:
        """Return the indices in each micro-batch of a step. With fewer examples than micro-batches, each has one."""
        # Regrouping would change an asynchronous step, and the reference points of KTO.
        if self.config.is_asynchronous or self.config.task == "kto":
            return np.array_split(indices, min(self.micro_batch_count, len(indices)))
        lengths = self.examples.lengths[indices]
        if self.config.data.pack:
            return [indices[group] for group in balance_groups(lengths, self.micro_batch_count)]
        if self.auto_packed_width:
            groups = order_for_pipeline(balance_groups(lengths, self.micro_batch_count), lengths)
            return [indices[group] for group in groups]
        return group_by_length(indices, self.examples.lengths, self.micro_batch_count)

    def split_evaluation(self, indices: Array | None = None) -> list[Array]:
        """Return the indices in each micro-batch of an evaluation, longest first. By default it has every example."""
        if indices is None:
            indices = np.arange(len(self.examples.lengths))
        order = indices[np.argsort(-self.examples.lengths[indices], kind="stable")]
        size = math.ceil((self.config.eval_batch or self.config.batch) / self.micro_batch_count)
        return [order[start : start + size] for start in range(0, len(order), size)]

    def shape(self, indices: Array) -> BatchShape:
        """Return the shape of the micro-batch that these examples make."""
        lengths = self.examples.lengths[indices]
        targets = self.examples.target_counts[indices]
        if self.auto_packed_width:  # attention takes each example alone, so it costs what rows of even length would
            rows = pack_rows(lengths, self.auto_packed_width)
            tokens = len(rows) * max(int(lengths[row].sum()) for row in rows)
            return BatchShape(len(indices), math.ceil(tokens / len(indices)), math.ceil(targets.mean()))
        if not self.config.data.pack:
            return BatchShape(rows=len(indices), length=int(lengths.max()), targets=int(targets.max()))
        packed_rows = pack_rows(lengths, compute_packed_width(self.config, self.examples))
        return BatchShape(
            rows=len(packed_rows),
            length=max(int(lengths[row].sum()) for row in packed_rows),
            targets=max(int(targets[row].sum()) for row in packed_rows),
        )


def group_by_length(indices: Array, lengths: Array, count: int) -> list[Array]:
    """Divide examples into `count` micro-batches of like length, or into one for each example if there are fewer.

    `lengths` has the length of every example of the table. The largest micro-batch, padding included, is as small as
    it can be.
    """
    indices = indices[np.argsort(-lengths[indices], kind="stable")]
    sorted_lengths = lengths[indices].astype(np.int64)
    count = min(count, len(indices))
    if sorted_lengths[0] == sorted_lengths[-1]:
        return np.array_split(indices, count)

    # Bisect for the lowest limit on a micro-batch's tokens under which `count` of them hold everything.
    low = int(sorted_lengths[0])
    high = low * len(indices)
    while low < high:
        middle = (low + high) // 2
        if len(_fill_greedily(sorted_lengths, middle)) <= count:
            high = middle
        else:
            low = middle + 1

    starts = _fill_greedily(sorted_lengths, low)
    while len(starts) < count:
        starts = sorted([*starts, _find_best_split(sorted_lengths, starts)])
    return np.split(indices, starts[1:])


def _fill_greedily(sorted_lengths: Array, max_tokens: int) -> list[int]:
    """Return where each micro-batch starts if each takes as many examples as fit in `max_tokens`, padding included."""
    starts = []
    start = 0
    while start < len(sorted_lengths):
        starts.append(start)
        start += max_tokens // int(sorted_lengths[start])
    return starts


def _find_best_split(sorted_lengths: Array, starts: list[int]) -> int:
    """Return the new start that most lowers the sum of squared sizes, which rewards both balance and less padding."""
    candidates = np.setdiff1d(np.arange(len(sorted_lengths)), starts)
    borders = np.array([*starts, len(sorted_lengths)])
    next_border = np.searchsorted(borders, candidates)
    start = borders[next_border - 1]
    end = borders[next_border]
    unsplit_tokens = sorted_lengths[start] * (end - start)
    left_tokens = sorted_lengths[start] * (candidates - start)
    right_tokens = sorted_lengths[candidates] * (end - candidates)
    return int(candidates[np.argmax(unsplit_tokens**2 - left_tokens**2 - right_tokens**2)])


def compute_packed_width(config: Config, examples: ExampleTable) -> int:
    """Return the most tokens that a packed row may hold."""
    width = min(config.data.max_length or _MAX_PACKED_WIDTH, _MAX_PACKED_WIDTH)
    return max(examples.max_length, width)


def pack_rows(lengths: Array, width: int) -> list[Array]:
    """Pack examples into a few rows of at most `width` tokens, and return each row's positions in `lengths`.

    The rows are made about equally full, which needs the least padding.
    """
    count = max(1, math.ceil(int(lengths.sum()) / width))
    while True:
        rows = balance_groups(lengths, count)
        if count >= len(lengths) or max(lengths[row].sum() for row in rows) <= width:
            return rows
        count += 1


def order_for_pipeline(groups: list[Array], lengths: Array) -> list[Array]:
    """Return micro-batches with the largest in the middle, so that the pipeline fills and drains on small ones."""
    ascending = sorted(groups, key=lambda group: int(lengths[group].sum()))
    return ascending[1::2] + ascending[::2][::-1]


def balance_groups(lengths: Array, count: int) -> list[Array]:
    """Divide examples into at most `count` groups of about equal total length, as positions in `lengths`.

    Each example, longest first, joins the group that is emptiest so far.
    """
    groups: list[list[int]] = [[] for _ in range(count)]
    heap = [(0, index) for index in range(count)]
    for position in np.argsort(-lengths, kind="stable"):
        tokens, index = heap[0]
        groups[index].append(position)
        heapq.heapreplace(heap, (tokens + int(lengths[position]), index))
    return [np.array(sorted(group)) for group in groups if group]
