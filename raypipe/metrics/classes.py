"""Scores of classes and of numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd


def class_scores(guesses: Sequence[int], truths: Sequence[int], classes: int, positive: int = 1) -> dict[str, float]:
    """F1 is that of the class `positive` if there are two, and else the mean over the classes that occur.

    A guess of -1 names no class. Of two, it is taken for the wrong one.
    """
    guess, truth = np.array(guesses), np.array(truths)
    guess = np.where(guess < 0, 1 - truth if classes == 2 else classes, guess)
    guessed, present, right = (
        np.bincount(each, minlength=classes + 1) for each in (guess, truth, truth[guess == truth])
    )
    each_f1 = 2 * right / np.maximum(guessed + present, 1)
    f1 = each_f1[positive] if classes == 2 else each_f1[:classes][(guessed + present)[:classes] > 0].mean()
    count = len(truth)
    spread = math.sqrt((count**2 - int(guessed @ guessed)) * (count**2 - int(present @ present)))
    mcc = (int(right.sum()) * count - int(guessed @ present)) / spread if spread else 0.0
    return {"acc": 100 * float(right.sum()) / count, "f1": 100 * float(f1), "mcc": 100 * mcc}


def whole_groups(guesses: Sequence[int], truths: Sequence[int], groups: Sequence[Any]) -> float:
    """The share of the groups in which every guess is right."""
    wrong = {group for guess, truth, group in zip(guesses, truths, groups, strict=True) if guess != truth}
    return 100 * (1 - len(wrong) / len(set(groups)))


def number_scores(guesses: Sequence[float], truths: Sequence[float]) -> dict[str, float]:
    """The mean squared error is no percentage. Where either side is constant, the correlations are NaN."""
    table = pd.DataFrame({"guess": guesses, "truth": truths}, dtype=float)
    correlations = {name: 100 * float(table.corr(name).iloc[0, 1]) for name in ("pearson", "spearman")}
    return correlations | {"mse": float(np.square(table["guess"] - table["truth"]).mean(skipna=False))}
