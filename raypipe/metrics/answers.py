"""Exact match and F1 of answers to questions, as SQuAD defines them (Rajpurkar et al. 2016, 2018)."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

_METRIC_NAMES = ("em", "f1")
_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")

References = Sequence[Sequence[str]]
"""The correct answers to each question. An unanswerable question has an empty list."""


def compute_answer_metrics(predictions: Sequence[str], references: References) -> dict[str, float]:
    """Return `em` and `f1`. An empty prediction means "no answer".

    If some questions are unanswerable, both are also given for the answerable and the unanswerable ones separately.
    """
    scores = _score_each_question(predictions, references)
    has_answer = np.array([bool(answers) for answers in references])
    subsets = {"": scores}
    if not has_answer.all():
        subsets["has_answer_"] = scores[has_answer]
        subsets["no_answer_"] = scores[~has_answer]

    metrics = {}
    for prefix, subset in subsets.items():
        if len(subset):
            for column, name in enumerate(_METRIC_NAMES):
                metrics[prefix + name] = 100 * float(subset[:, column].mean())
    return metrics


def compute_best_threshold_metrics(
    best_spans: Sequence[str], null_odds: Sequence[float], references: References
) -> dict[str, float]:
    """Return the best `em` and `f1` that any threshold gives, and those thresholds.

    A question is answered with its entry of `best_spans`, unless its `null_odds` exceed the threshold.
    """
    unanswered_scores = _score_each_question([""] * len(best_spans), references)
    totals_if_none_answered = unanswered_scores.sum(0)
    gains_from_answering = _score_each_question(best_spans, references) - unanswered_scores
    distinct_odds, odds_ranks = np.unique(np.array(null_odds), return_inverse=True)
    # Under the first threshold no question is answered. Each later one adds the questions with those odds.
    thresholds = np.append(distinct_odds[0] - 1, distinct_odds)

    metrics = {}
    for column, name in enumerate(_METRIC_NAMES):
        gains_by_threshold = np.bincount(odds_ranks, weights=gains_from_answering[:, column])
        totals = totals_if_none_answered[column] + np.append(0, gains_by_threshold.cumsum())
        metrics[f"best_{name}"] = 100 * float(totals.max()) / len(best_spans)
        metrics[f"best_{name}_threshold"] = float(thresholds[totals.argmax()])
    return metrics


def _score_each_question(predictions: Sequence[str], references: References) -> np.ndarray:
    """Return an array of shape (questions, 2): each question's best exact match and best F1 over its answers."""
    scores = []
    for prediction, answers in zip(predictions, references, strict=True):
        predicted_words = _normalize(prediction)
        correct_answers = [words for words in map(_normalize, answers) if words]
        if not correct_answers:
            correct_answers = [[]]
        exact_match = predicted_words in correct_answers
        f1 = max(_word_f1(predicted_words, words) for words in correct_answers)
        scores.append((exact_match, f1))
    return np.array(scores, float)


def _normalize(text: str) -> list[str]:
    """Return the words in lower case, without punctuation and articles."""
    return _ARTICLES.sub(" ", text.lower().translate(_REMOVE_PUNCTUATION)).split()


def _word_f1(predicted: list[str], correct: list[str]) -> float:
    if not predicted or not correct:
        return float(predicted == correct)
    num_shared = (Counter(predicted) & Counter(correct)).total()
    return 2 * num_shared / (len(predicted) + len(correct))
