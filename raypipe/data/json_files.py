"""Records from JSON. The content tells the form, whatever the suffix, and a file may be larger than memory."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from raypipe.data.records import MAX_ROW, Record, TooLongError, record_of, too_long
from raypipe.errors import ConfigError
from raypipe.io.text import open_text
from raypipe.messages import first_line

_BLOCK = 1 << 16
_TOKEN = 16  # characters within which a number, a word or an escape may have been cut
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have a byte order mark at each join
_WRAPPERS = ("data", "rows", "records", "examples", "items", "instances")

Numbered = Iterator[tuple[int | None, Any]]
"""Rows with their lines."""


def read_json(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        rows = _lines(path, file) if _has_lines(file) else _Document(path, file).rows()
        for number, (line, row) in enumerate(rows, start=1):
            yield record_of(f"{path}, row {number}" + (f" (line {line})" if line not in (None, number) else ""), row)


def _has_lines(file: IO[str]) -> bool:
    """Whether the first line holds a whole object, and another follows."""
    lines = filter(None, (line.strip() for line in iter(lambda: file.readline(MAX_ROW), "")))
    first, second = next(lines, ""), next(lines, "")
    file.seek(0)
    return first.startswith("{") and first.endswith("}") and second.lstrip("\ufeff").startswith("{")


def _lines(path: Path, file: IO[str]) -> Numbered:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 2), ""), start=1):
        if len(line) > MAX_ROW + 1:
            raise too_long(f"{path}, line {number}")
        if text := line.lstrip("\ufeff").strip():
            try:
                yield number, _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise _invalid(path, number, error) from None


class _Document:
    """An array of rows, an object that holds one, a table by columns, or indented objects one after another."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Numbered:
        for number in count():
            if not (first := self._peek()):
                return
            if first == "[":
                yield from self._array()
            elif first == "{" and not number:
                yield from self._first_object()
            else:
                yield self._line, self._value()

    def _first_object(self) -> Numbered:
        line, members, wraps = self._line, list[tuple[str, Any]](), False
        for _ in self._items("{", "}"):
            if self._peek() != '"':
                raise self._expected("a name in double quotes")
            key = self._value()
            self._take(":")
            if key.lower() in _WRAPPERS and not wraps and self._opens_rows():
                wraps = True
                yield from self._array()
            else:
                members.append((key, self._member(key)))
        if wraps:
            return
        try:
            row = _without_repeats(members)
        except ValueError as error:
            raise _invalid(self._path, line, error) from None
        table = None if self._peek() else _by_columns(row)
        yield from [(line, row)] if table is None else ((None, each) for each in table)

    def _member(self, key: str) -> Any:
        is_column = self._peek() in ("[", "{")
        try:
            return self._value()
        except TooLongError:
            if not is_column:
                raise
            raise ConfigError(
                f"{self._path}: {key:.40} is over {MAX_ROW >> 20} million characters long. Save a table of this size "
                'with a row on each line, as pandas does with to_json(orient="records", lines=True).'
            ) from None

    def _opens_rows(self) -> bool:
        if self._peek() != "[":
            return False
        self._read(_BLOCK)
        return self._text[self._at + 1 :].lstrip().startswith("{")

    def _array(self) -> Numbered:
        for _ in self._items("[", "]"):
            self._peek()
            yield self._line, self._value()

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each item. A comma after the last is let pass."""
        self._take(opening)
        while self._peek() != closing:
            yield
            if self._peek() != closing:
                self._take(",")
        self._take(closing)

    def _value(self) -> Any:
        self._peek()
        while (found := self._try_value()) is None:
            pass
        value, end = found
        if end - self._at > MAX_ROW:
            raise too_long(f"{self._path}, line {self._line}")
        self._advance(end)
        return value

    def _try_value(self) -> tuple[Any, int] | None:
        """None if the text at hand may have cut the value short, in which case more has been read."""
        held = len(self._text) - self._at
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos + _TOKEN > len(self._text)
            if is_cut and held > MAX_ROW:
                raise too_long(f"{self._path}, line {self._line}") from None
            if is_cut and self._read(max(held, _BLOCK)):
                return None
            raise _invalid(self._path, self._line + self._text.count("\n", self._at, error.pos), error) from None
        except (ValueError, RecursionError) as error:
            raise _invalid(self._path, self._line, error) from None
        return None if end + _TOKEN > len(self._text) and self._read(_BLOCK) else (value, end)

    def _peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read(_BLOCK):
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> None:
        if self._peek() != character:
            raise self._expected(f"'{character}'")
        self._at += 1

    def _expected(self, what: str) -> ConfigError:
        return _invalid(self._path, self._line, ValueError(f"Expecting {what}"))

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self, size: int) -> bool:
        if more := self._file.read(size):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _by_columns(table: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of `{"text": [...], "label": [...]}`, or of pandas's `{"text": {"0": ...}}`. None for a single row."""
    columns = list(table.values())
    if columns and all(isinstance(each, dict) and each and each.keys() == columns[0].keys() for each in columns):
        columns = [[each[key] for key in columns[0]] for each in columns]
    elif not all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns) or not any(
        isinstance(cell, str | list) for each in columns for cell in each[:1]
    ):
        return None
    return [dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    if len(found) < len(members):
        keys = [key for key, _ in members]
        raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)!r} is given twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _invalid(path: Path, line: int, error: Exception) -> ConfigError:
    reason = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", first_line(error))
    return ConfigError(f"{path}, line {line}: this is not valid JSON ({reason}). Correct or remove that line.")
