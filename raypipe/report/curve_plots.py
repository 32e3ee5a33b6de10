"""Plots of how training went: against time, by step, by epoch and by stage.

A line is the mean over an algorithm's trials, and a band or a bar is their range.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from raypipe.report.plotting import (
    Panel,
    Plot,
    add_legend,
    compute_offset,
    drop_non_finite,
    get_style,
    list_algorithms,
    make_grid,
    make_line_handles,
    split_by_algorithm,
    split_into_panels,
)
from raypipe.report.trials import TrialSet
from raypipe.results.metric_names import get_axis_label

_MAX_POINTS = 60
_MAX_STAGE_ROWS = 4
_MAX_STAGE_COLUMNS = 6
_LOG_SCALE_RATIO = 100
"""An axis is logarithmic if its largest value is more than this many times its smallest."""
_BAND_NOTE = " Lines are means over trials, and bands reach from the least to the most."
_SMOOTHING_NOTE = f" Steps are averaged into at most {_MAX_POINTS} points."
_GREY = "#555555"


def draw_curve_plots(trial_set: TrialSet, target: float | None) -> list[Plot]:
    """Return each plot of training for which the trials have data."""
    score = trial_set.score
    plots: list[Plot | None] = []
    if trial_set.has_score_curves:
        plots.append(_draw_score_against_time(trial_set, target))
    plots.append(_draw_loss_per_step(trial_set))
    plots.append(_draw_per_epoch(trial_set, train_column="loss", eval_column="eval_loss", y_label="Loss"))
    if trial_set.has_score_curves and score != "eval_loss":
        plots.append(_draw_per_epoch(trial_set, train_column=score, eval_column=score, y_label=get_axis_label(score)))
    plots.append(
        _draw_per_stage(
            trial_set,
            column="grad_norm",
            title="Gradient norm per stage",
            y_label="Gradient norm",
            description="Of each stage's weights, before clipping.",
        )
    )
    plots.append(
        _draw_per_stage(
            trial_set,
            column="gap",
            title="Gap per stage",
            y_label="Gap (L2 norm)",
            description="How far the weights move between a forward pass and its backward pass.",
        )
    )
    return [plot for plot in plots if plot is not None]


def _draw_score_against_time(trial_set: TrialSet, target: float | None) -> Plot:
    score = trial_set.score
    panels, overflow_note = split_into_panels(trial_set)
    figure, axes = make_grid(len(panels), get_axis_label("total_time"), get_axis_label(score))
    for ax, panel in zip(axes, panels, strict=True):
        for alg, trials in split_by_algorithm(panel.trials):
            by_step = drop_non_finite(trial_set.select_evals(trials), score).groupby("step")
            band = by_step[score].agg(["mean", "min", "max"]).set_index(by_step["total_time"].mean())
            _draw_band(ax, band, alg, marker_count=20)
        if target is not None:
            ax.axhline(target, color=_GREY, linestyle=":", linewidth=1)
        ax.set(title=panel.title, xlim=(0, None))

    handles = make_line_handles(trial_set.trials)
    if target is not None:
        handles.append(Line2D([], [], color=_GREY, linestyle=":", label="target"))
    add_legend(figure, handles)
    caption = f"Start-up, evaluation and saving are not counted.{_BAND_NOTE}{overflow_note}"
    return Plot("score_against_time", "Score against time", caption, figure)


def _draw_loss_per_step(trial_set: TrialSet) -> Plot | None:
    panels, overflow_note = split_into_panels(trial_set)
    figure, axes = make_grid(len(panels), "Step", get_axis_label("loss"))
    for ax, panel in zip(axes, panels, strict=True):
        for alg, trials in split_by_algorithm(panel.trials):
            steps = trial_set.read_run_tables(trials, "steps")
            if not steps.empty:
                _draw_band(ax, _average_over_steps(steps[steps["labels"] > 0], "loss"), alg)
        ax.set_title(panel.title)
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    if not any(ax.lines for ax in axes):
        return None
    add_legend(figure, make_line_handles(trial_set.trials))
    return Plot("loss_per_step", "Loss per step", f"{_BAND_NOTE}{_SMOOTHING_NOTE}{overflow_note}", figure)


def _draw_per_epoch(trial_set: TrialSet, train_column: str, eval_column: str, y_label: str) -> Plot | None:
    """Plot a column of the `steps` table with dashed lines, and one of the `evals` table with solid lines."""
    panels, overflow_note = split_into_panels(trial_set)
    figure, axes = make_grid(len(panels), "Epoch", y_label)
    algs = list_algorithms(trial_set.trials)
    has_training = False
    has_evaluation = False
    for ax, panel in zip(axes, panels, strict=True):
        last_epoch = 1
        for alg, trials in split_by_algorithm(panel.trials):
            offset = compute_offset(alg, algs, spread=0.4)
            training = _average_training_by_epoch(trial_set, trials, train_column)
            if training is not None:
                _draw_epoch_ranges(ax, training, alg, offset, linestyle="--", markerfacecolor="white")
                last_epoch = max(last_epoch, training.index.get_level_values("epoch").max())
                has_training = True
            evaluation = _select_last_evaluation_by_epoch(trial_set, trials, eval_column)
            if evaluation is not None:
                _draw_epoch_ranges(ax, evaluation, alg, offset)
                last_epoch = max(last_epoch, evaluation.index.get_level_values("epoch").max())
                has_evaluation = True
        ax.set(title=panel.title, xlim=(0.5, last_epoch + 0.5))
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if not (has_training or has_evaluation):
        return None

    handles = make_line_handles(trial_set.trials)
    if has_training:
        handles.append(Line2D([], [], color=_GREY, marker="o", ls="--", mfc="white", label="training"))
    if has_evaluation:
        handles.append(Line2D([], [], color=_GREY, marker="o", ls="-", mfc=_GREY, label="evaluation"))
    add_legend(figure, handles)
    caption = "Training is the mean over an epoch's rows, and evaluation its last one. Bars span the trials."
    quantity = "loss" if train_column == "loss" else "score"
    return Plot(f"{quantity}_per_epoch", f"{quantity.title()} per epoch", caption + overflow_note, figure)


def _average_training_by_epoch(trial_set: TrialSet, trials: pd.DataFrame, column: str) -> pd.Series | None:
    """Return the mean of a `steps` column by trial and epoch, weighted by labels, or None if it has no values."""
    steps = trial_set.read_run_tables(trials, "steps")
    if column not in steps:
        return None
    steps = drop_non_finite(steps, column)
    if steps.empty:
        return None
    steps = steps.assign(weighted=steps[column] * steps["labels"])
    sums = steps.groupby(["folder", "epoch"])[["weighted", "labels"]].sum()
    return sums["weighted"] / sums["labels"]


def _select_last_evaluation_by_epoch(trial_set: TrialSet, trials: pd.DataFrame, column: str) -> pd.Series | None:
    """Return the last value of an `evals` column by trial and epoch, or None if it has none after step 0."""
    if trial_set.evals.empty:
        return None
    evals = trial_set.select_evals(trials)
    evals = drop_non_finite(evals[evals["step"] > 0], column)
    if evals.empty:
        return None
    return evals.groupby(["folder", "epoch"])[column].last()


def _draw_epoch_ranges(ax: Axes, values: pd.Series, alg: str, offset: float, **line_style: Any) -> None:
    """Draw the mean over trials at each epoch, with a bar from their minimum to their maximum."""
    by_epoch = values.groupby("epoch").agg(["mean", "min", "max"])
    bar_lengths = np.abs([by_epoch["mean"] - by_epoch["min"], by_epoch["max"] - by_epoch["mean"]])
    style = get_style(alg)
    ax.errorbar(
        by_epoch.index + offset,
        by_epoch["mean"],
        bar_lengths,
        color=style.colour,
        marker=style.marker,
        elinewidth=0.8,
        **line_style,
    )


def _draw_per_stage(trial_set: TrialSet, column: str, title: str, y_label: str, description: str) -> Plot | None:
    """Plot a column of the `stages` table, in a grid with a row for each panel and a column for each stage."""
    panels, overflow_note = split_into_panels(trial_set, max_panels=_MAX_STAGE_ROWS)
    tables_by_panel = [_read_positive_stage_rows(trial_set, panel, column) for panel in panels]
    all_tables: list[pd.DataFrame] = []
    drawn_algs: list[str] = []
    for tables_by_alg in tables_by_panel:
        all_tables.extend(tables_by_alg.values())
        drawn_algs.extend(tables_by_alg)
    if not all_tables:
        return None

    all_rows = pd.concat([table[["step", "stage", column]] for table in all_tables])
    stages = _sample_stages(sorted(all_rows["stage"].unique()))
    figure, axes = make_grid(len(panels) * len(stages), "Step", y_label, columns=len(stages), row_inches=2.0)
    for index, ax in enumerate(axes):
        panel_index, stage_index = divmod(index, len(stages))
        stage = stages[stage_index]
        for alg, table in tables_by_panel[panel_index].items():
            _draw_band(ax, _average_over_steps(table[table["stage"] == stage], column), alg)
        ax.set_title(f"{panels[panel_index].title}\nstage {stage}".removeprefix("\n"))
        if not any(np.size(line.get_xdata()) for line in ax.lines):
            ax.text(0.5, 0.5, "none", color=_GREY, ha="center", transform=ax.transAxes)
            ax.set_xlim(0, all_rows["step"].max())
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))

    if all_rows[column].max() > _LOG_SCALE_RATIO * all_rows[column].min():
        axes[0].set_yscale("log")  # All panels share this axis.
        axes[0].yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes[0].yaxis.set_minor_formatter(NullFormatter())
    add_legend(figure, make_line_handles(trial_set.trials[trial_set.trials["alg"].isin(drawn_algs)]))
    return Plot(f"{column}_per_stage", title, f"{description}{_BAND_NOTE}{_SMOOTHING_NOTE}{overflow_note}", figure)


def _read_positive_stage_rows(trial_set: TrialSet, panel: Panel, column: str) -> dict[str, pd.DataFrame]:
    """Return the rows of the `stages` tables in which `column` is positive, for each algorithm that has any."""
    tables_by_alg = {}
    for alg, trials in split_by_algorithm(panel.trials):
        table = trial_set.read_run_tables(trials, "stages")
        if table.empty:
            continue
        positive_rows = table[table[column] > 0]
        if not positive_rows.empty:
            tables_by_alg[alg] = positive_rows
    return tables_by_alg


def _sample_stages(stages: list[int]) -> list[int]:
    """Return as many stages as fit in the grid, evenly spaced from the first to the last."""
    positions = np.linspace(0, len(stages) - 1, min(len(stages), _MAX_STAGE_COLUMNS))
    return [stages[round(position)] for position in positions]


def _average_over_steps(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Average each trial's `column` over bins of steps. Return the mean, min and max of the trials, by mean step."""
    table = drop_non_finite(table, column)
    steps_per_bin = 1
    if not table.empty:
        steps_per_bin = max(1, math.ceil(table["step"].max() / _MAX_POINTS))
    bins = ((table["step"] - 1) // steps_per_bin).rename("bin")
    trial_means = table[["step", column]].groupby([bins, table["folder"]]).mean()
    by_bin = trial_means.groupby("bin")
    return by_bin[column].agg(["mean", "min", "max"]).set_index(by_bin["step"].mean())


def _draw_band(ax: Axes, band: pd.DataFrame, alg: str, marker_count: int = 5) -> None:
    """Draw the `mean` of `band` against its index, shaded from `min` to `max`, with about `marker_count` markers."""
    style = get_style(alg)
    marker_interval = max(1, len(band) // marker_count)
    # Each line starts its markers at another point, so that one that lies under another still shows.
    first_marker = len(ax.lines) % marker_interval
    ax.plot(
        band.index, band["mean"], color=style.colour, marker=style.marker, markevery=(first_marker, marker_interval)
    )
    if len(band) == 1:
        ax.vlines(band.index, band["min"], band["max"], color=style.colour, linewidth=0.8)
    else:
        ax.fill_between(band.index, band["min"], band["max"], color=style.colour, alpha=0.13, linewidth=0)
