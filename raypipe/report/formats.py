"""A report's tables, and writing them as text, CSV, Markdown or LaTeX.

Cells may hold names that a user chose, so each format escapes whatever its reader would take for markup or a command.
"""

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

_MAX_TEXT_WIDTH = 120
_COLUMN_GAP = "  "
_HEADING_GAP = "    "
# Numbers outside this range are written with significant digits, and not with a fixed number of decimals.
_MIN_FIXED_POINT = 0.01
_MAX_FIXED_POINT = 1e9

_SPREADSHEET_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # An underscore inside a word is harmless.
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "[": "{[}",
        "*": "{*}",
        "&": r"\&",
        "%": r"\%",
        "$": r"\$",
        "#": r"\#",
        "_": r"\_",
        "{": r"\{",
        "}": r"\}",
    }
)


class ReportColumn(NamedTuple):
    """A column's header, which may have two levels."""

    heading: str
    """The upper level, which neighbouring columns share, such as "acc". It is "" if there is none."""
    name: str
    """The lower level, such as "mean"."""

    def join(self, separator: str) -> str:
        """Return both levels as one name."""
        return separator.join(level for level in self if level)


@dataclass(frozen=True)
class ReportTable:
    """A table of the report. Its first columns are keys, which come from the index of `frame`."""

    name: str
    """The stem of its file names."""
    title: str
    note: str
    """A sentence that explains the table, or ""."""
    frame: pd.DataFrame
    """The data. Its columns may have two levels."""

    @property
    def key_count(self) -> int:
        """The number of key columns."""
        return int(self.frame.index.nlevels)

    @cached_property
    def columns(self) -> list[ReportColumn]:
        """The header of each column."""
        columns = []
        for label in [*self.frame.index.names, *self.frame.columns]:
            heading, name = label if isinstance(label, tuple) else ("", label)
            columns.append(ReportColumn(heading, name))
        return columns

    @property
    def headings(self) -> list[tuple[str, int]]:
        """Each heading of the upper header, with the number of columns under it. Empty if there is no upper header."""
        headings = []
        for heading, columns in groupby(self.columns, key=lambda column: column.heading):
            headings.append((heading, len(list(columns))))
        return headings if len(headings) > 1 else []

    @cached_property
    def rows(self) -> list[list[Any]]:
        """The values of each row."""
        rows = []
        cells_by_row = self.frame.astype(object).itertuples(index=False, name=None)
        for index, cells in zip(self.frame.index, cells_by_row, strict=True):
            keys = index if self.key_count > 1 else [index]
            rows.append([*keys, *cells])
        return rows

    @cached_property
    def is_numeric(self) -> list[bool]:
        """Whether each column is free of strings, and so is aligned to the right."""
        is_numeric = [True] * len(self.columns)
        for row in self.rows:
            for index, value in enumerate(row):
                if isinstance(value, str):
                    is_numeric[index] = False
        return is_numeric

    @cached_property
    def text_rows(self) -> list[list[str]]:
        """The values of each row as text. All measured numbers under one heading have the same number of decimals."""
        headings = [column.heading or column.name for column in self.columns]
        largest: dict[str, float] = {}
        for row in self.rows:
            for heading, value in zip(headings, row, strict=True):
                if isinstance(value, float) and abs(value) < _MAX_FIXED_POINT:
                    largest[heading] = max(largest.get(heading, 0), abs(value))

        text_rows = []
        for row in self.rows:
            cells = []
            for index, value in enumerate(row):
                cells.append(
                    _format_cell(value, is_key=index < self.key_count, largest=largest.get(headings[index], 1))
                )
            text_rows.append(cells)
        return text_rows


def _format_cell(value: Any, is_key: bool, largest: float) -> str:
    """Return a value as text. `largest`, the largest magnitude under its heading, sets the number of decimals."""
    if pd.isna(value):
        return "null" if is_key else ""
    if not isinstance(value, float):
        return escape_unprintable(str(value))
    if is_key or largest < _MIN_FIXED_POINT or abs(value) >= _MAX_FIXED_POINT:
        return f"{value:.4g}"
    if largest >= 100:
        return f"{value:.1f}"
    if largest >= 10:
        return f"{value:.2f}"
    return f"{value:.3f}"


