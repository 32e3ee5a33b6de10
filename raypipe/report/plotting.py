"""What all plots share: their style, a colour and a marker for each algorithm, a grid of panels, and the legend."""

import math
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from raypipe.report.formats import escape_unprintable
from raypipe.report.trials import TrialSet, format_settings, select_varied_columns
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.labelsize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "legend.frameon": False,
    "text.parse_math": False,  # A $ in a name is text.
    "pdf.fonttype": 42,
    "savefig.dpi": 170,
}
"""The matplotlib settings under which plots are drawn and saved."""

MIN_WIDTH_INCHES = 6.0
MAX_WIDTH_INCHES = 13.0
_MAX_PANELS = 9


class Plot(NamedTuple):
    """A figure of the report."""

    name: str
    """The stem of its file names."""
    title: str
    caption: str
    figure: Figure


class Panel(NamedTuple):
    """The trials that one pair of axes shows."""

    title: str
    trials: pd.DataFrame


class AlgorithmStyle(NamedTuple):
    """How an algorithm is drawn."""

    colour: str
    marker: str


# An algorithm looks the same in every report. The commonest have the colours of Okabe and Ito, which colour-blind
# readers can tell apart. Legends and bars follow this order.
_ALGORITHM_STYLES = {
    "seq": AlgorithmStyle("#999999", "X"),
    "gpipe": AlgorithmStyle("#0072b2", "o"),
    "1f1b": AlgorithmStyle("#332288", "s"),
    "interleaved": AlgorithmStyle("#88ccaa", "D"),
    "zero_bubble": AlgorithmStyle("#56b4e9", "v"),
    "sync": AlgorithmStyle("#004d40", "<"),
    "ddp": AlgorithmStyle("#6b6b00", ">"),
    "stale": AlgorithmStyle("#d55e00", "^"),
    "pipedream": AlgorithmStyle("#009e73", "s"),
    "2bw": AlgorithmStyle("#b8b83a", "P"),
    "msnag": AlgorithmStyle("#e69f00", "D"),
    "aggmsnag": AlgorithmStyle("#cc79a7", "v"),
    "msnag_ws": AlgorithmStyle("#8c510a", "p"),
    "aggmsnag_ws": AlgorithmStyle("#882255", "h"),
    "stale_ga": AlgorithmStyle("#ff9d80", "*"),
    "pipedream_ga": AlgorithmStyle("#66c21f", "X"),
    "msnag_ga": AlgorithmStyle("#d9c27a", "o"),
    "aggmsnag_ga": AlgorithmStyle("#aa44dd", "<"),
    "msnag_ws_ga": AlgorithmStyle("#b30000", ">"),
    "aggmsnag_ws_ga": AlgorithmStyle("#222222", "P"),
}


def get_style(alg: str) -> AlgorithmStyle:
    """Return an algorithm's colour and marker."""
    return list(_ALGORITHM_STYLES.values())[_find_style_index(alg)]


def _find_style_index(alg: str) -> int:
    """Return the index of an algorithm's style. Synonyms share one, and an unknown name gets one by its hash."""
    for index, name in enumerate(_ALGORITHM_STYLES):
        is_synonym = alg in ASYNC_ALGORITHMS and ASYNC_ALGORITHMS[alg] == ASYNC_ALGORITHMS.get(name)
        if name == alg or is_synonym:
            return index
    return zlib.crc32(alg.encode()) % len(_ALGORITHM_STYLES)


def list_algorithms(trials: pd.DataFrame) -> list[str]:
    """Return the algorithms of `trials`, in the order in which plots show them."""
    return sorted(trials["alg"].unique(), key=_find_style_index)


def split_by_algorithm(trials: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each algorithm with its trials, in the order in which plots show them."""
    for alg in list_algorithms(trials):
        yield alg, trials[trials["alg"] == alg]


def compute_offset(alg: str, algs: list[str], spread: float) -> float:
    """Return how far to shift an algorithm's points along x, so that `algs` lie side by side across `spread`."""
    return spread * ((algs.index(alg) + 0.5) / len(algs) - 0.5)


def drop_non_finite(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the rows of `table` whose value in `column` is finite."""
    return table[np.isfinite(table[column])]


def list_panel_keys(trial_set: TrialSet) -> list[str]:
    """Return the group keys that tell panels apart: those that vary, except `alg`, which the colours show."""
    keys = [key for key in trial_set.group_keys if key != "alg"]
    return select_varied_columns(trial_set.trials, keys)


def split_into_panels(
    trial_set: TrialSet, keys: Sequence[str] | None = None, max_panels: int = _MAX_PANELS
) -> tuple[list[Panel], str]:
    """Return a panel for each combination of `keys`, which default to `list_panel_keys`.

    Also return a sentence to append to the caption if some did not fit, or else "".
    """
    columns = dict.fromkeys(["folder", "alg", *trial_set.group_keys, trial_set.score, "total_time"])
    trials = trial_set.trials[list(columns)]
    if keys is None:
        keys = list_panel_keys(trial_set)
    if not keys:
        return [Panel("", trials)], ""

    panels = []
    for values, panel_trials in trials.groupby(keys, dropna=False):
        panels.append(Panel(wrap_label(format_settings(keys, values)), panel_trials))
    if len(panels) <= max_panels:
        return panels, ""
    return panels[:max_panels], f" These are the first {max_panels} of {len(panels)} combinations of settings."


def wrap_label(text: str, width: int = 38) -> str:
    """Return `text` on at most three lines of `width` characters."""
    return "\n".join(textwrap.wrap(escape_unprintable(text), width, max_lines=3, placeholder=" ..."))


def make_grid(
    panel_count: int,
    x_label: str,
    y_label: str,
    columns: int | None = None,
    row_inches: float = 2.5,
    share_y: bool = True,
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a grid of panels, and their axes row by row. Only the outer axes are labelled."""
    if columns is None:
        columns = 2 if panel_count == 4 else min(panel_count, 3)
    rows = math.ceil(panel_count / columns)
    width = max(MIN_WIDTH_INCHES, 0.6 + min(3.1 * columns, MAX_WIDTH_INCHES))
    height = 0.9 + max(3.0, row_inches * rows)
    figure = Figure((width, height), layout="constrained")
    axes = list(figure.subplots(rows, columns, sharey=share_y, squeeze=False).flat)
    for index, ax in enumerate(axes):
        ax.set_visible(index < panel_count)
        has_no_panel_below = index + columns >= panel_count
        if has_no_panel_below:
            ax.set_xlabel(wrap_label(x_label))
        if index % columns == 0:
            ax.set_ylabel(wrap_label(y_label, width=32))
    return figure, axes[:panel_count]


def make_line_handles(trials: pd.DataFrame) -> list[Artist]:
    """Return a legend entry for each algorithm of `trials`."""
    handles: list[Artist] = []
    for alg in list_algorithms(trials):
        style = get_style(alg)
        handles.append(Line2D([], [], color=style.colour, marker=style.marker, linewidth=2, label=alg))
    return handles


def add_legend(figure: Figure, handles: Sequence[Artist]) -> None:
    """Add a legend above the panels, where it hides nothing, in as few rows as fit and of about equal length."""
    longest_label = max(len(str(handle.get_label())) for handle in handles)
    entry_inches = 0.55 + 0.075 * longest_label
    max_columns = max(1, int(figure.get_figwidth() / entry_inches))
    rows = math.ceil(len(handles) / max_columns)
    figure.legend(handles=handles, loc="outside upper center", ncols=math.ceil(len(handles) / rows))
