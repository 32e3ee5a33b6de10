"""Records from CSV and TSV, as people and spreadsheets save them. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from raypipe.data.records import MAX_ROW, Dialect, Record, column_name, too_long
from raypipe.errors import ConfigError
from raypipe.io.text import open_text

_DELIMITERS = ",;\t|"
_HEAD = 30  # lines in which the header is looked for
_QUOTED_LINE = re.compile(r'(?:"(?:[^"]|"")*+"|[^"\t\n]*+)(?:\t(?:"(?:[^"]|"")*+"|[^"\t\n]*+))*+\n?')


class _Layout(NamedTuple):
    delimiter: str
    first: int
    """The line at which the rows may begin."""
    names: tuple[str, ...]
    """Some may be empty: a spreadsheet saves its unused columns, and pandas its index."""
    spaced: bool = False
    """Whether the header has a space after each delimiter, as the rows then do."""
    width: int = 0
    """The cells that most rows have."""


class _Line(NamedTuple):
    number: int
    cells: list[str]
    text: str
    """As in the file. With quotes it may span several lines."""


def read_delimited(path: Path, likely: str, dialect: Dialect) -> Iterator[Record]:
    """`likely` is the delimiter that the suffix suggests."""
    layout = _find_layout(path, likely, dialect)
    quoted = layout.delimiter != "\t" or (not dialect.unquoted and _is_quoted(path, layout))
    for line in _lines(path, layout, quoted):
        if (cells := _fitted(line.cells, layout)) is None:
            raise _misfit(path, line, layout)
        if len(cells) > 1 and all(map(_is_named, cells, layout.names)):  # where files were joined
            dialect.remarks.append(f"{path}, line {line.number} repeats the header, and is skipped.")
        else:
            columns = {name: cell for name, cell in zip(layout.names, cells, strict=True) if name}
            yield Record(f"{path}, line {line.number}", columns)


def _find_layout(path: Path, likely: str, dialect: Dialect) -> _Layout:
    with open_text(path) as file:
        head = list(islice(iter(lambda: file.readline(1 << 20), ""), _HEAD))
    declared = re.fullmatch(r'"?sep=(.)"?\W*', head[0] if head else "")  # Excel's own hint
    delimiters = [declared[1]] if declared else [likely, *_DELIMITERS.replace(likely, "")]
    head = ["", *head[1:]] if declared else head
    tables = {each: [_split(text, each) for text in head] for each in delimiters}
    known = {*map(column_name, dialect.names), *map(column_name, dialect.header)}
    candidates = [
        (len(known.intersection(map(column_name, cells))), -at, _filled(cells), -rank, each)
        for rank, (each, table) in enumerate(tables.items())
        for at, cells in enumerate(table)
        if _may_be_header(table, at, known)
    ]
    matches, at, *_, delimiter = max(candidates, default=(0, 0, 0, 0, ""))
    at, is_headerless = -at, matches < min(2, len(dialect.header))
    if not matches or is_headerless:
        delimiter = max(tables, key=lambda each: _regularity(tables[each]))
        least = min(2, _usual_width(tables[delimiter]))
        at = next((at for at, cells in enumerate(tables[delimiter]) if _filled(cells) >= least), 0)
    if is_headerless:
        return _Layout(delimiter, 1 + bool(declared), tuple(map(column_name, dialect.header)))
    if skipped := [text.strip() for text, cells in zip(head[:at], tables[delimiter], strict=False) if _filled(cells)]:
        dialect.remarks.append(f"{path}: the header is on line {at + 1}, and {skipped[0][:60]!r} above it is skipped.")
    names = tuple(map(column_name, tables[delimiter][at])) if head else ()
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ConfigError(
            f"{path}, line {at + 1}: the header has the column {twice[0][:40]} twice. Rename one of them; or, if the "
            "file has no header, name its columns with data.header=[text,label]."
        )
    spaced = delimiter != "\t" and len(names) > 1 and head[at].count(f"{delimiter} ") == len(names) - 1
    return _Layout(delimiter, at + 2, names, spaced, _usual_width(tables[delimiter][at + 1 :]))


def _may_be_header(table: list[list[str]], at: int, known: set[str]) -> bool:
    """One known name could be a row's own text, so then only what looks like a title may stand above it."""
    count = len(known.intersection(map(column_name, table[at])))
    return count > 1 or (count == 1 and all(_filled(cells) < max(_filled(table[at]), 2) for cells in table[:at]))


