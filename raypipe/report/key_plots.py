"""The plot of the score by one swept key: a point for each trial, coloured by a second key, and lines through means."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from raypipe.report.key_axes import find_limits, label_numeric_axis, suits_log_axis
from raypipe.report.key_scores import KeyScores, get_file_stem, is_numeric_key, list_values
from raypipe.report.plotting import MAX_WIDTH_INCHES, Plot, add_legend, get_style, wrap_label
from raypipe.report.trials import format_value
from raypipe.results.metric_names import get_axis_label, is_higher_better

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#882255", "#6b6b00")
_MARKERS = "osDPphX<"
_GREY = "#555555"
_NULL_COLOUR = "#999999"
_COLOUR_MAP = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 128)))  # Its yellow end is faint on white.
_FIGURE_INCHES = (7.0, 4.2)
_CATEGORY_INCHES = 1.15
_SERIES_GAP_INCHES = 0.05
_MANY_TRIALS = 60
_MAX_LABEL_CHARACTERS = 30
_OFF_SCALE_RATIO = 10
"""A loss that is more than this many times the median is drawn at the edge, or it would flatten all the others."""
_EDGE_MARGIN = 0.03


class _Series(NamedTuple):
    """The trials that are drawn alike."""

    label: str
    """Its entry in the legend, or "" for none."""
    colours: pd.Series
    """The colour of each of its trials, by the trial's index."""
    marker: str


def draw_key_plot(scores: KeyScores) -> Plot:
    """Return the plot of each trial's final score against its value of the key."""
    score = scores.trial_set.score
    trials = _place_trials(scores)
    figure, axes_by_panel = _make_axes(scores, trials)
    second_key = _choose_second_key(scores)
    all_series = _split_into_series(scores, second_key, figure)
    has_series_lines = len(all_series) > 1 and not scores.has_ranges and is_numeric_key(scores.key)

    for index, series in enumerate(all_series):
        # Trials with the same value lie side by side, so that none hides one of another colour.
        shift = 0.0 if scores.has_ranges else _SERIES_GAP_INCHES * (index - (len(all_series) - 1) / 2)
        members = trials.join(series.colours.rename("colour"), how="inner")
        for panel, panel_trials in members.groupby("panel"):
            ax = axes_by_panel[panel]
            _draw_trials(ax, panel_trials, series.marker, shift, score, is_crowded=len(trials) > _MANY_TRIALS)
            if has_series_lines:
                means = panel_trials[~panel_trials["stopped"]].groupby("x")["score"].mean()
                colour = panel_trials["colour"].iloc[0]
                ax.plot(means.index, means, color=colour, lw=0.9, alpha=0.6, transform=_shift_data(ax, shift))
    for panel, panel_trials in trials.groupby("panel"):
        _draw_means(axes_by_panel[panel], scores, panel_trials)

    add_legend(figure, _make_handles(all_series, trials))
    caption = _make_caption(scores, second_key, has_series_lines, axes_by_panel["main"])
    return Plot(get_file_stem(scores.key), f"{score} by {scores.key}", caption, figure)


def _place_trials(scores: KeyScores) -> pd.DataFrame:
    """Return the trials with their `panel` and `x`, and with whether each is `off_scale` or the `best`.

    Null has no place on a numeric axis, so it gets a narrow panel of its own.
    """
    rows = list(scores.statistics.index)
    trials = scores.trials[scores.trials["row"].isin(rows)].copy()
    trials["panel"] = "main"
    if is_numeric_key(scores.key):
        trials.loc[trials["value"].isna(), "panel"] = "null"
        trials["x"] = trials["value"].fillna(0).astype(float)
    else:
        trials["x"] = trials["row"].map(rows.index).astype(float)

    trials["off_scale"] = False
    median = trials["score"].quantile(0.5, interpolation="lower")
    if not is_higher_better(scores.trial_set.score) and trials["score"].min() > 0:
        trials["off_scale"] = trials["score"] > _OFF_SCALE_RATIO * median
    best = scores.trial_set.best_trial
    trials["best"] = best is not None and trials["folder"] == best["folder"]
    return trials


