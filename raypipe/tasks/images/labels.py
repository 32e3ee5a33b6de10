"""Carrying a chat's labels over to the tokens that the processor makes of it, in which each image is many tokens.

A processor may add a token at the start, and the text beside an image may be tokenized anew. So each stretch of text
between two images is looked up in the processor's tokens, without its edges.
"""

from collections.abc import Sequence

import numpy as np

from raypipe.data.examples import Array
from raypipe.data.labels import IGNORE_INDEX

_EDGE_TOKENS = 3
"""How many tokens beside an image may change when its placeholder is expanded."""


def transfer_labels(ids: Array, labels: Array, placeholder: Sequence[int], expanded_ids: Array) -> Array | None:
    """Return the labels of `expanded_ids`, given those of `ids`. Return None if an answer is not among them."""
    expanded_text = _as_text(expanded_ids)
    expanded_labels = np.full(len(expanded_ids), IGNORE_INDEX)
    stretches = _as_text(ids).split(_as_text(placeholder))
    start = position = 0
    for number, stretch in enumerate(stretches):
        stretch_labels = labels[start : start + len(stretch)]
        start += len(stretch) + len(placeholder)
        labelled = np.flatnonzero(stretch_labels != IGNORE_INDEX)
        first = min(_EDGE_TOKENS if number else 0, *labelled[:1], len(stretch))
        end = max(len(stretch) - _EDGE_TOKENS, *labelled[-1:] + 1, first)

        found = expanded_text.find(stretch[first:end], position)
        if found < 0 and len(labelled):
            return None
        if found >= 0:
            position = found + end - first
            expanded_labels[found:position] = stretch_labels[first:end]
    return expanded_labels


def count_placeholders(ids: Array, placeholder: Sequence[int]) -> int:
    """Return how many images stand among `ids`, which are not expanded."""
    return _as_text(ids).count(_as_text(placeholder))


def _as_text(ids: Array | Sequence[int]) -> str:
    """Return a character for each token, so that the methods of `str` can search."""
    return "".join(map(chr, ids))
