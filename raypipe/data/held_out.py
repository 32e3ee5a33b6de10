"""Which rows of a training source `data.eval_split` holds out. They are chosen before any is tokenized."""

import hashlib
import io
import math
from collections.abc import Iterable, Iterator

import numpy as np

from raypipe.data.examples import Array

_PASSAGES = 8
"""Plain text is held out in about this many runs of lines, so that both sides still read as text."""


def choose_held_out(count: int, fraction: float, seed: int, in_passages: bool = False) -> Array:
    """Return whether each of `count` rows or lines is held out. Of two or more, each side gets at least one."""
    groups = min(count, math.ceil(_PASSAGES / fraction)) if in_passages else count
    is_held_out = np.zeros(groups, bool)
    if count < 2:
        return is_held_out
    held_count = min(max(round(fraction * groups), 1), groups - 1)
    is_held_out[np.random.default_rng([seed, 0, count]).permutation(groups)[:held_count]] = True
    return is_held_out[np.arange(count) * groups // count]


def fingerprint_selection(is_selected: Array) -> str:
    """Return a fingerprint of a choice of rows."""
    return hashlib.sha256(is_selected.tobytes()).hexdigest()


def select_lines(chunks: Iterable[str], is_selected: Iterator[bool]) -> Iterator[str]:
    """Yield the selected lines of a text that comes in chunks. One item of `is_selected` is taken for each line."""
    keeps_line = None
    for chunk in chunks:
        kept = []
        for piece in io.StringIO(chunk, newline="\n"):
            if keeps_line is None:
                keeps_line = next(is_selected)
            if keeps_line:
                kept.append(piece)
            if piece.endswith("\n"):
                keeps_line = None
        if kept:
            yield "".join(kept)


def count_lines(chunks: Iterable[str]) -> int:
    """Return the number of lines in a text that comes in chunks."""
    count = 0
    last_chunk = "\n"
    for last_chunk in chunks:
        count += last_chunk.count("\n")
    return count if last_chunk.endswith("\n") else count + 1