def escape_unprintable(text: str) -> str:
    """Return `text` with its control characters escaped, since a terminal would obey them."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def to_text(table: ReportTable) -> str:
    """Return the table in aligned columns. Headings that don't fit side by side go into blocks, one below another."""
    names = [column.name for column in table.columns]
    widths = [max(map(len, cells)) for cells in zip(names, *table.text_rows, strict=True)]

    # A column group is the indices of the columns under one heading. Every block starts with the group of the keys.
    key_group = list(range(table.key_count))
    value_indices = range(table.key_count, len(table.columns))
    blocks = [[key_group]]
    for heading, indices in groupby(value_indices, key=lambda index: table.columns[index].heading):
        group = list(indices)
        widths[group[0]] += max(0, len(heading) - _measure_group(group, widths))
        block_width = sum(_measure_group(member, widths) + len(_COLUMN_GAP) for member in [*blocks[-1], group])
        if len(blocks[-1]) > 1 and block_width > _MAX_TEXT_WIDTH:
            blocks.append([key_group])
        blocks[-1].append(group)
    return "\n\n".join(_format_text_block(table, block, widths) for block in blocks) + "\n"


def _measure_group(group: list[int], widths: list[int]) -> int:
    """Return the width of neighbouring columns, with the gaps between them."""
    return sum(widths[index] for index in group) + len(_COLUMN_GAP) * (len(group) - 1)


def _format_text_block(table: ReportTable, groups: list[list[int]], widths: list[int]) -> str:
    """Return the header and all rows of the table, but only for these groups of columns."""

    def align(cells: list[str], index: int) -> str:
        if table.is_numeric[index]:
            return cells[index].rjust(widths[index])
        return cells[index].ljust(widths[index])

    lines = []
    if table.headings:
        headings = [table.columns[group[0]].heading.ljust(_measure_group(group, widths)) for group in groups]
        lines.append(_HEADING_GAP.join(headings))
    names = [column.name for column in table.columns]
    for cells in [names, *table.text_rows]:
        group_texts = []
        for group in groups:
            group_texts.append(_COLUMN_GAP.join(align(cells, index) for index in group))
        lines.append(_HEADING_GAP.join(group_texts))
    return "\n".join(line.rstrip() for line in lines)


def to_csv(table: ReportTable) -> str:
    """Return the table as CSV, with numbers at their full precision."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\r\n")
    header = [column.join("_") for column in table.columns]
    for row in [header, *table.rows]:
        writer.writerow(map(_escape_csv, row))
    return text.getvalue()


def _escape_csv(value: Any) -> Any:
    if pd.isna(value):
        return ""
    if isinstance(value, Real):
        return value
    text = str(value)
    if _SPREADSHEET_FORMULA.match(text):
        return f"'{text}"  # Without the quote, a spreadsheet would run it.
    return text


def to_markdown(table: ReportTable) -> str:
    """Return the table in GitHub's Markdown."""
    header = [column.join(" ") for column in table.columns]
    alignments = ["---:" if is_numeric else "---" for is_numeric in table.is_numeric]
    return "".join(map(_format_markdown_row, [header, alignments, *table.text_rows]))


def _format_markdown_row(cells: list[str]) -> str:
    escaped = [_MARKDOWN_SPECIAL.sub(r"\\\g<0>", cell) for cell in cells]
    return f"| {' | '.join(escaped)} |\n"


def to_latex(table: ReportTable) -> str:
    """Return the table as a LaTeX `tabular` for the booktabs package."""
    alignments = "".join("r" if is_numeric else "l" for is_numeric in table.is_numeric)
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
    if table.headings:
        cells = []
        for heading, width in table.headings:
            cells.append(rf"\multicolumn{{{width}}}{{c}}{{{heading.translate(_LATEX_ESCAPES)}}}")
        lines.append(" & ".join(cells) + r" \\")
    lines.append(_format_latex_row([column.name for column in table.columns]))
    lines.append(r"\midrule")
    lines.extend(map(_format_latex_row, table.text_rows))
    lines += [r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _format_latex_row(cells: list[str]) -> str:
    return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"


class TableFormat(NamedTuple):
    """One of the choices of `--format`."""

    extension: str
    """The file extension, without its dot."""
    render: Callable[[ReportTable], str]
    """The function that returns a table in this format."""


TABLE_FORMATS = {
    "text": TableFormat("txt", to_text),
    "csv": TableFormat("csv", to_csv),
    "markdown": TableFormat("md", to_markdown),
    "latex": TableFormat("tex", to_latex),
}
