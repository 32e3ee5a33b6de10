"""Plots of how runs went: by step, by epoch and by the clock. A line is a mean over trials, and a band their range."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from raypipe.report.canvas import Plot, algorithms, by_algorithm, colour, grid, legend, marker, panels
from raypipe.report.study import Study
from raypipe.results.metric_names import axis_label

_POINTS = 60
_STAGE_ROWS, _STAGE_COLUMNS = 4, 6
_BAND = " Lines are means over trials, and bands reach from the least to the most."
_SMOOTHED = f" Steps are averaged into at most {_POINTS} points."
_GREY = "#555555"


def curves(study: Study, target: float | None) -> Iterator[Plot | None]:
    yield _against_time(study, target) if study.has_curves else None
    yield _per_step(study)
    yield _per_epoch(study, "loss", "eval_loss", "Loss")
    if study.has_curves and study.score != "eval_loss":
        yield _per_epoch(study, study.score, study.score, axis_label(study.score))
    yield _per_stage(study, "grad_norm", "Gradient norm", "Of each stage's weights, before clipping.")
    yield _per_stage(
        study, "gap", "Gap (L2 norm)", "How far the weights move between a forward pass and its backward pass."
    )


def _against_time(study: Study, target: float | None) -> Plot:
    shown, more = panels(study)
    figure, axes = grid(len(shown), axis_label("total_time"), axis_label(study.score))
    for axis, panel in zip(axes, shown, strict=True):
        for alg, trials in by_algorithm(panel.trials):
            steps = _finite(study.evals[study.evals["folder"].isin(trials["folder"])], study.score).groupby("step")
            spread = steps[study.score].agg(["mean", "min", "max"]).set_index(steps["total_time"].mean())
            _band(axis, spread, alg, marked=20)
        if target is not None:
            axis.axhline(target, color=_GREY, linestyle=":", linewidth=1)
        axis.set(title=panel.title, xlim=(0, None))
    legend(figure, study.trials, [Line2D([], [], color=_GREY, linestyle=":", label="target")] * (target is not None))
    return Plot(
        "score_against_time",
        "Score against time",
        f"Start-up, evaluation and saving are not counted.{_BAND}{more}",
        figure,
    )


def _per_step(study: Study) -> Plot | None:
    shown, more = panels(study)
    figure, axes = grid(len(shown), "Step", axis_label("loss"))
    for axis, panel in zip(axes, shown, strict=True):
        for alg, trials in by_algorithm(panel.trials):
            if len(steps := study.table(trials, "steps")):
                _band(axis, _smoothed(steps[steps["labels"] > 0], "loss"), alg)
        axis.set_title(panel.title)
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    legend(figure, study.trials)
    return (
        Plot("loss_per_step", "Loss per step", f"{_BAND}{_SMOOTHED}{more}", figure)
        if any(each.lines for each in axes)
        else None
    )


def _per_epoch(study: Study, trained: str, evaluated: str, name: str) -> Plot | None:
    shown, more = panels(study)
    figure, axes = grid(len(shown), "Epoch", name)
    algs, kinds = algorithms(study.trials), set[str]()
    for axis, panel in zip(axes, shown, strict=True):
        epochs = 1
        for alg, trials in by_algorithm(panel.trials):
            offset = 0.4 * ((algs.index(alg) + 0.5) / len(algs) - 0.5)
            for kind, values in _epochs(study, trials, trained, evaluated):
                spread = values.groupby("epoch").agg(["mean", "min", "max"])
                reach = np.abs([spread["mean"] - spread["min"], spread["max"] - spread["mean"]])
                look = {"linestyle": "--", "markerfacecolor": "white"} if kind == "training" else {}
                axis.errorbar(
                    spread.index + offset,
                    spread["mean"],
                    reach,
                    color=colour(alg),
                    marker=marker(alg),
                    elinewidth=0.8,
                    **look,
                )
                epochs, kinds = max(epochs, spread.index.max()), kinds | {kind}
        axis.set(title=panel.title, xlim=(0.5, epochs + 0.5))
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    looks = {"training": ("--", "white"), "evaluation": ("-", _GREY)}
    styles = [
        Line2D([], [], color=_GREY, marker="o", ls=line, mfc=face, label=kind)
        for kind, (line, face) in looks.items()
        if kind in kinds
    ]
    legend(figure, study.trials, styles)
    caption = f"Training is the mean over an epoch's rows, and evaluation its last one. Bars span the trials.{more}"
    word = "loss" if trained == "loss" else "score"
    return Plot(f"{word}_per_epoch", f"{word.title()} per epoch", caption, figure) if kinds else None


def _epochs(study: Study, trials: pd.DataFrame, trained: str, evaluated: str) -> Iterator[tuple[str, pd.Series]]:
    """By trial and epoch."""
    steps, keys = study.table(trials, "steps"), ["folder", "epoch"]
    if trained in steps and len(steps := _finite(steps, trained)):
        sums = steps.assign(total=steps[trained] * steps["labels"]).groupby(keys)[["total", "labels"]].sum()
        yield "training", sums["total"] / sums["labels"]
    if len(study.evals):
        evals = _finite(
            study.evals[study.evals["folder"].isin(trials["folder"]) & (study.evals["step"] > 0)], evaluated
        )
        yield from [("evaluation", evals.groupby(keys)[evaluated].last())] if len(evals) else []


def _per_stage(study: Study, column: str, name: str, meaning: str) -> Plot | None:
    shown, more = panels(study, most=_STAGE_ROWS)
    tables = {
        (row, alg): study.table(trials, "stages")
        for row, each in enumerate(shown)
        for alg, trials in by_algorithm(each.trials)
    }
    tables = {key: rows for key, each in tables.items() if len(each) and len(rows := each[each[column] > 0])}
    if not (stages := sorted({stage for each in tables.values() for stage in each["stage"].unique()})):
        return None
    stages = [stages[round(at)] for at in np.linspace(0, len(stages) - 1, min(len(stages), _STAGE_COLUMNS))]
    figure, axes = grid(len(shown) * len(stages), "Step", name, columns=len(stages), height=2.0)
    for at, axis in enumerate(axes):
        row, stage = at // len(stages), stages[at % len(stages)]
        for (_, alg), table in (each for each in tables.items() if each[0][0] == row):
            _band(axis, _smoothed(table[table["stage"] == stage], column), alg)
        axis.set_title("\n".join(filter(None, [shown[row].title, f"stage {stage}"])))
        if not any(len(each.get_xdata()) for each in axis.lines):
            axis.text(0.5, 0.5, "none", color=_GREY, ha="center", transform=axis.transAxes)
            axis.set_xlim(0, max(each["step"].max() for each in tables.values()))
        axis.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    values = pd.concat([each[column] for each in tables.values()])
    if values.max() > 100 * values.min():
        axes[0].set_yscale("log")
        axes[0].yaxis.set(major_formatter=FuncFormatter(lambda each, _: f"{each:g}"), minor_formatter=NullFormatter())
    legend(figure, study.trials[study.trials["alg"].isin([alg for _, alg in tables])])
    return Plot(
        f"{column}_per_stage", f"{name.partition(' (')[0]} per stage", f"{meaning}{_BAND}{_SMOOTHED}{more}", figure
    )


def _finite(table: pd.DataFrame, column: str) -> pd.DataFrame:
    return table[np.isfinite(table[column])]


def _smoothed(table: pd.DataFrame, column: str) -> pd.DataFrame:
    table = _finite(table, column)
    bins = (table["step"] - 1) // max(1, -(-table["step"].max() // _POINTS) if len(table) else 1)
    points = table[["step", column]].groupby([bins.rename("bin"), table["folder"]]).mean().groupby("bin")
    return points[column].agg(["mean", "min", "max"]).set_index(points["step"].mean())


def _band(axis: Any, spread: pd.DataFrame, alg: str, marked: int = 5) -> None:
    """About `marked` points get a marker. Each line has them elsewhere, so one that lies under another still shows."""
    every = max(1, len(spread) // marked)
    axis.plot(
        spread.index, spread["mean"], color=colour(alg), marker=marker(alg), markevery=(len(axis.lines) % every, every)
    )
    if len(spread) == 1:
        axis.vlines(spread.index, spread["min"], spread["max"], color=colour(alg), linewidth=0.8)
    else:
        axis.fill_between(spread.index, spread["min"], spread["max"], color=colour(alg), alpha=0.13, linewidth=0)
