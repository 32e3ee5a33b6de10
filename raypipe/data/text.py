"""Running text as blocks of tokens. It is tokenized a piece at a time, so it may be larger than memory."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raypipe.data.examples import Array
from raypipe.data.parallel import parallel_map
from raypipe.io.text import open_text

_PIECE_CHARACTERS = 1 << 16
_PIECES_PER_CALL = 16  # in a single process, the tokenizer spreads these over the cores
_CONTEXT_CHARACTERS = 64
# Where no token spans a cut: before a space between two words, or else after a lone line break.
_TEXT_UP_TO_SAFE_CUT = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\w)"))


class _TextPiece(NamedTuple):
    """As much of a text as is tokenized at once."""

    context: str
    """The end of the piece before it."""
    text: str


def read_text_chunks(path: Path, encoding: str | None = None, remarks: list[str] | None = None) -> Iterator[str]:
    """Yield the text of a file in chunks. The arguments are those of `open_text`."""
    with open_text(path, encoding, remarks) as file:
        while chunk := file.read(_PIECE_CHARACTERS):
            yield chunk


def tokenize_into_blocks(
    texts: Iterable[Iterable[str]], tokenizer: Any, length: int, processes: int = 1
) -> Iterator[Array]:
    """Tokenize `texts`, each given in chunks, and yield their joined tokens in blocks of `length`.

    The last block may be shorter.
    """
    leftover = np.empty(0, np.int32)
    for new_tokens in parallel_map(partial(_tokenize_pieces, tokenizer), _batch_pieces(texts), processes):
        tokens = np.concatenate([leftover, new_tokens])
        end_of_full_blocks = len(tokens) - len(tokens) % length
        yield from tokens[:end_of_full_blocks].reshape(-1, length)
        leftover = tokens[end_of_full_blocks:]
    if len(leftover):
        yield leftover


def count_tokens(text: str, tokenizer: Any) -> int:
    """Return the number of tokens in `text`, without special ones around it, in little memory."""
    chunks = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
    return sum(len(_tokenize_pieces(tokenizer, [piece])) for piece in _cut_into_pieces(chunks))


def _batch_pieces(texts: Iterable[Iterable[str]]) -> Iterator[list[_TextPiece]]:
    """Yield the pieces of all texts, in lists for one call of the tokenizer."""
    pieces = chain.from_iterable(map(_cut_into_pieces, texts))
    while batch := list(islice(pieces, _PIECES_PER_CALL)):
        yield batch


def _cut_into_pieces(chunks: Iterable[str]) -> Iterator[_TextPiece]:
    """Yield the pieces of one text. A text that is all white space and fits in one piece gives none."""
    context = ""
    text = ""
    for chunk in chunks:
        text += chunk
        while len(text) > _PIECE_CHARACTERS:
            cut = _find_cut(text)
            yield _TextPiece(context, text[:cut])
            context = text[max(cut - _CONTEXT_CHARACTERS, 0) : cut]
            text = text[cut:]
    if text.strip() or context:
        yield _TextPiece(context, text)


def _find_cut(text: str) -> int:
    """Return where the first piece of a text ends: as late as possible, and between two tokens if it can be."""
    for pattern in _TEXT_UP_TO_SAFE_CUT:
        if match := pattern.match(text, 0, _PIECE_CHARACTERS):
            return match.end()
    return _PIECE_CHARACTERS


def _tokenize_pieces(tokenizer: Any, pieces: list[_TextPiece]) -> Array:
    """Return the tokens that these pieces would get as a part of the whole text.

    Some tokenizers treat the start of a text specially. So each piece is tokenized behind its context, and the tokens
    of the context are dropped.
    """
    texts = []
    for piece in pieces:
        texts += [piece.context, piece.context + piece.text]
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
    tokens = []
    for context_ids, all_ids in zip(encoded[::2], encoded[1::2], strict=True):
        tokens.append(np.array(all_ids[len(context_ids) :], np.int32))
    return np.concatenate(tokens)
