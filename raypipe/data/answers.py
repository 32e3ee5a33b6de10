"""The answers to a question, as SQuAD, its copy on the hub, or a spreadsheet gives them."""

import re
from collections import Counter
from typing import Any, NamedTuple

from raypipe.data.cells import as_nested, as_number, as_text, is_missing
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError

QUESTION_FORMAT = RowFormat.of("question", "context|passage|paragraph", "answers|answer", may=["answer_start", "id"])


class Answer(NamedTuple):
    text: str
    start: Any
    """In characters, as the data says. It may be missing or a little off."""


def answers_of(row: Row) -> list[Answer]:
    """None, for a question that has no answer."""
    value = as_nested(row.values["answers"])
    if isinstance(row.values["answers"], str) and row.values["answers"].strip() in str(row.values["context"]):
        value = row.values["answers"]  # the answer itself is in brackets
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        starts = value["answer_start"] if isinstance(value.get("answer_start"), list) else [value.get("answer_start")]
        value = [{"text": text, "answer_start": (starts[at:] or [None])[0]} for at, text in enumerate(value["text"])]
    found = []
    for each in value if isinstance(value, list) else [value]:
        is_whole = isinstance(each, dict) and "text" in each
        text, start = (each["text"], each.get("answer_start")) if is_whole else (each, row.values.get("answer_start"))
        if text := as_text(text, row.where, "answers").strip():
            found.append(Answer(text, start))
    return found


def unique_ids(ids: list[str]) -> list[str]:
    """A question with no id of its own goes by its number."""
    uses = Counter(ids)
    return [each if each and uses[each] == 1 else f"{each}#{number}" for number, each in enumerate(ids, start=1)]


def span_of(answer: Answer, context: str, where: str) -> tuple[int, int]:
    """Of the places where the context says it, the one nearest to its stated start."""
    stated = 0 if is_missing(answer.start) else as_number(answer.start, where, "answer_start")
    for flags in (0, re.IGNORECASE):
        pattern = r"\s+".join(map(re.escape, answer.text.split()))
        if spans := [match.span(1) for match in re.finditer(f"(?=({pattern}))", context, flags)]:
            return min(spans, key=lambda span: abs(span[0] - stated))
    raise ConfigError(
        f"{where}: the answer {answer.text!r:.60} is not in the context. Quote the context, or leave the answer empty. "
        "For answers in free words, use task=seq2seq."
    )
