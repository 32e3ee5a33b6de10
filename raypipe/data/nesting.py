"""Flat records from the benchmarks that are distributed nested, in the form of their copies on the hub."""

from collections.abc import Iterable, Iterator
from typing import Any

from raypipe.data.records import Record
from raypipe.errors import ConfigError


def flattened(records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        row = record.columns
        try:
            if isinstance(row.get("paragraphs"), list) or (isinstance(row.get("qas"), list) and "context" in row):
                found = list(_squad(row.get("paragraphs", [row])))
            elif isinstance(row.get("passage"), dict):
                found = list(_multirc(row) if "questions" in row["passage"] else _record(row))
            else:
                yield record
                continue
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"lacks {error}" if isinstance(error, KeyError) else "has a part of the wrong kind"
            raise ConfigError(
                f"{record.where} is nested like SQuAD, MultiRC or ReCoRD, but {cause}. Complete it, or give flat rows."
            ) from None
        for number, each in enumerate(found, start=1):
            yield Record(f"{record.where}, question {each.get('id') or number}", each)


def _squad(paragraphs: list[Any]) -> Iterator[dict[str, Any]]:
    for paragraph in paragraphs:
        for each in paragraph["qas"]:
            answers = [] if each.get("is_impossible") else each["answers"]
            yield {
                "id": each.get("id"),
                "question": each["question"],
                "context": paragraph["context"],
                "answers": answers,
            }


def _multirc(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for number, question in enumerate(row["passage"]["questions"]):
        for answer in question["answers"]:
            texts = {"paragraph": row["passage"]["text"], "question": question["question"], "answer": answer["text"]}
            yield texts | {"label": answer.get("label"), "idx": {"question": number}}


def _record(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    text = row["passage"]["text"]
    entities = sorted({text[each["start"] : each["end"] + 1] for each in row["passage"]["entities"]})
    for each in row["qas"]:
        answers = sorted({answer["text"] for answer in each.get("answers", ())})
        yield {"passage": text, "query": each["query"], "entities": entities, "answers": answers}
