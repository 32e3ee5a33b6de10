"""Records from CSV and TSV files, as people and spreadsheets save them. Every cell stays text.

The first lines of a file give its layout: the delimiter, the header, and where the rows start. The standard library's
`csv` then parses the rows, and each is checked against the header, so that a stray quote or comma is an error and not
a changed row.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from raypipe.data.records import MAX_ROW_CHARACTERS, ReadOptions, Record, RowTooLongError, normalize_column_name
from raypipe.errors import ConfigError
from raypipe.io.text import open_text
from raypipe.messages import plural

_USUAL_DELIMITERS = ",;\t|"
_DELIMITER_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", " ": "space"}
_HEAD_LINES = 30  # the header is looked for among these
_MAX_HEAD_LINE_CHARACTERS = 1 << 20
EXCEL_DELIMITER_HINT = re.compile(r'"?sep=(.)"?\W*')
_TSV_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t\n]*+)'  # wholly in quotes, or free of them
_STRICTLY_QUOTED_TSV_ROW = re.compile(rf"{_TSV_CELL}(?:\t{_TSV_CELL})*+\n?")

_Table = list[list[str]]
"""The first lines of a file, split into cells by one delimiter."""


@dataclass(frozen=True)
class _TableLayout:
    """How the rows of one file are to be read."""

    delimiter: str
    first_row_line: int
    """The number of the first line after the header."""
    names: tuple[str, ...]
    """The column names. Some may be empty: a spreadsheet saves its unused columns, and pandas its index."""
    has_space_after_delimiter: bool = False
    """Whether the header has a space after each delimiter, as the rows then do."""
    usual_width: int = 0
    """The number of cells that most rows have."""
    written_names: tuple[str, ...] = ()
    """The column names as the header or `data.header` spells them."""

    @cached_property
    def named_width(self) -> int:
        """The number of columns up to the last one that has a name."""
        return max((index + 1 for index, name in enumerate(self.names) if name), default=0)


class _HeaderCandidate(NamedTuple):
    """A line that may be the header, when it is split by `delimiter`."""

    delimiter: str
    line_index: int
    known_names: int
    """How many of its cells are column names that the task knows."""
    filled_cells: int


class _ParsedRow(NamedTuple):
    """A row's cells, before they are matched with the columns."""

    line: int
    cells: list[str]
    text: str
    """The row as it is in the file. With quotes it may span several lines."""


