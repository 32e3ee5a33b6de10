"""The metrics of classification and regression, where the labels are for whole examples."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

NO_CLASS = -1
"""A prediction that names no class, as generated text may."""


def compute_class_metrics(
    predictions: Sequence[int], labels: Sequence[int], num_classes: int, positive_class: int = 1
) -> dict[str, float]:
    """Return the accuracy (`acc`), `f1` and Matthews correlation (`mcc`).

    With two classes, F1 is that of `positive_class`, and `NO_CLASS` counts as the wrong one of the two. With more, F1
    is the mean over the classes that occur, and `NO_CLASS` counts as an extra class that is never correct.
    """
    predicted = np.array(predictions)
    actual = np.array(labels)
    wrong_class = 1 - actual if num_classes == 2 else num_classes
    predicted = np.where(predicted < 0, wrong_class, predicted)
    predicted_counts = np.bincount(predicted, minlength=num_classes + 1)
    actual_counts = np.bincount(actual, minlength=num_classes + 1)
    correct_counts = np.bincount(actual[predicted == actual], minlength=num_classes + 1)

    occurrences = predicted_counts + actual_counts
    f1_by_class = 2 * correct_counts / np.maximum(occurrences, 1)
    if num_classes == 2:
        f1 = f1_by_class[positive_class]
    else:
        occurs = occurrences[:num_classes] > 0
        f1 = f1_by_class[:num_classes][occurs].mean()

    num_correct = int(correct_counts.sum())
    return {
        "acc": 100 * float(num_correct) / len(actual),
        "f1": 100 * float(f1),
        "mcc": 100 * _matthews_correlation(predicted_counts, actual_counts, num_correct),
    }


def _matthews_correlation(predicted_counts: np.ndarray, actual_counts: np.ndarray, num_correct: int) -> float:
    """Return the multi-class correlation from the counts by class, or 0 if either side has only one class."""
    total = int(actual_counts.sum())
    covariance = num_correct * total - int(predicted_counts @ actual_counts)
    predicted_variance = total**2 - int(predicted_counts @ predicted_counts)
    actual_variance = total**2 - int(actual_counts @ actual_counts)
    denominator = math.sqrt(predicted_variance * actual_variance)
    return covariance / denominator if denominator else 0.0


def compute_label_set_metrics(
    predictions: Sequence[Collection[int]], references: Sequence[Collection[int]], num_labels: int
) -> dict[str, float]:
    """Return the micro `f1`, `f1_macro`, and as `acc` the percentage of examples whose labels are all correct.

    `f1_macro` is the mean over all labels. One that neither occurs nor is predicted scores 0.
    """
    occurrences = np.zeros(num_labels, int)
    correct_counts = np.zeros(num_labels, int)
    exact_count = 0
    for predicted, actual in zip(map(set, predictions), map(set, references), strict=True):
        occurrences[list(predicted)] += 1
        occurrences[list(actual)] += 1
        correct_counts[list(predicted & actual)] += 1
        exact_count += predicted == actual
    return {
        "f1": 200 * int(correct_counts.sum()) / max(int(occurrences.sum()), 1),
        "f1_macro": 200 * float(np.mean(correct_counts / np.maximum(occurrences, 1))),
        "acc": 100 * exact_count / len(references),
    }


def compute_group_match(predictions: Sequence[int], labels: Sequence[int], groups: Sequence[Any]) -> float:
    """Return the percentage of groups in which every prediction is correct. `groups` names each example's group."""
    wrong_groups = set()
    for prediction, label, group in zip(predictions, labels, groups, strict=True):
        if prediction != label:
            wrong_groups.add(group)
    return 100 * (1 - len(wrong_groups) / len(set(groups)))


def compute_regression_metrics(predictions: Sequence[float], labels: Sequence[float]) -> dict[str, float]:
    """Return the `pearson` and `spearman` correlations as percentages, and the mean squared error (`mse`) as it is.

    The correlations are NaN if either side is constant.
    """
    table = pd.DataFrame({"prediction": predictions, "label": labels}, dtype=float)
    return {
        "pearson": 100 * float(table.corr("pearson").iloc[0, 1]),
        "spearman": 100 * float(table.corr("spearman").iloc[0, 1]),
        "mse": float(np.square(table["prediction"] - table["label"]).mean(skipna=False)),
    }
