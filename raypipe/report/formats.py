"""A table as text, CSV, Markdown or LaTeX. In each of them, what a user named stays text."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

import pandas as pd

_WIDTH = 120
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}"} | {
    each: f"\\{each}" for each in "&%$#_{}"
}


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    frame: pd.DataFrame
    """Its index has the keys. Its columns may have two levels."""

    @property
    def keys(self) -> int:
        return int(self.frame.index.nlevels)

    @cached_property
    def heads(self) -> list[tuple[str, str]]:
        """For each column, what it shares with its neighbours, and its own name."""
        names = [*self.frame.index.names, *self.frame.columns]
        return [each if isinstance(each, tuple) else ("", each) for each in names]

    @cached_property
    def rows(self) -> list[list[Any]]:
        cells = self.frame.astype(object).itertuples(index=False, name=None)
        return [[*(key if self.keys > 1 else [key]), *row] for key, row in zip(self.frame.index, cells, strict=True)]

    @cached_property
    def numeric(self) -> list[bool]:
        return [not any(isinstance(row[at], str) for row in self.rows) for at in range(len(self.heads))]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The upper header, if there is one."""
        spans = [(name, len(list(run))) for name, run in groupby(upper for upper, _ in self.heads)]
        return spans if len(spans) > 1 else []

    @cached_property
    def texts(self) -> list[list[str]]:
        """The measured numbers under one heading have one number of decimals."""
        headings, largest = [upper or own for upper, own in self.heads], dict[str, float]()
        for heading, cell in (each for row in self.rows for each in zip(headings, row, strict=True)):
            if isinstance(cell, float) and abs(cell) < 1e9:
                largest[heading] = max(largest.get(heading, 0), abs(cell))
        columns = [
            _texts([row[at] for row in self.rows], at < self.keys, largest.get(each, 1))
            for at, each in enumerate(headings)
        ]
        return [list(row) for row in zip(*columns, strict=True)]


def printable(text: str) -> str:
    """With no control character, which a terminal would obey."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _texts(cells: list[Any], is_key: bool, largest: float) -> list[str]:
    decimals = 1 if largest >= 100 else 2 if largest >= 10 else 3

    def text(cell: Any) -> str:
        if pd.isna(cell):
            return "null" if is_key else ""
        if not isinstance(cell, float):
            return printable(str(cell))
        return f"{cell:.4g}" if is_key or largest < 0.01 or abs(cell) >= 1e9 else f"{cell:.{decimals}f}"

    return list(map(text, cells))


def as_text(table: Table) -> str:
    """Metrics that don't fit beside each other go into blocks of their own."""
    grid = [[own for _, own in table.heads], *table.texts]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    keys = list(range(table.keys))
    runs = [list(run) for _, run in groupby(range(table.keys, len(widths)), lambda at: table.heads[at][0])]
    blocks: list[list[list[int]]] = [[keys]]
    for run in runs:
        widths[run[0]] += max(0, len(table.heads[run[0]][0]) + 2 - sum(widths[at] + 2 for at in run))
        if len(blocks[-1]) > 1 and sum(widths[at] + 2 for each in (*blocks[-1], run) for at in each) > _WIDTH:
            blocks.append([keys])
        blocks[-1].append(run)

    def lines(block: list[list[int]]) -> str:
        upper = "    ".join(table.heads[run[0]][0].ljust(sum(widths[at] + 2 for at in run) - 2) for run in block)
        aligned = [str.rjust if each else str.ljust for each in table.numeric]
        body = ["    ".join("  ".join(aligned[at](row[at], widths[at]) for at in run) for run in block) for row in grid]
        return "\n".join(each.rstrip() for each in [*[upper] * bool(table.spans), *body])

    return "\n\n".join(map(lines, blocks)) + "\n"


def as_csv(table: Table) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, Real) or pd.isna(value):
            return "" if pd.isna(value) else value
        return "'" * bool(re.match(r"\s*[-=+@]|[\t\r]", str(value))) + str(value)  # or a spreadsheet would run it

    rows = [["_".join(filter(None, each)) for each in table.heads], *table.rows]
    csv.writer(text := io.StringIO(), lineterminator="\r\n").writerows([map(cell, row) for row in rows])
    return text.getvalue()


def as_markdown(table: Table) -> str:
    def line(cells: list[str]) -> str:
        escaped = (re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", each) for each in cells)
        return f"| {' | '.join(escaped)} |\n"

    rule = f"| {' | '.join('---:' if each else '---' for each in table.numeric)} |\n"
    return line([" ".join(filter(None, each)) for each in table.heads]) + rule + "".join(map(line, table.texts))


def as_latex(table: Table) -> str:
    """For the booktabs package."""

    def escaped(text: str) -> str:
        return "".join(_LATEX.get(each, each) for each in text)

    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    upper = [line([rf"\multicolumn{{{width}}}{{c}}{{{escaped(name)}}}" for name, width in table.spans])]
    lines = [
        rf"\begin{{tabular}}{{{''.join('lr'[each] for each in table.numeric)}}}",
        r"\toprule",
        *upper * bool(table.spans),
    ]
    lines += [line([escaped(own) for _, own in table.heads]), r"\midrule"]
    lines += [line(list(map(escaped, row))) for row in table.texts]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


class Format(NamedTuple):
    suffix: str
    write: Callable[[Table], str]


FORMATS = {
    "text": Format("txt", as_text),
    "csv": Format("csv", as_csv),
    "markdown": Format("md", as_markdown),
    "latex": Format("tex", as_latex),
}
