"""Predicting a tag for each word."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raypipe.config import Config
from raypipe.data.cells import as_text
from raypipe.data.examples import Example
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row, RowFormat
from raypipe.data.sources import DataSource
from raypipe.data.tagged_rows import TAGS_ROLE, WORDS_ROLE, TaggedRowReader, find_words
from raypipe.metrics.entities import find_entities, marks_entities
from raypipe.tasks.builtin.token_classification import TokenClassificationTask
from raypipe.tasks.common.token_task import OPTIONAL_INPUTS
from raypipe.tasks.hub_task import EncodeOptions, TaskInputs
from raypipe.tasks.predict.base import ExampleResult, PredictionLine, RowPredictor


class TagPredictor(RowPredictor, TokenClassificationTask):
    """Tags the words of a row or of a plain text, or every token of a tokenized row."""

    row_formats = (
        replace(RowFormat.parse("input_ids", optional=OPTIONAL_INPUTS), is_suggested=False),
        RowFormat.parse(WORDS_ROLE, optional=[TAGS_ROLE]),
        RowFormat.parse("tokens=text|sentence", TAGS_ROLE),
        RowFormat.parse("text|sentence", optional=[TAGS_ROLE], by_elimination=True),
    )

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs._replace(source=None))

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Read sentences from CoNLL files, from rows or from lines of text."""
        return TaggedRowReader(self.config, self.row_formats, is_labelled=False).read_rows(source, remarks)

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the windows of an evaluation, with any tags."""
        if "input_ids" in row.values:
            columns = self.parse_token_columns(row)
            is_real = columns.get("attention_mask", np.ones(len(columns["input_ids"]))) == 1
            if is_real.any():
                yield self.encode_token_ids(row, np.where(is_real, 0, IGNORE_INDEX), {}, options)
            return
        metadata: dict[str, Any] = {"tokens": row.values.get("tokens")}
        if "text" in row.values:
            text = as_text(row.values["text"], row.where, "text")
            spans = find_words(text)
            metadata = {"tokens": [text[start:end] for start, end in spans], "text": text, "spans": spans}
        if metadata["tokens"]:
            labels = np.zeros(len(metadata["tokens"]), int)
            for example in self.encode_words(Row(row.where, metadata), labels, metadata, options):
                yield example._replace(label_count=1)  # so that a window of words with no tokens gets its tags too

    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the tags with their words and probabilities, and the entities that they mark."""
        tags, probabilities = self.gather_tags(results)
        metadata = results[0].metadata
        if "tokens" not in metadata:
            return {"prediction": tags, "probabilities": probabilities}
        line = {"prediction": tags, "tokens": metadata["tokens"], "probabilities": probabilities}
        if marks_entities(self.labels.names):
            line["entities"] = [
                entity._asdict() | {"text": _join_words(metadata, entity.start, entity.end)}
                for entity in find_entities(tags)
            ]
        return line


def _join_words(metadata: dict[str, Any], start: int, end: int) -> str:
    """Return a run of words, with the spacing of the text if they come from one."""
    if "text" not in metadata:
        return " ".join(metadata["tokens"][start:end])
    return str(metadata["text"][metadata["spans"][start][0] : metadata["spans"][end - 1][1]])
