"""Plots that set the algorithms side by side: their final scores and times, and where each stage's time went."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from raypipe.report.plotting import (
    MAX_WIDTH_INCHES,
    MIN_WIDTH_INCHES,
    Plot,
    add_legend,
    compute_offset,
    drop_non_finite,
    get_style,
    list_algorithms,
    list_panel_keys,
    make_grid,
    make_line_handles,
    split_by_algorithm,
    split_into_panels,
    wrap_label,
)
from raypipe.report.trials import TrialSet, format_value
from raypipe.results.metric_names import get_axis_label

_MAX_BAR_CLUSTERS = 8
_MAX_UPRIGHT_LABELS = 4
_MAX_KEYS_PLOTTED = 2
_MAX_VALUE_TICKS = 5
_MAX_STAGE_TIME_PANELS = 6
_MAX_STAGE_BARS = 32
_LEGEND_GREY = "#444"


class _ActivityStyle(NamedTuple):
    """How one activity's part of a stage's bar is filled."""

    intensity: float
    """How much of the algorithm's colour it has, from 0 for white to 1."""
    hatch: str


_ACTIVITY_STYLES = {
    "forward": _ActivityStyle(1.0, ""),
    "backward": _ActivityStyle(0.55, ""),
    "update": _ActivityStyle(0.25, "//////"),
    "idle": _ActivityStyle(0.0, ""),
}


class _StageBar(NamedTuple):
    """How one stage of one algorithm spends a mean step."""

    alg: str
    stage: int
    seconds: dict[str, float]
    """The seconds spent on each activity."""


def draw_comparison_plots(trial_set: TrialSet) -> list[Plot]:
    """Return the plots of the final score and of the training time, and then that of the stages' time."""
    plots = []
    for metric in dict.fromkeys([trial_set.score, "total_time"]):
        plots.append(_draw_metric_bars(trial_set, metric))
        for key in list_panel_keys(trial_set)[:_MAX_KEYS_PLOTTED]:
            if key not in ("trial", "folder"):
                plots.append(_draw_metric_by_setting(trial_set, metric, key))
    stage_time = _draw_stage_time(trial_set)
    if stage_time is not None:
        plots.append(stage_time)
    return plots


def _get_file_prefix(metric: str) -> str:
    return "time" if metric == "total_time" else "score"


def _draw_metric_bars(trial_set: TrialSet, metric: str) -> Plot:
    """Plot a cluster of bars for each combination of settings, with a bar for each algorithm."""
    clusters, overflow_note = split_into_panels(trial_set, max_panels=_MAX_BAR_CLUSTERS)
    algs = list_algorithms(trial_set.trials)
    figure, (ax,) = make_grid(1, "", get_axis_label(metric))
    cluster_inches = max(1.1, 0.22 * len(algs))
    figure.set_figwidth(max(MIN_WIDTH_INCHES, min(MAX_WIDTH_INCHES, 1 + len(clusters) * cluster_inches)))

    bar_pitch = 0.8 / len(algs)
    bar_positions = []
    for index, cluster in enumerate(clusters):
        for alg, trials in split_by_algorithm(cluster.trials):
            x = index - 0.4 + bar_pitch * (algs.index(alg) + 0.5)
            _draw_bar_with_trials(ax, x, 0.9 * bar_pitch, drop_non_finite(trials, metric)[metric], alg)
            bar_positions.append(x)

    if len(clusters) > 1:
        labels = [wrap_label(cluster.title.replace("\n", " "), width=14) for cluster in clusters]
        ax.set_xticks(range(len(clusters)), labels)
        add_legend(figure, [Patch(color=get_style(alg).colour, label=alg) for alg in algs])
    else:
        ax.set_xlabel("Algorithm")
        if len(algs) > _MAX_UPRIGHT_LABELS:
            ax.set_xticks(bar_positions, algs, rotation=25, ha="right")
        else:
            ax.set_xticks(bar_positions, algs)
    ax.grid(False, axis="x")
    caption = f"Bars are means, whiskers one standard deviation, and dots the trials.{overflow_note}"
    return Plot(f"{_get_file_prefix(metric)}_bars", f"{metric} by algorithm", caption, figure)


def _draw_bar_with_trials(ax: Axes, x: float, width: float, values: pd.Series, alg: str) -> None:
    """Draw the mean of `values` as a bar, their standard deviation as whiskers, and each value as a dot."""
    std = values.std() if len(values) > 1 else None
    ax.bar(x, values.mean(), width, color=get_style(alg).colour, yerr=std, error_kw={"lw": 1, "capsize": 2})
    ax.plot(np.full(len(values), x), values, "o", color="black", markerfacecolor="white", markersize=2.5, mew=0.5)


