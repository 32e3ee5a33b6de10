"""`raypipe score`: marking a file of answers, from raypipe or from anywhere else, against their questions."""

import json
from pathlib import Path

from raypipe.config import load_config
from raypipe.console.display import Display
from raypipe.data.answers import QUESTION_FORMAT, make_ids_unique, parse_answers
from raypipe.data.cells import as_text
from raypipe.data.files import find_files
from raypipe.data.reader import RowReader
from raypipe.data.sources import FileSource
from raypipe.errors import ConfigError
from raypipe.io.text import open_text
from raypipe.metrics.answers import compute_answer_metrics

_MISSING_ANSWER = "\0"
"""Stands for a question with no prediction. It is wrong even where the right answer is the empty one."""


def score_answers(predictions_file: Path, data: str, display: Display) -> dict[str, float]:
    """Return exact match and F1 of the answers in `predictions_file`, against the questions in `data`."""
    predictions = _read_predictions(predictions_file)
    config = load_config({"model": "-", "task": "question_answering"}, required_data=None)
    source = FileSource(data, find_files("data.eval", data))
    rows = list(RowReader(config, [QUESTION_FORMAT]).read_rows(source, []))
    question_ids = make_ids_unique([as_text(row.values.get("id"), row.where, "id") for row in rows])

    missing = [question_id for question_id in question_ids if question_id not in predictions]
    if len(missing) == len(question_ids):
        raise ConfigError(f"{predictions_file} answers none of the questions in {data}. Check that their ids agree.")
    if missing:
        display.warn(
            f"{len(missing):,} of {len(question_ids):,} questions have no prediction, and count as wrong: "
            f"first {missing[0]}."
        )

    answers = []
    references = []
    for question_id, row in zip(question_ids, rows, strict=True):
        answers.append(predictions.get(question_id, _MISSING_ANSWER))
        references.append([answer.text for answer in parse_answers(row)])
    return compute_answer_metrics(answers, references)


def _read_predictions(path: Path) -> dict[str, str]:
    try:
        with open_text(path) as file:
            predictions = json.load(file)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}, line {getattr(error, 'lineno', 1)}: this is not valid JSON. Correct it.") from None
    if not isinstance(predictions, dict) or not all(isinstance(answer, str) for answer in predictions.values()):
        raise ConfigError(f'{path} should map each question\'s id to its answer, like {{"56be4d": "Denver"}}.')
    return predictions
