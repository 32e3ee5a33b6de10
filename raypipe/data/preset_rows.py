"""From a benchmark's records to the rows of a task.

`flatten_records` unnests the benchmarks that are distributed nested, into the columns of their copies on the hub.
`convert_preset_rows` then turns a benchmark's own columns into a task's roles: two texts for an encoder or, for
`seq2seq`, the text that T5 was trained on.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from raypipe.data.answers import QUESTION_FORMAT, parse_answers
from raypipe.data.cells import as_text, is_missing, parse_nested
from raypipe.data.labels import ClassLabels
from raypipe.data.presets import TRUTH_LABELS, Preset
from raypipe.data.records import ClassValue, Record
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.io.digests import fingerprint

UNANSWERABLE = "unanswerable"
"""What a `seq2seq` model is to write for a question that has no answer."""

_NO_CONSENSUS_LABELS = ("-", "-1", -1)
_MULTIRC_MARKUP = re.compile(r"</?b>|<br>")
_RECORD_HIGHLIGHT = "\n@highlight\n"
_RECORD_HIGHLIGHT_AFTER_PUNCTUATION = re.compile(rf"(?<=[.?!\"']){_RECORD_HIGHLIGHT}")

_Values = dict[str, Any]


def flatten_records(records: Iterable[Record], is_labelled: bool = True) -> Iterator[Record]:
    """Yield a record for each question of a nested SQuAD, MultiRC or ReCoRD record, and any other record as it is."""
    for record in records:
        try:
            questions = _flatten(record.columns, is_labelled)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"lacks {error}" if isinstance(error, KeyError) else "has a part of the wrong kind"
            raise ConfigError(
                f"{record.where} is nested like SQuAD, MultiRC or ReCoRD, but {cause}. Complete it, or give flat rows."
            ) from None
        if questions is None:
            yield record
            continue
        for number, columns in enumerate(questions, start=1):
            yield Record(f"{record.where}, question {columns.get('id') or number}", columns)


def _flatten(columns: _Values, is_labelled: bool) -> list[_Values] | None:
    """Return the columns of each question in a nested record, or None if the record is flat."""
    is_squad_article = isinstance(columns.get("paragraphs"), list)
    is_squad_paragraph = isinstance(columns.get("qas"), list) and "context" in columns
    if is_squad_article or is_squad_paragraph:
        return list(_flatten_squad(columns.get("paragraphs", [columns]), is_labelled))
    passage = columns.get("passage")
    if not isinstance(passage, dict):
        return None
    if "questions" in passage:
        return list(_flatten_multirc(passage))
    return list(_flatten_record_benchmark(columns))


def _flatten_squad(paragraphs: list[Any], is_labelled: bool) -> Iterator[_Values]:
    for paragraph in paragraphs:
        for question in paragraph["qas"]:
            answers = [] if question.get("is_impossible") or not is_labelled else question["answers"]
            yield {
                "id": question.get("id"),
                "question": question["question"],
                "context": paragraph["context"],
                "answers": answers,
            }


def _flatten_multirc(passage: _Values) -> Iterator[_Values]:
    for number, question in enumerate(passage["questions"]):
        for answer in question["answers"]:
            yield {
                "paragraph": passage["text"],
                "question": question["question"],
                "answer": answer["text"],
                "label": answer.get("label"),
                "idx": {"question": number},
            }


def _flatten_record_benchmark(columns: _Values) -> Iterator[_Values]:
    """Yield the queries of a passage of ReCoRD, whose entities are given as spans with both ends included."""
    text = columns["passage"]["text"]
    entities = sorted({text[span["start"] : span["end"] + 1] for span in columns["passage"]["entities"]})
    for query in columns["qas"]:
        answers = sorted({answer["text"] for answer in query.get("answers", ())})
        yield {"passage": text, "query": query["query"], "entities": entities, "answers": answers}


def get_preset_format(preset: Preset, task: str) -> RowFormat | None:
    """Return the format of a benchmark's rows, or None if the task's own formats serve and nothing is converted."""
    if preset.subset == "record":
        return RowFormat.parse(*preset.text_roles, "answers")
    if preset.text_roles:
        return RowFormat.parse(*preset.text_roles, "label|gold_label|quality|is_duplicate|score", optional=["idx"])
    if preset.task == "question_answering" and task == "seq2seq":
        return QUESTION_FORMAT
    return None


def convert_preset_rows(preset: Preset, task: str, rows: Iterable[Row]) -> Iterator[Row]:
    """Convert rows in the format of `get_preset_format` to rows with the roles of `task`.

    For scoring, a row may also get `references` (all right answers), `group` (the question that it belongs to) and
    `candidate` (the answer that it proposes).
    """
    labels = ClassLabels(preset.labels)
    for row in rows:
        if not preset.text_roles:
            yield Row(row.where, _convert_question(row))
        elif preset.subset == "record":
            for values in _convert_record_query(row, task):
                yield Row(row.where, values)
        else:
            yield Row(row.where, _convert_labelled_texts(preset, labels, row, task))


def _convert_question(row: Row) -> _Values:
    """Return T5's source and target for a question of SQuAD."""
    question = _get_text(row, "question").strip()
    context = _get_text(row, "context").strip()
    answers = [answer.text for answer in parse_answers(row)] or [UNANSWERABLE]
    return {"source": f"question: {question} context: {context}", "target": answers[0], "references": answers}


