"""Running text as blocks of tokens, a piece at a time so that it may be larger than memory."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from raypipe.data.parallel import parallel_map
from raypipe.data.rows import Array
from raypipe.io.text import open_text

_PIECE = 1 << 16
_PIECES_AT_ONCE = 16  # in a single process, the tokenizer spreads these over the cores
_CONTEXT = 64
# Where no token spans the border: before a space between two words, or else after a lone line break.
_BORDERS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\w)"))


def file_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        yield from iter(partial(file.read, _PIECE), "")


def token_blocks(texts: Iterable[Iterable[str]], tokenizer: Any, length: int, workers: int = 1) -> Iterator[Array]:
    """The tokens of `texts`, each of which comes in parts, joined and cut into blocks. The last may be shorter."""
    pieces = (piece for parts in texts for piece in _pieces(parts))
    groups = iter(lambda: list(islice(pieces, _PIECES_AT_ONCE)), [])
    rest = np.empty(0, np.int32)
    for tokens in parallel_map(partial(_tokens, tokenizer), groups, workers):
        rest = np.concatenate([rest, tokens])
        whole = len(rest) - len(rest) % length
        yield from rest[:whole].reshape(-1, length)
        rest = rest[whole:]
    if len(rest):
        yield rest


def _tokens(tokenizer: Any, pieces: list[tuple[str, str]]) -> Array:
    """The tokens that the whole text would give.

    Some tokenizers treat the start of a text specially. So each piece is tokenized behind the end of the one before
    it, and the tokens of that context are dropped.
    """
    texts = [text for context, piece in pieces for text in (context, context + piece)]
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
    pairs = zip(encoded[::2], encoded[1::2], strict=True)
    return np.concatenate([np.array(both[len(context) :], np.int32) for context, both in pairs])


def _pieces(parts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each with the end of the one before it."""
    context, text = "", ""
    for part in parts:
        text += part
        while len(text) > _PIECE:
            border = next((match.end() for each in _BORDERS if (match := each.match(text, 0, _PIECE))), _PIECE)
            yield context, text[:border]
            context, text = text[max(border - _CONTEXT, 0) : border], text[border:]
    if text.strip() or context:
        yield context, text
