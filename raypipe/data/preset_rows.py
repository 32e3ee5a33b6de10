"""From a benchmark's own columns to the roles of a task, and for `seq2seq` to the text that T5 was trained on."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from raypipe.data.answers import QUESTION_FORMAT, answers_of
from raypipe.data.cells import as_nested, as_text, is_missing
from raypipe.data.features import ClassValue
from raypipe.data.labels import Labels
from raypipe.data.presets import Preset
from raypipe.data.roles import Row, RowFormat
from raypipe.io.digests import fingerprint

UNANSWERABLE = "unanswerable"
_NO_CONSENSUS = ("-", "-1", -1)


def preset_form(preset: Preset, task: str) -> RowFormat | None:
    """None if the task's own forms serve."""
    if preset.subset == "record":
        return RowFormat.of(*preset.fields, "answers")
    if preset.fields:
        return RowFormat.of(*preset.fields, "label|gold_label|quality|is_duplicate|score", may=["idx"])
    return QUESTION_FORMAT if preset.task == "question_answering" and task == "seq2seq" else None


def reworded(preset: Preset, task: str, rows: Iterable[Row]) -> Iterator[Row]:
    """Beside the task's roles, a row may get `references`, all right answers, and `group`, the question it is for."""
    labels = Labels(preset.labels)
    for row in rows:
        if not preset.fields:
            found: Iterable[dict[str, Any]] = [_question(row)]
        elif preset.subset == "record":
            found = _record(row, task)
        else:
            found = [_labelled(preset, labels, row, task)]
        yield from (Row(row.where, values) for values in found)


def _labelled(preset: Preset, labels: Labels, row: Row, task: str) -> dict[str, Any]:
    names = [each.partition("|")[0] for each in preset.fields]
    texts = {name: as_text(row.values[name], row.where, name) for name in names}
    label, target = row.values["label"], None
    if is_missing(label) or label in _NO_CONSENSUS:
        label = None
    elif preset.labels:
        label = ClassValue(labels.index(label, row.where), preset.labels)
        target = preset.labels[label.number]
    else:
        target = f"{round(label * 5) / 5:.1f}"
    values: dict[str, Any] = {"label": label}
    if preset.subset == "multirc":
        texts["paragraph"] = " ".join(re.sub(r"</?b>|<br>", " ", texts["paragraph"]).split())
        index = as_nested(row.values.get("idx"))
        number = index.get("question") if isinstance(index, dict) else None
        values["group"] = fingerprint(texts["paragraph"], texts["question"], number)
    if task == "seq2seq":
        source = " ".join([str(preset.subset), *(f"{name}: {texts[name]}" for name in preset.t5_order or names)])
        return values | {"source": source, "target": target}
    parts = [each.format(**texts) for each in preset.pair] if preset.pair else texts.values()
    return values | dict(zip(("text", "text_pair"), parts, strict=False))


def _record(row: Row, task: str) -> Iterator[dict[str, Any]]:
    """An encoder judges each entity in the gap of the query. T5 writes the one that belongs there."""
    query, passage = (as_text(row.values[name], row.where, name) for name in ("query", "passage"))
    entities, answers = (_texts(row, name) for name in ("entities", "answers"))
    passage = re.sub(r"(?<=[.?!\"'])\n@highlight\n", " ", passage).replace("\n@highlight\n", ". ")
    if task == "seq2seq":
        source = f"record query: {query} entities: {', '.join(entities)} passage: {passage}"
        yield {"source": source, "target": next(iter(answers), None), "references": answers}
        return
    for entity in entities:
        label = ClassValue(entity in answers, ("False", "True")) if answers else None
        texts = {"text": passage, "text_pair": query.replace("@placeholder", entity)}
        yield texts | {"label": label, "group": row.where, "candidate": entity, "references": answers}


def _texts(row: Row, role: str) -> list[str]:
    value = as_nested(row.values[role])
    return [as_text(each, row.where, role) for each in (value if isinstance(value, list) else [value]) if each]


def _question(row: Row) -> dict[str, Any]:
    question, context = (as_text(row.values[name], row.where, name).strip() for name in ("question", "context"))
    answers = [each.text for each in answers_of(row)] or [UNANSWERABLE]
    return {"source": f"question: {question} context: {context}", "target": answers[0], "references": answers}
