"""Turning an example's tokens back into text, for the user to read."""

from itertools import pairwise
from typing import Any

import numpy as np

from raypipe.console.marked_text import TextSpan
from raypipe.data.examples import Array
from raypipe.data.labels import IGNORE_INDEX

_CONTEXT_TOKENS = 4


def decode_spans(input_ids: Array, labels: Array | None, tokenizer: Any | None) -> list[TextSpan]:
    """Return the stretches of tokens with and without labels. Where there is a label, it stands for the input."""
    is_learnt = np.zeros(len(input_ids), bool) if labels is None else labels != IGNORE_INDEX
    ids = (input_ids if labels is None else np.where(is_learnt, labels, input_ids)).tolist()
    bounds = [0, *(np.flatnonzero(np.diff(is_learnt)) + 1), len(ids)]
    spans = []
    for start, end in pairwise(bounds):
        spans.append(TextSpan(decode_stretch(ids, start, end, tokenizer), bool(is_learnt[start:end].any())))
    return spans


def decode_stretch(ids: list[int], start: int, end: int, tokenizer: Any | None) -> str:
    """Return the text of `ids[start:end]`, with any space before it, which a token that is decoded first may lose."""
    context_start = max(start - _CONTEXT_TOKENS, 0)
    context = _decode(ids[context_start:start], tokenizer)
    text = _decode(ids[context_start:end], tokenizer)
    return text[len(context) :] if text.startswith(context) else _decode(ids[start:end], tokenizer)


def _decode(ids: list[int], tokenizer: Any | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
