"""An axis for the values of a numeric setting: whether it is logarithmic, its limits and its ticks."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

_MIN_LOG_RATIO = 4
_MIN_LOG_RATIO_OF_TWO = 10
_MIN_LABEL_GAP = 0.085
"""The least distance between two labelled ticks, as a share of the distance between the first and the last."""


def suits_log_axis(values: Sequence[float]) -> bool:
    """Return whether these sorted, distinct values are positive, far apart, and spread more evenly on a log axis."""
    numbers = np.array(values, dtype=float)
    if numbers[0] <= 0:
        return False
    if len(numbers) <= 2:
        return bool(numbers[-1] >= _MIN_LOG_RATIO_OF_TWO * numbers[0])
    if numbers[-1] < _MIN_LOG_RATIO * numbers[0]:
        return False
    return _measure_unevenness(np.log(numbers)) < _measure_unevenness(numbers)


def _measure_unevenness(positions: np.ndarray) -> float:
    """Return the mean distance of sorted positions from evenly spaced ones, as a share of their range."""
    shares = (positions - positions[0]) / (positions[-1] - positions[0])
    return float(np.abs(shares - np.linspace(0, 1, len(shares))).mean())


def find_limits(values: Sequence[float], is_log: bool, margin: float) -> tuple[float, float]:
    """Return limits that hold `values`, with this share of their range to spare at each end."""
    low, high = float(min(values)), float(max(values))
    if is_log:
        factor = (high / low) ** margin
        return low / factor, high * factor
    spare = margin * ((high - low) or abs(high) or 1)
    return low - spare, high + spare


def label_numeric_axis(axis: Axis, values: Sequence[float], tick_each: bool) -> None:
    """Put ticks at round numbers, or with `tick_each` at the sorted `values`, and label them as plain numbers."""
    is_log = axis.get_scale() == "log"
    axis.set_minor_locator(NullLocator())
    if tick_each:
        axis.set_ticks([float(value) for value in values], _label_spaced_values(values, is_log))
        return
    ratio = max(values) / min(values) if is_log else 1
    if ratio >= 10:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 300 else (1,)))
    else:
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=isinstance(values[0], Integral)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def _label_spaced_values(values: Sequence[float], is_log: bool) -> list[str]:
    """Return a label for each value, which is empty if it would run into the label before it."""
    positions = np.array(values, dtype=float)
    if is_log:
        positions = np.log(positions)
    least_gap = _MIN_LABEL_GAP * (positions[-1] - positions[0])
    labels = []
    last_labelled = -np.inf
    for value, position in zip(values, positions, strict=True):
        if position - last_labelled < least_gap:
            labels.append("")
        else:
            labels.append(str(value) if isinstance(value, Integral) else f"{value:.4g}")
            last_labelled = position
    return labels
