"""Plots that set the algorithms side by side: their final figures, and where each stage's time went."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from raypipe.report.canvas import (
    Plot,
    algorithms,
    by_algorithm,
    colour,
    grid,
    label,
    legend,
    marker,
    panels,
    varied_keys,
)
from raypipe.report.study import Study, shown
from raypipe.results.metric_names import axis_label

_MOST_TICKS = 8
_MOST_BARS = 32
# How much of the algorithm's colour each activity has, and its hatching.
_ACTIVITIES = {"forward": (1.0, ""), "backward": (0.55, ""), "update": (0.25, "//////"), "idle": (0.0, "")}


def comparisons(study: Study) -> Iterator[Plot | None]:
    for metric in dict.fromkeys([study.score, "total_time"]):
        yield _bars(study, metric)
        yield from (_lines(study, metric, key) for key in varied_keys(study)[:2] if key not in ("trial", "folder"))
    yield _stage_time(study)


def _bars(study: Study, metric: str) -> Plot:
    groups, more = panels(study, most=_MOST_TICKS)
    algs, (figure, (axis,)) = algorithms(study.trials), grid(1, "", axis_label(metric))
    figure.set_figwidth(max(6.0, min(13.0, 1 + len(groups) * max(1.1, 0.22 * len(algs)))))
    width, ticks = 0.8 / len(algs), []
    for at, group in enumerate(groups):
        for alg, trials in by_algorithm(group.trials):
            x, values = at - 0.4 + width * (algs.index(alg) + 0.5), trials[metric][np.isfinite(trials[metric])]
            spread = values.std() if len(values) > 1 else None
            axis.bar(x, values.mean(), 0.9 * width, color=colour(alg), yerr=spread, error_kw={"lw": 1, "capsize": 2})
            axis.plot(
                np.full(len(values), x), values, "o", color="black", markerfacecolor="white", markersize=2.5, mew=0.5
            )
            ticks.append((x, alg))
    if len(groups) == 1:
        axis.set_xticks(
            *zip(*ticks, strict=True), rotation=25 * (len(algs) > 4), ha="right" if len(algs) > 4 else "center"
        )
        axis.set_xlabel("Algorithm")
    else:
        axis.set_xticks(range(len(groups)), [label(each.title.replace("\n", " "), 14) for each in groups])
        legend(figure, None, [Patch(color=colour(each), label=each) for each in algs])
    axis.grid(False, axis="x")
    caption = f"Bars are means, whiskers one standard deviation, and dots the trials.{more}"
    return Plot(f"{_word(metric)}_bars", f"{metric} by algorithm", caption, figure)


def _lines(study: Study, metric: str, key: str) -> Plot:
    groups, more = panels(study, [each for each in varied_keys(study) if each != key])
    figure, axes = grid(len(groups), key, axis_label(metric))
    values, algs = list(study.trials[key].drop_duplicates().sort_values()), algorithms(study.trials)
    places = {shown(each): at for at, each in enumerate(values)}
    for axis, group in zip(axes, groups, strict=True):
        for alg, trials in by_algorithm(group.trials):
            trials = trials[np.isfinite(trials[metric])]
            spread = (
                trials[metric]
                .groupby([places[shown(each)] for each in trials[key].astype(object)])
                .agg(["mean", "std"])
            )
            x = spread.index + 0.2 * ((algs.index(alg) + 0.5) / len(algs) - 0.5)
            axis.errorbar(
                x, spread["mean"], spread["std"].fillna(0), color=colour(alg), marker=marker(alg), elinewidth=0.8
            )
        ticks = range(0, len(values), -(-len(values) // 5))
        names = [
            f"{values[at]:.3g}" if isinstance(values[at], float) else label(shown(values[at])[-30:], 12) for at in ticks
        ]
        axis.set_xticks(ticks, names)
        axis.set(title=group.title, xlim=(-0.4, len(values) - 0.6))
    legend(figure, study.trials)
    caption = f"Means over trials, with one standard deviation. The values of {key} are evenly spaced.{more}"
    return Plot(f"{_word(metric)}_by_{key.replace('.', '_')}", f"{metric} by {key}", caption, figure)


def _stage_time(study: Study) -> Plot | None:
    groups, more = panels(study, most=6)
    bars = [list(_seconds(study, each.trials))[:_MOST_BARS] for each in groups]
    if not (most := max(map(len, bars))):
        return None
    figure, axes = grid(len(groups), "Time per step (s)", "", min(2, len(groups)), 0.7 + 0.2 * most, share_y=False)
    figure.set_figwidth(1 + 4.5 * min(2, len(groups)) + (len(groups) == 1))
    longest = max(sum(seconds) for some in bars for _, _, seconds in some)
    for axis, group, some in zip(axes, groups, bars, strict=True):
        algs = list(dict.fromkeys(alg for alg, _, _ in some))
        heights, left = [at + 0.5 * algs.index(alg) for at, (alg, _, _) in enumerate(some)], np.zeros(len(some))
        for at, (strength, hatch) in enumerate(_ACTIVITIES.values()):
            widths, edges = np.array([seconds[at] for _, _, seconds in some]), [colour(alg) for alg, _, _ in some]
            faces = [_tint(each, strength) for each in edges]
            axis.barh(heights, widths, 0.8, left, color=faces, edgecolor=edges, hatch=hatch, linewidth=0.6)
            left += widths
        axis.set_yticks(heights, [f"{alg}, stage {stage}" for alg, stage, _ in some])
        axis.set(title=group.title, xlim=(0, 1.03 * longest))
        axis.invert_yaxis()
        axis.grid(False, axis="y")
    looks = _ACTIVITIES.items()
    legend(
        figure,
        None,
        [Patch(fc=_tint("#444", share), ec="#444", hatch=hatch, label=name) for name, (share, hatch) in looks],
    )
    caption = f"The mean step. Any recomputation counts as backward, and idle is time spent waiting.{more}"
    return Plot("stage_time", "Where each stage's time went", caption, figure)


def _seconds(study: Study, trials: pd.DataFrame) -> Iterator[tuple[str, int, list[float]]]:
    """For each algorithm and stage, those of each activity in a mean step."""
    for alg, own in by_algorithm(trials):
        steps, stages = study.table(own, "steps"), study.table(own, "stages")
        if len(steps) and set(_ACTIVITIES) <= set(stages):
            joined = stages.merge(steps[["folder", "step", "seconds"]], on=["folder", "step"])
            seconds = joined[list(_ACTIVITIES)].mul(joined["seconds"], axis=0).groupby(joined["stage"]).mean()
            yield from ((alg, stage, list(row)) for stage, row in seconds.iterrows())


def _tint(base: str, strength: float) -> tuple[float, ...]:
    return tuple(1 - strength * (1 - each) for each in to_rgb(base))


def _word(metric: str) -> str:
    return "time" if metric == "total_time" else "score"