def _make_axes(scores: KeyScores, trials: pd.DataFrame) -> tuple[Figure, dict[str, Axes]]:
    """Return the figure and its axes by panel, with their scales, limits and labels."""
    figure = Figure(_FIGURE_INCHES, layout="constrained")
    if (trials["panel"] == "null").any():
        null_ax, ax = figure.subplots(1, 2, sharey=True, width_ratios=(1, 7))
        null_ax.set_xticks([0], ["null"])
        null_ax.set_xlim(-1, 1)
        axes_by_panel = {"null": null_ax, "main": ax}
    else:
        ax = figure.subplots()
        axes_by_panel = {"main": ax}

    if is_numeric_key(scores.key):
        is_log = suits_log_axis(scores.values)
        ax.set_xscale("log" if is_log else "linear")
        ax.set_xlim(find_limits(scores.values, is_log, margin=0.07))
        label_numeric_axis(ax.xaxis, scores.values, tick_each=not scores.has_ranges)
        ax.set_xlabel(f"{scores.key} (log scale)" if is_log else scores.key)
    else:
        _label_categories(figure, ax, [scores.get_row_value(row) for row in scores.statistics.index])
        ax.set_xlabel(scores.key)

    first_ax = figure.axes[0]
    first_ax.set_ylabel(wrap_label(get_axis_label(scores.trial_set.score)))
    drawn = trials.loc[~trials["off_scale"], "score"].dropna()
    if drawn.empty:
        first_ax.set_yticks([])
        return figure, axes_by_panel
    is_log = not is_higher_better(scores.trial_set.score) and 0 < _OFF_SCALE_RATIO * drawn.min() < drawn.max()
    if is_log:
        first_ax.set_yscale("log")
    first_ax.set_ylim(find_limits(list(drawn), is_log, margin=0.1))
    if is_log:
        label_numeric_axis(first_ax.yaxis, list(drawn), tick_each=False)
    return figure, axes_by_panel


def _label_categories(figure: Figure, ax: Axes, values: Sequence[Any]) -> None:
    labels = _shorten_labels(values)
    width = 1 + _CATEGORY_INCHES * len(labels)
    figure.set_figwidth(min(MAX_WIDTH_INCHES, max(figure.get_figwidth(), width)))
    if width > MAX_WIDTH_INCHES:
        ax.set_xticks(range(len(labels)), [wrap_label(label) for label in labels], rotation=35, ha="right")
    else:
        characters = int(12 * (figure.get_figwidth() - 1) / len(labels))
        ax.set_xticks(range(len(labels)), [wrap_label(label, characters) for label in labels])
    ax.set_xlim(-0.5, len(labels) - 0.5)


def _shorten_labels(values: Sequence[Any]) -> list[str]:
    """Return values as labels. Long ones, such as paths, keep the part at which they start to differ."""
    labels = [format_value(value) for value in values]
    long_labels = [label for label in labels if len(label) > _MAX_LABEL_CHARACTERS]
    shared_length = len(os.path.commonprefix(long_labels))  # noqa: RUF071  # They need not be paths.
    shortened = []
    for label in labels:
        start = max(0, min(shared_length - 8, len(label) - _MAX_LABEL_CHARACTERS))
        end = start + _MAX_LABEL_CHARACTERS
        shortened.append(("…" if start else "") + label[start:end] + ("…" if end < len(label) else ""))
    return shortened


def _choose_second_key(scores: KeyScores) -> str | None:
    """Return the key that the colours show: another swept one if there is any, and at best one with few values."""
    settings = scores.trial_set.settings
    other_keys = [key for key in scores.trial_set.varied_keys if key not in (scores.key, "seed")]
    swept_keys = [key for key in other_keys if key in scores.trial_set.swept_keys]
    for keys in (swept_keys, other_keys):
        for key in keys:
            if settings[key].nunique(dropna=False) <= len(_COLOURS) or key == "alg":
                return key
        for key in keys:
            if is_numeric_key(key):
                return key
    return None


def _split_into_series(scores: KeyScores, key: str | None, figure: Figure) -> list[_Series]:
    """Return a series for each value of `key`. If it has too many, return one, and add a colour bar to the figure."""
    settings = scores.trial_set.settings
    if key is None:
        return [_Series("", pd.Series(_COLOURS[0], settings.index), _MARKERS[0])]
    column = settings[key]
    values = list_values(column)
    if column.nunique(dropna=False) > len(_COLOURS) and key != "alg":
        return [_Series("", _add_colour_bar(figure, column, values), _MARKERS[0])]

    all_series = []
    for index, (value, label) in enumerate(zip(values, _shorten_labels(values), strict=True)):
        colour, marker = get_style(value) if key == "alg" else (_COLOURS[index], _MARKERS[index])
        all_series.append(_Series(f"{key}={label}", pd.Series(colour, column.index[column.isin([value])]), marker))
    if column.isna().any():
        all_series.append(_Series(f"{key}=null", pd.Series(_NULL_COLOUR, column.index[column.isna()]), _MARKERS[-1]))
    return all_series


