"""The metrics of classification and regression, against their definitions computed in another way."""

import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.metrics.labels import compute_class_metrics, compute_group_match, compute_regression_metrics


@given(data=st.data(), num_classes=st.integers(2, 4))
def test_class_metrics_follow_their_definitions(data, num_classes):
    any_class = st.integers(0, num_classes - 1)
    pairs = data.draw(st.lists(st.tuples(any_class, any_class), min_size=2, max_size=20))
    predictions, labels = np.array(pairs).T
    metrics = compute_class_metrics(predictions, labels, num_classes)

    def f1(label):
        num_correct = pairs.count((label, label))
        if not num_correct:
            return 0
        precision = num_correct / sum(predictions == label)
        recall = num_correct / sum(labels == label)
        return statistics.harmonic_mean([precision, recall])

    def centered_one_hot(classes):
        one_hot = np.eye(num_classes)[classes]
        return one_hot - one_hot.mean(0)

    expected_f1 = f1(1) if num_classes == 2 else np.mean([f1(label) for label in {*predictions, *labels}])
    x = centered_one_hot(predictions)
    y = centered_one_hot(labels)
    norm = np.sqrt((x * x).sum() * (y * y).sum())
    expected_mcc = (x * y).sum() / norm if norm else 0
    assert metrics["acc"] == pytest.approx(100 * np.mean(predictions == labels))
    assert metrics["f1"] == pytest.approx(100 * expected_f1)
    assert metrics["mcc"] == pytest.approx(100 * expected_mcc, abs=1e-9)


def test_spearman_gives_ties_their_mean_rank():
    metrics = compute_regression_metrics([1, 2, 2, 9], [1, 3, 2, 4])
    assert metrics["spearman"] == pytest.approx(100 * statistics.correlation([1, 2.5, 2.5, 4], [1, 3, 2, 4]))
    assert metrics["pearson"] == pytest.approx(100 * statistics.correlation([1, 2, 2, 9], [1, 3, 2, 4]))
    assert metrics["mse"] == 6.5  # By hand: (0 + 1 + 0 + 25) / 4.


def test_a_group_counts_only_if_all_of_it_is_correct():
    assert compute_group_match([1, 0, 1, 1], [1, 0, 1, 0], "aabb") == 50  # Group a is correct, and b is not.