def _draw_metric_by_setting(trial_set: TrialSet, metric: str, key: str) -> Plot:
    """Plot a metric against the values of one setting, with a line for each algorithm."""
    other_keys = [other_key for other_key in list_panel_keys(trial_set) if other_key != key]
    panels, overflow_note = split_into_panels(trial_set, other_keys)
    figure, axes = make_grid(len(panels), key, get_axis_label(metric))
    algs = list_algorithms(trial_set.trials)
    values = list(trial_set.trials[key].drop_duplicates().sort_values())
    x_by_value = {format_value(value): x for x, value in enumerate(values)}
    ticks = range(0, len(values), math.ceil(len(values) / _MAX_VALUE_TICKS))
    tick_labels = [_format_tick(values[x]) for x in ticks]

    for ax, panel in zip(axes, panels, strict=True):
        for alg, trials in split_by_algorithm(panel.trials):
            trials = drop_non_finite(trials, metric)
            trial_xs = [x_by_value[format_value(value)] for value in trials[key].astype(object)]
            by_x = trials[metric].groupby(trial_xs).agg(["mean", "std"])
            style = get_style(alg)
            ax.errorbar(
                by_x.index + compute_offset(alg, algs, spread=0.2),
                by_x["mean"],
                by_x["std"].fillna(0),
                color=style.colour,
                marker=style.marker,
                elinewidth=0.8,
            )
        ax.set_xticks(ticks, tick_labels)
        ax.set(title=panel.title, xlim=(-0.4, len(values) - 0.6))
    add_legend(figure, make_line_handles(trial_set.trials))
    name = f"{_get_file_prefix(metric)}_by_{key.replace('.', '_')}"
    caption = f"Means over trials, with one standard deviation. The values of {key} are evenly spaced.{overflow_note}"
    return Plot(name, f"{metric} by {key}", caption, figure)


def _format_tick(value: Any) -> str:
    """Return a setting's value as a tick label. A long one, such as a path, keeps its end."""
    if isinstance(value, float):
        return f"{value:.3g}"
    return wrap_label(format_value(value)[-30:], width=12)


def _draw_stage_time(trial_set: TrialSet) -> Plot | None:
    """Plot a bar for each algorithm and stage, divided into the activities of a mean step."""
    panels, overflow_note = split_into_panels(trial_set, max_panels=_MAX_STAGE_TIME_PANELS)
    bars_by_panel = [_compute_stage_bars(trial_set, panel.trials)[:_MAX_STAGE_BARS] for panel in panels]
    max_bars = max(map(len, bars_by_panel))
    if max_bars == 0:
        return None

    columns = min(2, len(panels))
    figure, axes = make_grid(
        len(panels), "Time per step (s)", "", columns=columns, row_inches=0.7 + 0.2 * max_bars, share_y=False
    )
    figure.set_figwidth(6.5 if columns == 1 else 10.0)
    longest_step = max(sum(bar.seconds.values()) for bars in bars_by_panel for bar in bars)
    for ax, panel, bars in zip(axes, panels, bars_by_panel, strict=True):
        _draw_stage_bars(ax, bars)
        ax.set(title=panel.title, xlim=(0, 1.03 * longest_step))
        ax.invert_yaxis()
        ax.grid(False, axis="y")

    handles = []
    for activity, style in _ACTIVITY_STYLES.items():
        face_colour = _lighten(_LEGEND_GREY, style.intensity)
        handles.append(Patch(facecolor=face_colour, edgecolor=_LEGEND_GREY, hatch=style.hatch, label=activity))
    add_legend(figure, handles)
    caption = f"The mean step. Any recomputation counts as backward, and idle is time spent waiting.{overflow_note}"
    return Plot("stage_time", "Where each stage's time went", caption, figure)


def _compute_stage_bars(trial_set: TrialSet, trials: pd.DataFrame) -> list[_StageBar]:
    """Return the mean step of each algorithm and stage, for the algorithms whose trials recorded their activities."""
    activities = list(_ACTIVITY_STYLES)
    bars = []
    for alg, alg_trials in split_by_algorithm(trials):
        steps = trial_set.read_run_tables(alg_trials, "steps")
        stages = trial_set.read_run_tables(alg_trials, "stages")
        if steps.empty or not set(activities) <= set(stages.columns):
            continue
        joined = stages.merge(steps[["folder", "step", "seconds"]], on=["folder", "step"])
        seconds = joined[activities].mul(joined["seconds"], axis=0)  # The table holds shares of a step.
        for stage, mean_seconds in seconds.groupby(joined["stage"]).mean().iterrows():
            bars.append(_StageBar(alg, stage, mean_seconds.to_dict()))
    return bars


def _draw_stage_bars(ax: Axes, bars: list[_StageBar]) -> None:
    """Draw stacked horizontal bars, with a gap between one algorithm's stages and the next one's."""
    algs = list(dict.fromkeys(bar.alg for bar in bars))
    positions = [index + 0.5 * algs.index(bar.alg) for index, bar in enumerate(bars)]
    colours = [get_style(bar.alg).colour for bar in bars]
    left_edges = np.zeros(len(bars))
    for activity, style in _ACTIVITY_STYLES.items():
        widths = np.array([bar.seconds[activity] for bar in bars])
        ax.barh(
            positions,
            widths,
            height=0.8,
            left=left_edges,
            color=[_lighten(colour, style.intensity) for colour in colours],
            edgecolor=colours,
            hatch=style.hatch,
            linewidth=0.6,
        )
        left_edges += widths
    ax.set_yticks(positions, [f"{bar.alg}, stage {bar.stage}" for bar in bars])


def _lighten(colour: str, intensity: float) -> tuple[float, float, float]:
    """Return `colour` mixed with white. An intensity of 1 leaves it as it is."""
    red, green, blue = [1 - intensity * (1 - channel) for channel in to_rgb(colour)]
    return red, green, blue
