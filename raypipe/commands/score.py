"""`raypipe score`: marking a file of answers, from raypipe or from anywhere else, against their questions."""

import json
from pathlib import Path

from raypipe.config import load_config
from raypipe.console.display import Display
from raypipe.data.answers import QUESTION_FORMAT, answers_of, unique_ids
from raypipe.data.cells import as_text
from raypipe.data.files import find_files
from raypipe.data.reader import RowReader
from raypipe.data.sources import FileSource
from raypipe.errors import ConfigError
from raypipe.io.text import open_text
from raypipe.metrics.answers import answer_scores

_UNANSWERED = "\0"  # which is wrong even where the right answer is none


def score_answers(predictions: Path, data: str, display: Display) -> dict[str, float]:
    guesses = _read(predictions)
    reader = RowReader(load_config({"model": "-", "task": "question_answering"}, needs=None), [QUESTION_FORMAT])
    rows = list(reader.rows(FileSource(data, find_files("data.eval", data)), []))
    ids = unique_ids([as_text(values.get("id"), where, "id") for where, values in rows])
    missing = [each for each in ids if each not in guesses]
    if len(missing) == len(ids):
        raise ConfigError(f"{predictions} answers none of the questions in {data}. Check that their ids agree.")
    if missing:
        display.warn(
            f"{len(missing):,} of {len(ids):,} questions have no prediction, and count as wrong: first {missing[0]}."
        )
    references = [[each.text for each in answers_of(row)] for row in rows]
    return answer_scores([guesses.get(each, _UNANSWERED) for each in ids], references)


def _read(path: Path) -> dict[str, str]:
    try:
        with open_text(path) as file:
            guesses = json.load(file)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}, line {getattr(error, 'lineno', 1)}: this is not valid JSON. Correct it.") from None
    if not isinstance(guesses, dict) or not all(isinstance(each, str) for each in guesses.values()):
        raise ConfigError(f'{path} should map each question\'s id to its answer, like {{"56be4d": "Denver"}}.')
    return guesses