def _convert_labelled_texts(preset: Preset, labels: ClassLabels, row: Row, task: str) -> _Values:
    """Convert a row of GLUE or SuperGLUE that has a few texts and one label."""
    texts = {}
    for role_spec in preset.text_roles:
        role = role_spec.partition("|")[0]
        texts[role] = _get_text(row, role)

    label = row.values["label"]
    if is_missing(label) or label in _NO_CONSENSUS_LABELS:
        label = None
        target = None
    elif preset.labels:
        label = ClassValue(labels.index(label, row.where), preset.labels)
        target = preset.labels[label.number]
    else:
        target = f"{round(label * 5) / 5:.1f}"  # T5 writes STS-B's scores in steps of 0.2

    values: _Values = {"label": label}
    if preset.subset == "multirc":
        texts["paragraph"] = " ".join(_MULTIRC_MARKUP.sub(" ", texts["paragraph"]).split())
        index = parse_nested(row.values.get("idx"))
        question_number = index.get("question") if isinstance(index, dict) else None
        values["group"] = fingerprint(texts["paragraph"], texts["question"], question_number)

    if task == "seq2seq":
        named_texts = [f"{role}: {texts[role]}" for role in preset.t5_order or texts]
        values["source"] = " ".join([str(preset.subset), *named_texts])
        values["target"] = target
        return values
    encoder_texts = list(texts.values())
    if preset.pair_templates:
        encoder_texts = [template.format(**texts) for template in preset.pair_templates]
    return values | dict(zip(("text", "text_pair"), encoder_texts, strict=False))


def _convert_record_query(row: Row, task: str) -> Iterator[_Values]:
    """Convert a query of ReCoRD. T5 writes the entity that fills its gap, and an encoder judges each entity there."""
    query = _get_text(row, "query")
    passage = _get_text(row, "passage")
    passage = _RECORD_HIGHLIGHT_AFTER_PUNCTUATION.sub(" ", passage).replace(_RECORD_HIGHLIGHT, ". ")
    entities = _get_text_list(row, "entities")
    answers = _get_text_list(row, "answers")
    if task == "seq2seq":
        source = f"record query: {query} entities: {', '.join(entities)} passage: {passage}"
        yield {"source": source, "target": next(iter(answers), None), "references": answers}
        return
    for entity in entities:
        yield {
            "text": passage,
            "text_pair": query.replace("@placeholder", entity),
            "label": ClassValue(entity in answers, TRUTH_LABELS) if answers else None,
            "group": row.where,
            "candidate": entity,
            "references": answers,
        }


def _get_text(row: Row, role: str) -> str:
    return as_text(row.values[role], row.where, role)


def _get_text_list(row: Row, role: str) -> list[str]:
    items = parse_nested(row.values[role])
    if not isinstance(items, list):
        items = [items]
    return [as_text(item, row.where, role) for item in items if item]
