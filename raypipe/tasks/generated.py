"""Scoring what a model has generated."""

import math
from contextlib import suppress
from typing import Any

from raypipe.config import Config
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.preset_rows import UNANSWERABLE
from raypipe.data.presets import PRESETS, Preset
from raypipe.data.rows import Array, ExampleTable
from raypipe.metrics.answers import answer_scores
from raypipe.metrics.classes import class_scores, number_scores, whole_groups
from raypipe.metrics.texts import text_scores
from raypipe.tasks.base import EvalOutput, Scores


def generation_scores(
    config: Config, rows: ExampleTable, outcome: EvalOutput, pairs: list[tuple[Array, Array]], tokenizer: Any
) -> Scores:
    """`pairs` has each row's prompt and target as tokens, which stand in where the rows had no text."""

    def text(tokens: Array) -> str:
        ids = tokens[tokens != IGNORE_INDEX].tolist()
        return " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(ids, skip_special_tokens=True).strip()

    notes = [
        note or {"input": text(prompt), "references": [text(target)]}
        for note, (prompt, target) in zip(rows.notes(), pairs, strict=True)
    ]
    tokens = [outcome.generated[index] for index in range(len(rows))]
    guesses = list(map(text, tokens))
    lines = [
        {key: note[key] for key in ("where", "input") if key in note}
        | {"target": note["references"][0], "prediction": guess, "tokens": each.tolist()}
        for note, guess, each in zip(notes, guesses, tokens, strict=True)
    ]
    return Scores(
        _metrics(PRESETS.get(config.data.preset or "", Preset(config.task)), guesses, notes), {".jsonl": lines}
    )


def _metrics(preset: Preset, guesses: list[str], notes: list[Any]) -> dict[str, float]:
    references = [note["references"] for note in notes]
    if preset.task == "question_answering" or preset.subset == "record":
        answers = ["" if guess == UNANSWERABLE else guess for guess in guesses]
        return answer_scores(answers, [[] if each == [UNANSWERABLE] else each for each in references])
    if preset.task == "regression":
        return number_scores(list(map(_number, guesses)), [note["label"] for note in notes])
    if preset.task == "classification":
        classes = [preset.labels.index(guess) if guess in preset.labels else -1 for guess in guesses]
        truths = [preset.labels.index(each[0]) for each in references]
        groups = {"em": whole_groups(classes, truths, [note["group"] for note in notes])} if "group" in notes[0] else {}
        return class_scores(classes, truths, len(preset.labels)) | groups
    return text_scores(guesses, [each[0] for each in references]) if any(each[0] for each in references) else {}


def _number(text: str) -> float:
    """What is no number counts as -1, as in T5's own evaluation."""
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return -1.0
