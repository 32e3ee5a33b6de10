"""Writing an example as text, with what the model learns marked."""

import re
from collections.abc import Iterable
from typing import NamedTuple

OPENING_MARK = "⟦"
CLOSING_MARK = "⟧"
_GREEN = "\x1b[32m"
_RESET = "\x1b[0m"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MAX_SHORT_SPANS = 6
_SHORT_SPAN_EDGE = 150


class TextSpan(NamedTuple):
    """A stretch of an example's text."""

    text: str
    is_learnt: bool = False


def format_spans(spans: Iterable[TextSpan], colour: bool = False) -> str:
    """Return the spans as indented lines. A character that a terminal would act on is written as its escape."""
    pieces = []
    for text, is_learnt in spans:
        piece = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
        if is_learnt:
            piece = f"{OPENING_MARK}{piece}{CLOSING_MARK}"
        pieces.append(f"{_GREEN}{piece}{_RESET}" if is_learnt and colour else piece)
    return "  " + "".join(pieces).replace("\n", "\n  ")


def shorten_spans(spans: list[TextSpan]) -> list[TextSpan]:
    """Return the first few spans, without the middle of a long one."""
    shortened = []
    for text, is_learnt in spans[:_MAX_SHORT_SPANS]:
        if len(text) > 3 * _SHORT_SPAN_EDGE:
            text = f"{text[:_SHORT_SPAN_EDGE]} [...] {text[-_SHORT_SPAN_EDGE:]}"
        shortened.append(TextSpan(text, is_learnt))
    return shortened + [TextSpan(" [...]")] * (len(spans) > _MAX_SHORT_SPANS)
