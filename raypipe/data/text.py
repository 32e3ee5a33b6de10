"""Plain text as blocks of tokens, read a piece at a time so that a file may be larger than memory."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raypipe.decoding import open_text

_PIECE = 1 << 16
_PIECES_AT_ONCE = 32  # the tokenizer spreads these over the cores
_CONTEXT = 64
# Where no token spans the border: before a space between two words, or else after a lone line break.
_BORDERS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\w)"))


def token_blocks(files: Iterable[Path], tokenizer: Any, length: int) -> Iterator[NDArray[np.int64]]:
    """The files' tokens, joined and cut into blocks of `length`. The last block may be shorter."""
    rest = np.empty(0, np.int64)
    for path in files:
        for tokens in _tokens(path, tokenizer):
            rest = np.concatenate([rest, np.array(tokens, np.int64)])
            whole = len(rest) - len(rest) % length
            yield from rest[:whole].reshape(-1, length)
            rest = rest[whole:]
    if len(rest):
        yield rest


def _tokens(path: Path, tokenizer: Any) -> Iterator[list[int]]:
    """The tokens that the whole text would give.

    Some tokenizers treat the start of a text specially. So each piece is tokenized behind the end of the one before
    it, and the tokens of that context are dropped.
    """
    pieces, context = _pieces(path), ""
    while group := list(islice(pieces, _PIECES_AT_ONCE)):
        contexts = [context, *(piece[-_CONTEXT:] for piece in group)]
        context = contexts.pop()
        texts = contexts + [before + piece for before, piece in zip(contexts, group, strict=True)]
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for before, both in zip(encoded[: len(group)], encoded[len(group) :], strict=True):
            yield both[len(before) :]


def _pieces(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        text = file.read(_PIECE)
        blank = True
        while more := file.read(_PIECE):
            border = next((match.end() for pattern in _BORDERS if (match := pattern.match(text))), len(text))
            yield text[:border]
            text, blank = text[border:] + more, False
        if text.strip() or not blank:
            yield text
