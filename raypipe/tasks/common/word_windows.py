"""Tokenizing a row of words, and cutting it into windows that fit the model, with each word labelled in just one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from raypipe.data.examples import Array
from raypipe.errors import ConfigError

NO_POSITION = -1
"""The position of a word that has no token."""
_DEFAULT_OVERLAP_TOKENS = 128


class WordWindow(NamedTuple):
    """A stretch of a row's words, as the model takes it."""

    input_ids: Array
    words: range
    """The words that are labelled here. The window's other words are there as context."""
    positions: Array
    """The position of the first token of each of `words`, or `NO_POSITION`."""


@dataclass(frozen=True)
class WordTokenizer:
    """What has to be added to a tokenizer's pieces of single words, to give the tokens of a text."""

    prefix: list[int]
    """The special tokens before a text."""
    suffix: list[int]
    """The special tokens after it."""
    needs_spaces: bool
    """Whether a word has other tokens after a space than alone."""

    @staticmethod
    def of(tokenizer: Any) -> "WordTokenizer":
        """Find out by trying the tokenizer."""
        first, second, both = tokenizer(["a", "b", "a b"], add_special_tokens=False)["input_ids"]
        framed = tokenizer("a b", return_special_tokens_mask=True)
        start = framed["special_tokens_mask"].index(0) if both else 0
        ids = list(framed["input_ids"])
        return WordTokenizer(ids[:start], ids[start + len(both) :], needs_spaces=first + second != both)

    def tokenize(self, words: Sequence[str], tokenizer: Any) -> list[list[int]]:
        """Return the tokens of each word. A word may have none, as a control character has."""
        if self.needs_spaces:
            words = [f" {word}" if index and word else word for index, word in enumerate(words)]
        encoded = tokenizer(list(words), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def make_windows(self, pieces: list[list[int]], max_length: int | None, overlap: int | None) -> list[WordWindow]:
        """Return windows of whole words that share up to `overlap` tokens. Only a word longer than a window is cut.

        A word that two windows share is labelled in the one where it is further from the edge.
        """
        special_count = len(self.prefix) + len(self.suffix)
        token_count = sum(map(len, pieces))
        room = token_count if max_length is None else max_length - special_count
        if overlap is None:
            overlap = min(_DEFAULT_OVERLAP_TOKENS, max(room, 0) // 3)
        if overlap >= room and token_count > room:
            raise ConfigError(
                f"A row of {max_length} tokens has room for {max(room, 0)} beside the special ones, and windows "
                f"overlap by {overlap}. Raise data.max_length, or lower doc_stride."
            )
        pieces = [word[:room] for word in pieces]
        offsets = np.cumsum([0, *map(len, pieces)])

        windows = []
        start = 0
        first_labelled = 0
        while first_labelled < len(pieces):
            end = int(np.searchsorted(offsets, offsets[start] + room, side="right")) - 1
            next_start = end_of_labelled = end
            if end < len(pieces):
                next_start = int(np.searchsorted(offsets, max(offsets[end] - overlap, offsets[end + 1] - room)))
                end_of_labelled = int(np.searchsorted(offsets, (offsets[next_start] + offsets[end]) / 2))
            words = range(first_labelled, end_of_labelled)
            if words:
                input_ids = np.array([*self.prefix, *chain.from_iterable(pieces[start:end]), *self.suffix], np.int64)
                positions = offsets[words] - offsets[start] + len(self.prefix)
                positions[[not pieces[word] for word in words]] = NO_POSITION
                windows.append(WordWindow(input_ids, words, positions))
                first_labelled = end_of_labelled
            start = next_start
        return windows


def add_prefix_space(tokenizer: Any) -> None:
    """Make a byte-level tokenizer put a space before each text, as transformers asks for words that are split already.

    The exported tokenizer then gives words the tokens that they had in training.
    """
    pre_tokenizer = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
    # In a sequence of steps, as Llama 3 has, the space would go before every piece of a word.
    if pre_tokenizer is not None and type(pre_tokenizer).__name__ == "ByteLevel":
        pre_tokenizer.add_prefix_space = True
        tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