def read_csv(path: Path, likely_delimiter: str, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of a CSV or TSV file. `likely_delimiter` is the one that its suffix suggests."""
    with open_text(path, options.encoding, options.remarks) as file:
        layout = _find_layout(path, file, likely_delimiter, options)
        is_quoted = layout.delimiter != "\t" or (not options.unquoted and _is_quoted_tsv(path, file, layout))
        for row in _parse_rows(path, file, layout, is_quoted):
            cells = _fit_to_columns(row.cells, layout)
            if cells is None:
                raise _cell_count_error(path, row, layout)
            if len(cells) > 1 and all(map(_is_column_name, cells, layout.names)):  # where files were joined
                options.remarks.append(f"{path}, line {row.line} repeats the header, and is skipped.")
                continue
            columns = {name: cell for name, cell in zip(layout.names, cells, strict=True) if name}
            yield Record(f"{path}, line {row.line}", columns, written_names=layout.written_names)


def _find_layout(path: Path, file: IO[str], likely_delimiter: str, options: ReadOptions) -> _TableLayout:
    """Find the delimiter and the header from the first lines of a file."""
    head = list(islice(read_lines(file, _MAX_HEAD_LINE_CHARACTERS), _HEAD_LINES))
    delimiters = [likely_delimiter, *_USUAL_DELIMITERS.replace(likely_delimiter, "")]
    first_line_number = 1
    hint = EXCEL_DELIMITER_HINT.fullmatch(head[0]) if head else None
    if hint:
        delimiters = [hint[1]]
        head[0] = ""
        first_line_number = 2
    if options.delimiter:
        delimiters = [options.delimiter]
    tables = {delimiter: _split_lines(head, delimiter) for delimiter in delimiters}

    header = _find_header(tables, options)
    given_names = tuple(map(normalize_column_name, options.header))
    if header.known_names < min(2, len(given_names)):
        delimiter = _find_most_regular_delimiter(tables)
        return _TableLayout(delimiter, first_line_number, given_names, written_names=options.header)
    filled_rows = [cells for cells in tables[header.delimiter] if _count_filled(cells)]
    if options.guess_header and filled_rows and not header.known_names and (guess := options.guess_header(filled_rows)):
        options.remarks.append(f"{path} has no header, and its columns are read as: {', '.join(filter(None, guess))}.")
        return _TableLayout(header.delimiter, first_line_number, guess)

    delimiter = header.delimiter
    table = tables[delimiter]
    header_line = header.line_index + 1
    for text, cells in zip(head[: header.line_index], table, strict=False):
        if _count_filled(cells):
            title = text.strip()[:60]
            options.remarks.append(f"{path}: the header is on line {header_line}, and {title!r} above it is skipped.")
            break
    names = tuple(map(normalize_column_name, table[header.line_index])) if head else ()
    _check_unique_names(names, f"{path}, line {header_line}")
    has_spaces = (
        delimiter != "\t" and len(names) > 1 and head[header.line_index].count(f"{delimiter} ") == len(names) - 1
    )
    return _TableLayout(
        delimiter=delimiter,
        first_row_line=header_line + 1,
        names=names,
        has_space_after_delimiter=has_spaces,
        usual_width=_find_usual_width(table[header.line_index + 1 :]),
        written_names=tuple(table[header.line_index]) if head else (),
    )


def _find_header(tables: dict[str, _Table], options: ReadOptions) -> _HeaderCandidate:
    """Return the line with the most known column names or, if none has any, the first that is not a title."""
    known = set(map(normalize_column_name, [*options.known_columns, *options.header]))
    candidates = []
    for delimiter, table in tables.items():
        for index, cells in enumerate(table):
            known_names = len(known.intersection(map(normalize_column_name, cells)))
            # One known name could be a row's own text, so then only what looks like a title may stand above it.
            if known_names > 1 or (known_names == 1 and _has_only_titles_above(table, index)):
                candidates.append(_HeaderCandidate(delimiter, index, known_names, _count_filled(cells)))
    if candidates:  # of equals, `max` takes the first, which has the likeliest delimiter
        return max(candidates, key=lambda line: (line.known_names, -line.line_index, line.filled_cells))

    delimiter = _find_most_regular_delimiter(tables)
    min_filled = min(2, _find_usual_width(tables[delimiter]))
    for index, cells in enumerate(tables[delimiter]):
        if _count_filled(cells) >= min_filled:
            return _HeaderCandidate(delimiter, index, known_names=0, filled_cells=_count_filled(cells))
    return _HeaderCandidate(delimiter, line_index=0, known_names=0, filled_cells=0)


def _has_only_titles_above(table: _Table, index: int) -> bool:
    min_row_cells = max(_count_filled(table[index]), 2)
    return all(_count_filled(cells) < min_row_cells for cells in table[:index])


def _find_most_regular_delimiter(tables: dict[str, _Table]) -> str:
    """Return the delimiter that splits the most lines into the same number of cells, more than one."""

    def count_regular_lines(delimiter: str) -> int:
        width = _find_usual_width(tables[delimiter])
        if width == 1:
            return 0
        return sum(len(cells) == width for cells in tables[delimiter])

    return max(tables, key=count_regular_lines)


def _find_usual_width(table: _Table) -> int:
    """Return the number of cells that most lines have; of equally common numbers, the smallest."""
    counts = Counter(len(cells) for cells in table if _count_filled(cells))
    return max(sorted(counts), key=counts.__getitem__, default=1)


def _check_unique_names(names: tuple[str, ...], where: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ConfigError(
                f"{where}: the header has the column {name[:40]} twice. Rename one of them; or, if the file has no "
                "header, name its columns with data.header=[text,label]."
            )


def _split_lines(lines: list[str], delimiter: str) -> _Table:
    """Split each line by itself, so that an open quote does not reach into the next."""
    table = []
    for line in lines:
        try:
            table.append(next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), []))
        except csv.Error:
            table.append(line.split(delimiter))
    return table


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def read_lines(file: IO[str], max_characters: int) -> Iterator[str]:
    """Yield the lines of a file from its start. One that is longer than `max_characters` comes in several pieces."""
    file.seek(0)
    while line := file.readline(max_characters):
        yield line


def _parse_rows(path: Path, file: IO[str], layout: _TableLayout, is_quoted: bool) -> Iterator[_ParsedRow]:
    """Yield the rows after the header that are not blank. Unless `is_quoted`, each line is split at its tabs."""
    line_number = layout.first_row_line
    row_lines: list[str] = []
    row_characters = 0

    def feed_lines() -> Iterator[str]:
        """Yield lines to the parser, and keep those of the row that it is reading."""
        nonlocal row_characters
        for line in islice(read_lines(file, MAX_ROW_CHARACTERS + 2), layout.first_row_line - 1, None):
            row_lines.append(line)
            row_characters += len(line)
            if row_characters > MAX_ROW_CHARACTERS + 1:
                raise RowTooLongError.at(f"{path}, line {line_number}")
            yield line

    rows: Iterator[list[str]]
    if is_quoted:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 2))
        rows = csv.reader(
            feed_lines(), delimiter=layout.delimiter, skipinitialspace=layout.has_space_after_delimiter, strict=True
        )
    else:
        rows = (line.removesuffix("\n").split("\t") for line in feed_lines())
    try:
        for cells in rows:
            if _count_filled(cells):
                yield _ParsedRow(line_number, cells, "".join(row_lines))
            line_number += len(row_lines)
            row_lines.clear()
            row_characters = 0
    except csv.Error:
        raise ConfigError(
            f'{path}, line {line_number}: a cell opens with " and does not end with one. Put the whole cell in '
            f'quotes, and write each quote inside it as "". {_suggest_delimiter(layout)}'
        ) from None


def _is_quoted_tsv(path: Path, file: IO[str], layout: _TableLayout) -> bool:
    """Return whether all of a TSV file parses strictly with quotes, and no quote swallows lines that are rows."""
    try:
        for row in _parse_rows(path, file, layout, is_quoted=True):
            if '"' not in row.text:
                continue
            if not _STRICTLY_QUOTED_TSV_ROW.fullmatch(row.text) or _fit_to_columns(row.cells, layout) is None:
                return False
            if _swallows_rows(row):
                return False
    except ConfigError:
        return False
    return True


def _swallows_rows(row: _ParsedRow) -> bool:
    """Return whether a quoted TSV row spans several lines, each of which has the tabs of a whole row."""
    lines = row.text.removesuffix("\n").split("\n")
    if len(lines) == 1 or len(row.cells) == 1:
        return False
    return all(line.count("\t") == len(row.cells) - 1 for line in lines if line)


def _fit_to_columns(cells: list[str], layout: _TableLayout) -> list[str] | None:
    """Return one cell for each column, dropping or adding only empty cells, or None if that can't be done."""
    column_count = len(layout.names)
    named_width = layout.named_width
    is_tsv = layout.delimiter == "\t"
    # A comma too many in one row may be a part of its text, which would shift the cells after it.
    may_drop_empty_cells = is_tsv or named_width == 1 or len(cells) <= max(column_count, layout.usual_width)
    if len(cells) >= named_width and may_drop_empty_cells and not _count_filled(cells[named_width:]):
        return cells[:named_width] + [""] * (column_count - named_width)

    if is_tsv and column_count == named_width and len(cells) > column_count:  # a tab may have been doubled
        filled = [cell for cell in cells if cell.strip()]
        if len(filled) == column_count:
            return filled
    return None


def _is_column_name(cell: str, name: str) -> bool:
    """Return whether a cell spells `name`. The test of its length spares normalizing every long text."""
    return len(cell) < len(name) + 16 and normalize_column_name(cell) == name


def _cell_count_error(path: Path, row: _ParsedRow, layout: _TableLayout) -> ConfigError:
    names = [name for name in layout.names if name]
    return ConfigError(
        f"{path}, line {row.line} has {plural(len(row.cells), 'cell')}, but the columns are {len(names)}: "
        f"{', '.join(names):.200}. Put quotes around a cell that holds a {_name_delimiter(layout)} or a line break, "
        f"or complete the row. {_suggest_delimiter(layout)}"
    )


def _name_delimiter(layout: _TableLayout) -> str:
    return _DELIMITER_NAMES.get(layout.delimiter, layout.delimiter)


def _suggest_delimiter(layout: _TableLayout) -> str:
    return f"If it is not a {_name_delimiter(layout)} that separates the cells, set data.delimiter."
