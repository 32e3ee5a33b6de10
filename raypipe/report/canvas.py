"""What all plots share: their style, a colour for each algorithm, and a panel for each group."""

import textwrap
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from raypipe.report.formats import printable
from raypipe.report.study import Study, described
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
    "text.parse_math": False,  # a $ in a name is text
    "pdf.fonttype": 42,
    "savefig.dpi": 170,
}
MOST_PANELS = 9

# The same in every report. The commonest algorithms have the colours of Okabe and Ito, which colour-blind readers can
# tell apart.
_COLOURS = {
    **{"seq": "#999999", "gpipe": "#0072b2", "1f1b": "#332288", "interleaved": "#88ccaa", "zero_bubble": "#56b4e9"},
    **{"sync": "#004d40", "ddp": "#6b6b00", "stale": "#d55e00", "pipedream": "#009e73", "2bw": "#b8b83a"},
    **{"msnag": "#e69f00", "aggmsnag": "#cc79a7", "msnag_ws": "#8c510a", "aggmsnag_ws": "#882255"},
    **{"stale_ga": "#ff9d80", "pipedream_ga": "#66c21f", "msnag_ga": "#d9c27a", "aggmsnag_ga": "#aa44dd"},
    **{"msnag_ws_ga": "#b30000", "aggmsnag_ws_ga": "#222222"},
}
_MARKERS = "XosDv<>^sPDvph*Xo<>P"


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


class Panel(NamedTuple):
    title: str
    trials: pd.DataFrame


def _place(alg: str) -> int:
    """A synonym has the place of the algorithm that it stands for."""
    same = (
        at
        for at, name in enumerate(_COLOURS)
        if name == alg or ASYNC_ALGORITHMS.get(name, 0) == ASYNC_ALGORITHMS.get(alg, 1)
    )
    return next(same, zlib.crc32(alg.encode()) % len(_COLOURS))


def colour(alg: str) -> str:
    return list(_COLOURS.values())[_place(alg)]


def marker(alg: str) -> str:
    return _MARKERS[_place(alg)]


def algorithms(trials: pd.DataFrame) -> list[str]:
    return sorted(trials["alg"].unique(), key=_place)


def by_algorithm(trials: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    return ((alg, trials[trials["alg"] == alg]) for alg in algorithms(trials))


def varied_keys(study: Study) -> list[str]:
    return [key for key in study.by if key != "alg" and study.trials[key].nunique(dropna=False) > 1]


def panels(study: Study, keys: Sequence[str] | None = None, most: int = MOST_PANELS) -> tuple[list[Panel], str]:
    """One for each combination of `keys`, and a sentence if there are too many to show."""
    trials = study.trials[list(dict.fromkeys(["folder", "alg", *study.by, study.score, "total_time"]))]
    if not (keys := varied_keys(study) if keys is None else keys):
        return [Panel("", trials)], ""
    found = [Panel(label(described(keys, values)), each) for values, each in trials.groupby(keys, dropna=False)]
    return found[:most], f" These are the first {most} of {len(found)} combinations of settings." * (len(found) > most)


def label(text: str, width: int = 38) -> str:
    return "\n".join(textwrap.wrap(printable(text), width, max_lines=3, placeholder=" ..."))


def grid(
    count: int, x: str, y: str, columns: int = 0, height: float = 2.5, share_y: bool = True
) -> tuple[Figure, list[Any]]:
    columns = columns or (2 if count == 4 else min(count, 3))
    rows = -(-count // columns)
    figure = Figure((max(6.0, 0.6 + min(3.1 * columns, 13)), 0.9 + max(3.0, height * rows)), layout="constrained")
    axes = list(figure.subplots(rows, columns, sharey=share_y, squeeze=False).flat)
    for at, each in enumerate(axes):
        each.set_visible(at < count)
        each.set(xlabel=label(x) if at + columns >= count else "", ylabel="" if at % columns else label(y, 32))
    return figure, axes[:count]


def legend(figure: Figure, trials: pd.DataFrame | None, more: Sequence[Any] = ()) -> None:
    """Above the panels, where it hides nothing."""
    algs = [] if trials is None else algorithms(trials)
    handles = [Line2D([], [], color=colour(each), marker=marker(each), lw=2, label=each) for each in algs]
    handles += more
    fitting = int(figure.get_figwidth() / (0.55 + 0.075 * max(len(str(each.get_label())) for each in handles)))
    figure.legend(
        handles=handles, loc="outside upper center", ncols=-(-len(handles) // -(-len(handles) // max(1, fitting)))
    )
