"""Which rows make up each step and each micro-batch. Every stage works this out alone, and gets the same answer."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raypipe.config import Config
from raypipe.data.packing import balance_groups, pack_rows
from raypipe.data.rows import Array, ExampleTable

_PACKED_WIDTH = 1024  # attention takes the square of this, so only a longer example makes rows longer


class BatchShape(NamedTuple):
    """Of a micro-batch."""

    rows: int
    length: int
    targets: int
    """In each row, the positions at which the model's head has work."""

    @property
    def tokens(self) -> int:
        return self.rows * self.length


@dataclass(frozen=True)
class RowOrder:
    """The rows of every step of a run. Steps and epochs count from 1."""

    rows: int
    batch: int
    shuffle: bool
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch)

    def epoch(self, step: int) -> int:
        return -(-step // self.steps_per_epoch)

    def rows_of(self, step: int) -> Array:
        start = (step - 1) % self.steps_per_epoch * self.batch
        if not self.shuffle:
            return np.arange(start, min(start + self.batch, self.rows))
        return _permutation(self.rows, self.seed, self.epoch(step))[start : start + self.batch]


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def sampled_steps(rows: int, batch: int, most: int) -> list[Array]:
    """Steps like a run's, and the same whatever its seed."""
    order = np.random.default_rng(0).permutation(rows)[: most * batch]
    return np.split(order, range(batch, len(order), batch))


def micro_batches(rows: Array, lengths: Array, agg: int, regroup: bool = True) -> list[Array]:
    """Divide a step's rows into `agg` micro-batches, or one for each row if there are fewer.

    With `regroup`, rows of like length go together, and the largest micro-batch, padding included, is as small as it
    can be. Without it they keep their order.
    """
    if not regroup:
        return np.array_split(rows, min(agg, len(rows)))
    rows = rows[np.argsort(-lengths[rows], kind="stable")]
    widths, count = lengths[rows].astype(np.int64), min(agg, len(rows))
    if widths[0] == widths[-1]:
        return np.array_split(rows, count)
    low, high = int(widths[0]), int(widths[0]) * len(rows)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(_starts(widths, middle)) <= count else (middle + 1, high)
    starts = _starts(widths, low)
    while len(starts) < count:
        starts = sorted([*starts, _best_split(widths, starts)])
    return np.split(rows, starts[1:])


def _starts(widths: Array, limit: int) -> list[int]:
    """Where each micro-batch starts if each takes as many rows as fit in `limit` tokens."""
    starts = [0]
    while (following := starts[-1] + limit // int(widths[starts[-1]])) < len(widths):
        starts.append(following)
    return starts


def _best_split(widths: Array, starts: list[int]) -> int:
    """The new start that most lowers the sum of squared sizes, which rewards both balance and less padding."""
    at = np.setdiff1d(np.arange(len(widths)), starts)
    borders = np.array([*starts, len(widths)])
    after = np.searchsorted(borders, at)
    first, end = borders[after - 1], borders[after]
    whole, left, right = widths[first] * (end - first), widths[first] * (at - first), widths[at] * (end - at)
    return int(at[np.argmax(whole**2 - left**2 - right**2)])


def packed_width(config: Config, rows: ExampleTable) -> int:
    return max(rows.longest, min(config.data.max_length or _PACKED_WIDTH, _PACKED_WIDTH))


@dataclass(frozen=True)
class MicroBatcher:
    """How the examples of a step, or of an evaluation, fall into `parts` micro-batches."""

    config: Config
    rows: ExampleTable
    parts: int

    def split_step(self, indices: Array) -> list[Array]:
        regroup, lengths = not self.config.is_asynchronous, self.rows.lengths
        if regroup and self.config.data.pack:
            return [indices[each] for each in balance_groups(lengths[indices], self.parts)]
        return micro_batches(indices, lengths, self.parts, regroup)

    def split_evaluation(self) -> list[Array]:
        """Every example once, longest first."""
        order = np.argsort(-self.rows.lengths, kind="stable")
        size = -(-(self.config.eval_batch or self.config.batch) // self.parts)
        return [order[start : start + size] for start in range(0, len(order), size)]

    def shape(self, indices: Array) -> BatchShape:
        lengths, targets = self.rows.lengths[indices], self.rows.target_counts[indices]
        if not self.config.data.pack:
            return BatchShape(len(indices), int(lengths.max()), int(targets.max()))
        lines = pack_rows(lengths, packed_width(self.config, self.rows))
        return BatchShape(len(lines), *(max(int(each[line].sum()) for line in lines) for each in (lengths, targets)))
