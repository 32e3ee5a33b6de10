"""Shortening a long text before it is tokenized, so that memory follows the tokens that are kept.

A tokenizer takes about 300 bytes for each character that it is given, even if it is told to truncate. To truncate a
pair, it takes memory for the product of their lengths.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from raypipe.data.text import count_tokens

_MIN_CHARACTERS = 2048
_USUAL_MAX_CHARACTERS_PER_TOKEN = 8
_WORD_BREAK = re.compile(r"\S\s")


class ShortenedText(NamedTuple):
    """As much of a text as truncation needs."""

    text: str
    omitted_tokens: int = 0
    """How many more tokens the whole text has."""


def shorten_text(text: str, tokenizer: Any, max_tokens: int | None, side: str = "right") -> ShortenedText:
    """Return a start of `text` that has over `max_tokens` tokens, the first `max_tokens` of them the whole text's.

    A text that is cheap to tokenize, or that may not have more tokens than that, is returned whole. With `side="left"`
    the end is kept in place of the start.
    """
    if not max_tokens:
        return ShortenedText(text)
    characters = max(_MIN_CHARACTERS, _USUAL_MAX_CHARACTERS_PER_TOKEN * max_tokens)
    while 2 * characters < len(text):
        # A cut changes the tokens near it. Those that two cuts far apart agree on don't depend on the cut.
        short_ids = _tokenize(_cut(text, characters, side), tokenizer)
        characters *= 2
        part = _cut(text, characters, side)
        if side == "left" and not _WORD_BREAK.search(part, 0, characters // 2):
            continue  # a word is split from its start, however far back that is
        ids = _tokenize(part, tokenizer)
        if len(short_ids) > max_tokens and _cut(short_ids, max_tokens + 1, side) == _cut(ids, max_tokens + 1, side):
            return ShortenedText(part, max(count_tokens(text, tokenizer) - len(ids), 0))
    return ShortenedText(text)


def shorten_texts(texts: Sequence[str], tokenizer: Any, max_tokens: int | None) -> list[ShortenedText]:
    """Shorten one text or a pair, such that the tokenizer's own truncation gives the same tokens as before."""
    side = tokenizer.truncation_side
    shortened = [shorten_text(text, tokenizer, max_tokens, side) for text in texts]
    if len(texts) == 1 or not max_tokens or not any(text.omitted_tokens for text in shortened):
        return shortened

    # Of a pair, the longer text gets the odd token, so it must stay the longer one.
    lengths = [len(_tokenize(text.text, tokenizer)) for text in shortened]
    first_total, second_total = (length + text.omitted_tokens for length, text in zip(lengths, shortened, strict=True))
    longer, shorter = (0, 1) if first_total > second_total else (1, 0)
    if lengths[longer] <= lengths[shorter]:
        shortened[longer] = shorten_text(texts[longer], tokenizer, lengths[shorter], side)
    return shortened


def _cut(items: Any, length: int, side: str) -> Any:
    return items[-length:] if side == "left" else items[:length]


def _tokenize(text: str, tokenizer: Any) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"])
