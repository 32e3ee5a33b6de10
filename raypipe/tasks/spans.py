"""From the start and end logits of each window to the best answers to each question, and their scores."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from raypipe.config import Config
from raypipe.data.answers import unique_ids
from raypipe.data.rows import Array
from raypipe.metrics.answers import answer_scores, best_scores
from raypipe.tasks.base import Scores


class _Candidate(NamedTuple):
    text: str
    start_logit: float
    end_logit: float

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


def span_scores(config: Config, notes: list[Any], logits: Mapping[int, Array]) -> Scores:
    """Only a question's first window has its texts in its note."""
    firsts = [index for index, note in enumerate(notes) if "question" in note]
    questions = [notes[index] for index in firsts]
    references = [each["answers"] for each in questions]
    may_abstain = config.data.preset == "squad_v2" or not all(references)
    spans, odds, lists = [], [], []
    for first, end in zip(firsts, [*firsts[1:], len(notes)], strict=True):
        windows = [(notes[index], logits[index]) for index in range(first, end)]
        found = [each for note, both in windows for each in _candidates(config, notes[first]["context"], note, both)]
        best = _distinct(found)[: config.n_best] or [_Candidate("", -1e9, 0.0)]
        # The window that is surest of having an answer speaks for the question.
        null = min((_Candidate("", *both[:, note["null"]].tolist()) for note, both in windows), key=_score)
        spans.append(best[0].text)
        odds.append(null.score - best[0].score)
        lists.append(_as_json(_distinct([*best, null]) if may_abstain else best))
    guesses = [
        span * (not may_abstain or each <= config.null_threshold) for span, each in zip(spans, odds, strict=True)
    ]
    metrics = answer_scores(guesses, references) | (best_scores(spans, odds, references) if may_abstain else {})
    files: dict[str, list[Any]] = {".json": guesses, ".nbest.json": lists, ".null_odds.json": odds}
    ids = unique_ids([each["id"] for each in questions])
    return Scores(metrics, {ending: dict(zip(ids, each, strict=True)) for ending, each in files.items()})


def _candidates(config: Config, context: str, note: Any, logits: Array) -> Iterator[_Candidate]:
    """The best of one window."""
    offsets, count = note["offsets"], config.n_best
    within = logits[:, note["first"] :][:, : len(offsets)]
    starts, ends = np.argsort(-within, axis=1, kind="stable")[:, :count]
    lengths = ends[None, :] - starts[:, None] + 1
    at_start, at_end = np.nonzero((lengths > 0) & (lengths <= config.max_answer_length))
    for start, end in zip(starts[at_start].tolist(), ends[at_end].tolist(), strict=True):
        if text := context[offsets[start][0] : offsets[end][1]].strip():
            yield _Candidate(text, float(within[0, start]), float(within[1, end]))


def _score(candidate: _Candidate) -> float:
    return candidate.score


def _distinct(candidates: list[_Candidate]) -> list[_Candidate]:
    """The best first, and each text once."""
    found: dict[str, _Candidate] = {}
    for each in sorted(candidates, key=_score, reverse=True):
        found.setdefault(each.text, each)
    return list(found.values())


def _as_json(candidates: list[_Candidate]) -> list[dict[str, Any]]:
    weights = np.exp([each.score - candidates[0].score for each in candidates])
    shares = (weights / weights.sum()).tolist()
    return [each._asdict() | {"probability": share} for each, share in zip(candidates, shares, strict=True)]