def _is_named(cell: str, name: str) -> bool:
    return len(cell) < len(name) + 16 and column_name(cell) == name


def _split(text: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])
    return text.split(delimiter)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(table: list[list[str]]) -> int:
    counts = Counter(len(cells) for cells in table if _filled(cells))
    return max(sorted(counts), key=counts.__getitem__, default=1)


def _regularity(table: list[list[str]]) -> int:
    width = _usual_width(table)
    return sum(len(cells) == width > 1 for cells in table)


def _lines(path: Path, layout: _Layout, quoted: bool) -> Iterator[_Line]:
    """Those that are not blank."""
    with open_text(path) as file:
        number, size, taken = layout.first, 0, list[str]()

        def texts() -> Iterator[str]:
            nonlocal size
            for text in islice(iter(lambda: file.readline(MAX_ROW + 2), ""), layout.first - 1, None):
                taken.append(text)
                if (size := size + len(text)) > MAX_ROW + 1:
                    raise too_long(f"{path}, line {number}")
                yield text

        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 2))
        reader = csv.reader(texts(), delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True)
        try:
            for cells in reader if quoted else (text.removesuffix("\n").split("\t") for text in texts()):
                if _filled(cells):
                    yield _Line(number, cells, "".join(taken))
                number, size = number + len(taken), 0
                taken.clear()
        except csv.Error:
            raise ConfigError(
                f'{path}, line {number}: a cell opens with " and does not end with one. Put the whole cell in quotes, '
                'and write each quote inside it as "".'
            ) from None


def _is_quoted(path: Path, layout: _Layout) -> bool:
    """A TSV file is quoted only if all of it parses strictly that way, and no quote swallows lines that are rows."""
    try:
        for _, cells, text in _lines(path, layout, quoted=True):
            if '"' not in text:
                continue
            if not _QUOTED_LINE.fullmatch(text) or _fitted(cells, layout) is None:
                return False
            parts = text.removesuffix("\n").split("\n")
            if len(parts) > 1 < len(cells) and all(part.count("\t") == len(cells) - 1 for part in parts if part):
                return False
    except ConfigError:
        return False
    return True


def _fitted(cells: list[str], layout: _Layout) -> list[str] | None:
    """A cell for each name, by dropping or adding empty ones. A comma too many in one row may be a part of its text."""
    names, is_tabbed = layout.names, layout.delimiter == "\t"
    needed = max((at + 1 for at, name in enumerate(names) if name), default=0)
    is_usual = is_tabbed or needed == 1 or len(cells) <= max(len(names), layout.width)
    if needed <= len(cells) and is_usual and not _filled(cells[needed:]):
        return cells[:needed] + [""] * (len(names) - needed)
    filled = [cell for cell in cells if cell.strip()]
    return filled if is_tabbed and len(filled) == len(names) == needed < len(cells) else None  # a doubled tab


def _misfit(path: Path, line: _Line, layout: _Layout) -> ConfigError:
    mark = {"\t": "tab", ",": "comma", ";": "semicolon"}.get(layout.delimiter, layout.delimiter)
    count, names = len(line.cells), [name for name in layout.names if name]
    return ConfigError(
        f"{path}, line {line.number} has {count} cell{'s' * (count > 1)}, but the columns are {len(names)}: "
        f"{', '.join(names):.200}. Put quotes around a cell that holds a {mark} or a line break, or complete the row."
    )
