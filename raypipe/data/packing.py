"""Dividing examples among rows, or among micro-batches, so that all are about equally full."""

import heapq

import numpy as np

from raypipe.data.rows import Array


def balance_groups(lengths: Array, count: int) -> list[Array]:
    """The positions in each of `count` groups: each example, longest first, joins the emptiest."""
    loads, groups = [(0, index) for index in range(count)], [list[int]() for _ in range(count)]
    for position in np.argsort(-lengths, kind="stable"):
        load, index = loads[0]
        groups[index].append(position)
        heapq.heapreplace(loads, (load + int(lengths[position]), index))
    return [np.array(sorted(group)) for group in groups if group]


def pack_rows(lengths: Array, width: int) -> list[Array]:
    """The positions in each of a few rows of at most `width`. Equal rows need the least padding."""
    count = max(1, -(-int(lengths.sum()) // width))
    while True:
        rows = balance_groups(lengths, count)
        if count >= len(lengths) or max(lengths[row].sum() for row in rows) <= width:
            return rows
        count += 1
