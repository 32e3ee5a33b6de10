"""SQuAD's best-threshold metrics, against a search over all thresholds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.metrics.answers import compute_answer_metrics, compute_best_threshold_metrics

# A question's best span, its null odds, and its correct answers.
QUESTIONS = st.tuples(st.sampled_from(["x", "x y", "z"]), st.integers(-2, 2), st.sampled_from([[], ["x y"]]))


@given(st.lists(QUESTIONS, min_size=1))
def test_the_best_threshold_is_the_best_of_all_and_gives_its_score(questions):
    spans, null_odds, references = zip(*questions, strict=True)

    def f1_at(threshold):
        predictions = [span if odds <= threshold else "" for span, odds, _ in questions]
        return compute_answer_metrics(predictions, references)["f1"]

    best = compute_best_threshold_metrics(spans, null_odds, references)
    assert best["best_f1"] == pytest.approx(max(map(f1_at, range(-3, 3)))) == f1_at(best["best_f1_threshold"])
