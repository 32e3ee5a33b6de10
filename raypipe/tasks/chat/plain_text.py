"""Tokenizing a text, or a prompt with its completion, that does not go through the chat template."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.long_texts import shorten_text
from raypipe.data.notes import Note, NoteCounts
from raypipe.data.text import count_tokens
from raypipe.tasks.chat.encoding import EncodedDialogue
from raypipe.tasks.chat.layouts import PlainCompletion
from raypipe.tasks.common.language_model import find_special_affixes

_TIGHT_BORDER = re.compile(r"[\w.?!]\w", re.ASCII)
_OWN_MARKERS = Note("Added no second start or end token to {count} with one already.", "row", is_correction=True)
_NO_SEPARATOR = Note(
    "In {count}, the completion follows the prompt with no space or line break, first in {where}. Add one, or set "
    "data.as_chat=true.",
    "row",
    is_warning=True,
)


@dataclass(frozen=True)
class PlainTextEncoder:
    """Gives a text the tokenizer's start tokens and one end token, unless it has them already."""

    prefix: list[int]
    suffix: list[int]
    """What the tokenizer puts after a text, and then the end token."""
    stop_tokens: tuple[str, ...]

    @staticmethod
    def probe(tokenizer: Any, stop_tokens: Collection[str]) -> "PlainTextEncoder":
        """Return the encoder for a tokenizer. A text that ends in one of `stop_tokens` needs no end token."""
        prefix, suffix = find_special_affixes(tokenizer)
        if tokenizer.eos_token_id is None:
            return PlainTextEncoder(prefix, suffix, tuple(stop_tokens))
        if suffix[-1:] != [tokenizer.eos_token_id]:
            suffix = [*suffix, tokenizer.eos_token_id]
        return PlainTextEncoder(prefix, suffix, (*stop_tokens, tokenizer.eos_token))

    def encode_text(
        self, text: str, tokenizer: Any, max_length: int | None, where: str, notes: NoteCounts
    ) -> tuple[list[int], int]:
        """Return the ids of a text, and how many more a very long one has, far beyond `max_length`."""
        kept, omitted_tokens = shorten_text(text, tokenizer, max_length)
        ids = _tokenize(kept, tokenizer)
        prefix, suffix = self._choose_affixes(ids, text, where, notes)
        return prefix + ids + suffix, omitted_tokens

    def encode_completion(
        self, row: PlainCompletion, tokenizer: Any, max_length: int | None, where: str, notes: NoteCounts
    ) -> EncodedDialogue | None:
        """Label the completion, or return None if it is blank.

        The prompt keeps the tokens that it has alone, as it will when the model is used.
        """
        prompt, completion = row
        if not completion.strip():
            return None
        notes.add(_NO_SEPARATOR, where, _TIGHT_BORDER.fullmatch(prompt[-1:] + completion[0]) is not None)

        kept_prompt, omitted_tokens = shorten_text(prompt, tokenizer, max_length)
        ids = prompt_ids = _tokenize(kept_prompt, tokenizer)
        if omitted_tokens:
            omitted_labels = count_tokens(completion, tokenizer)
        else:
            kept_completion, omitted_labels = shorten_text(completion, tokenizer, max_length)
            ids = _tokenize(prompt + kept_completion, tokenizer)
            if ids[: len(prompt_ids)] != prompt_ids:  # A token spans the border between the two.
                ids = prompt_ids + _tokenize(kept_completion, tokenizer)

        prefix, suffix = self._choose_affixes(ids, completion, where, notes)
        input_ids = np.array(prefix + ids + suffix)
        labels = np.where(np.arange(len(input_ids)) < len(prefix) + len(prompt_ids), IGNORE_INDEX, input_ids)
        return EncodedDialogue(input_ids, labels, prompt, completion, (omitted_tokens + omitted_labels, omitted_labels))

    def _choose_affixes(self, ids: list[int], text: str, where: str, notes: NoteCounts) -> tuple[list[int], list[int]]:
        """Return the tokens to put before `ids`, and those to put after them if they end as `text` does."""
        has_start = bool(self.prefix) and ids[: len(self.prefix)] == self.prefix
        has_end = text.rstrip().endswith(self.stop_tokens)
        notes.add(_OWN_MARKERS, where, has_start or has_end)
        return [] if has_start else self.prefix, [] if has_end else self.suffix


def _tokenize(text: str, tokenizer: Any) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
