"""The answers to a question, as SQuAD, its copy on the hub, or a spreadsheet gives them."""

import re
from collections import Counter
from typing import Any, NamedTuple

from raypipe.data.cells import as_number, as_text, is_missing, parse_nested
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError

QUESTION_FORMAT = RowFormat.parse(
    "question", "context|passage|paragraph", "answers|answer", optional=["answer_start", "id"]
)


class Answer(NamedTuple):
    """One right answer to a question."""

    text: str
    start: Any
    """Its offset in the context, in characters, as the data gives it. It may be missing or a little off."""


def parse_answers(row: Row) -> list[Answer]:
    """Return the answers of a row in `QUESTION_FORMAT`. The list is empty for a question that has no answer."""
    answers = []
    for entry in _list_answer_entries(row):
        if isinstance(entry, dict) and "text" in entry:
            text = entry["text"]
            start = entry.get("answer_start")
        else:
            text = entry
            start = row.values.get("answer_start")
        text = as_text(text, row.where, "answers").strip()
        if text:
            answers.append(Answer(text, start))
    return answers


def _list_answer_entries(row: Row) -> list[Any]:
    """Return an entry for each answer in a row: a bare text, or a dict with `text` and `answer_start`."""
    cell = row.values["answers"]
    if isinstance(cell, str) and cell.strip() in str(row.values["context"]):
        return [cell]  # even if it is in brackets, it is the answer itself and not a list
    value = parse_nested(cell)
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or not isinstance(value.get("text"), list):
        return [value]

    # The hub's SQuAD has two parallel lists.
    starts = value.get("answer_start")
    if not isinstance(starts, list):
        starts = [starts]
    entries = []
    for index, text in enumerate(value["text"]):
        start = starts[index] if index < len(starts) else None
        entries.append({"text": text, "answer_start": start})
    return entries


def make_ids_unique(ids: list[str]) -> list[str]:
    """Return the questions' ids, with its number added to each that is empty or repeated."""
    counts = Counter(ids)
    unique = []
    for number, question_id in enumerate(ids, start=1):
        if question_id and counts[question_id] == 1:
            unique.append(question_id)
        else:
            unique.append(f"{question_id}#{number}")
    return unique


def find_answer_span(answer: Answer, context: str, where: str) -> tuple[int, int]:
    """Return the start and end of the answer in the context: of its occurrences, the nearest to its stated start.

    Spacing may differ, and so may case if there is no exact occurrence.
    """
    stated_start = 0 if is_missing(answer.start) else as_number(answer.start, where, "answer_start")
    words = r"\s+".join(map(re.escape, answer.text.split()))
    pattern = f"(?=({words}))"  # a lookahead finds overlapping occurrences too
    for flags in (re.NOFLAG, re.IGNORECASE):
        spans = [match.span(1) for match in re.finditer(pattern, context, flags)]
        if spans:
            return min(spans, key=lambda span: abs(span[0] - stated_start))
    raise ConfigError(
        f"{where}: the answer {answer.text!r:.60} is not in the context. Quote the context, or leave the answer empty. "
        "For answers in free words, use task=seq2seq."
    )