def _add_colour_bar(figure: Figure, column: pd.Series, values: list[Any]) -> pd.Series:
    """Add a colour bar for a numeric setting, and return each trial's colour."""
    norm = (LogNorm if suits_log_axis(values) else Normalize)(values[0], values[-1])
    label = f"{column.name} (grey for null)" if column.isna().any() else str(column.name)
    bar = figure.colorbar(ScalarMappable(norm, _COLOUR_MAP), ax=figure.axes[-1], label=label, aspect=30)
    label_numeric_axis(bar.ax.yaxis, values, tick_each=False)
    numbers = column.dropna().astype(float)
    colours = [to_hex(colour) for colour in _COLOUR_MAP(norm(numbers.to_numpy()))]
    return pd.Series(colours, numbers.index).reindex(column.index, fill_value=_NULL_COLOUR)


def _shift_data(ax: Axes, inches: float) -> Any:
    """Return the transform that draws data this far to the right of its place."""
    return ax.transData + ScaledTranslation(inches, 0, ax.figure.dpi_scale_trans)


def _draw_trials(ax: Axes, trials: pd.DataFrame, marker: str, shift: float, score: str, is_crowded: bool) -> None:
    """Draw a point for each trial, hollow if it was stopped. One that has no place on the axis is at its worse edge."""
    area = 16 if is_crowded else 30
    in_data = _shift_data(ax, shift)
    at_edge = blended_transform_factory(in_data, ax.transAxes)
    edge = _EDGE_MARGIN if is_higher_better(score) else 1 - _EDGE_MARGIN
    for (is_stopped, is_off_scale), members in trials.dropna(subset="score").groupby(["stopped", "off_scale"]):
        colours = list(members["colour"])
        ax.scatter(
            members["x"],
            np.full(len(members), edge) if is_off_scale else members["score"],
            area,
            marker="^" if is_off_scale else marker,
            facecolors="none" if is_stopped else colours,
            edgecolors=colours,
            linewidths=0.8,
            alpha=0.7 if is_stopped else 0.9,
            zorder=2.5 if is_stopped else 3,
            transform=at_edge if is_off_scale else in_data,
        )
    unscored = trials[trials["score"].isna()]
    if not unscored.empty:
        heights = np.full(len(unscored), edge)
        ax.scatter(unscored["x"], heights, area, list(unscored["colour"]), marker="x", lw=1.2, transform=at_edge)
    best = trials[trials["best"]]
    if not best.empty:
        ax.scatter(best["x"], best["score"], 170, facecolors="none", edgecolors="black", zorder=5, transform=in_data)


def _draw_means(ax: Axes, scores: KeyScores, trials: pd.DataFrame) -> None:
    """Draw the means of the table: as a dash at each value, or as a line across each range."""
    extents = trials.groupby("row")["x"].agg(["min", "max"])
    means = scores.statistics.loc[extents.index, "mean"]
    is_range = extents["min"] < extents["max"]
    if is_range.any():
        ax.hlines(means[is_range], extents["min"][is_range], extents["max"][is_range], "black", linewidth=1.4, zorder=4)
    ax.plot(extents["min"][~is_range], means[~is_range], "_", color="black", markersize=22, mew=1.4, zorder=2.8)


def _make_handles(all_series: list[_Series], trials: pd.DataFrame) -> list[Artist]:
    """Return the legend's entries: the series, and then each kind of mark that the plot has."""

    def make_handle(label: str, marker: str, colour: str = _GREY, size: float = 5.5, **style: Any) -> Line2D:
        return Line2D([], [], label=label, marker=marker, color=colour, markersize=size, linestyle="none", **style)

    handles: list[Artist] = []
    for series in all_series:
        if series.label:
            handles.append(make_handle(wrap_label(series.label, width=60), series.marker, series.colours.iloc[0]))
    handles.append(make_handle("mean", "_", "black", size=14, mew=1.4))
    if trials["best"].any():
        handles.append(make_handle("best trial", "o", "black", size=11, mfc="none"))
    if trials["stopped"].any():
        handles.append(make_handle("stopped early", "o", mfc="none"))
    if trials["off_scale"].any():
        handles.append(make_handle("off the scale", "^"))
    if trials["score"].isna().any():
        handles.append(make_handle("no finite score", "x"))
    return handles


def _make_caption(scores: KeyScores, second_key: str | None, has_series_lines: bool, ax: Axes) -> str:
    caption = "Each point is a trial"
    if second_key is not None:
        caption += f", coloured by {second_key}"
    caption += ". Black marks are the means of the table"
    if has_series_lines:
        caption += ", and thin lines join the means of each colour"
    caption += "."
    if scores.trials["stopped"].any():
        caption += " A hollow point has the score at which its trial was stopped, and is in no mean."
    if (scores.statistics["mean"] > ax.get_ylim()[1]).any():
        caption += " A mean that is off the scale is not drawn."
    if ax.get_yscale() == "log":
        caption += " The score is on a log scale."
    return caption + scores.overflow_note
