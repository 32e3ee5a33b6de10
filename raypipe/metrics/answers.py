"""Exact match and F1 of answers, as SQuAD defines them (Rajpurkar et al. 2016, 2018)."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")

References = Sequence[Sequence[str]]
"""For each question, its right answers. One that has no answer has none."""


def answer_scores(guesses: Sequence[str], references: References) -> dict[str, float]:
    """If some questions have no answer, also for each kind apart."""
    marks, answerable = _marks(guesses, references), np.array([bool(each) for each in references])
    parts = {"": marks} | (
        {} if answerable.all() else {"has_answer_": marks[answerable], "no_answer_": marks[~answerable]}
    )
    return {
        f"{prefix}{name}": 100 * float(part[:, column].mean())
        for prefix, part in parts.items()
        for column, name in enumerate(("em", "f1"))
        if len(part)
    }


def best_scores(spans: Sequence[str], null_odds: Sequence[float], references: References) -> dict[str, float]:
    """The scores under the best threshold: a question whose odds exceed it is left unanswered."""
    silent, odds = _marks([""] * len(spans), references), np.array(null_odds)
    levels, level_of = np.unique(odds, return_inverse=True)
    thresholds, found = np.append(levels[0] - 1, levels), {}
    for name, gains, base in zip(("em", "f1"), (_marks(spans, references) - silent).T, silent.sum(0), strict=True):
        totals = base + np.append(0, np.bincount(level_of, gains).cumsum())
        found[f"best_{name}"] = 100 * float(totals.max()) / len(spans)
        found[f"best_{name}_threshold"] = float(thresholds[totals.argmax()])
    return found


def _marks(guesses: Sequence[str], references: References) -> np.ndarray:
    """For each question, the best exact match and the best F1."""
    marks = []
    for guess, answers in zip(map(_words, guesses), references, strict=True):
        right = [words for words in map(_words, answers) if words] or [[]]
        marks.append((guess in right, max(_f1(guess, each) for each in right)))
    return np.array(marks, float)


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(guess: list[str], truth: list[str]) -> float:
    if not guess or not truth:
        return guess == truth
    return 2 * (Counter(guess) & Counter(truth)).total() / (len(guess) + len(truth))
