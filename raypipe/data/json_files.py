"""Records from JSON and JSON Lines. The content tells the layout, whatever the suffix.

The standard library's decoder parses every row. This module only finds where the rows are, so that a file may be
larger than memory and each row knows its line. A streaming parser such as ijson can't do that for us: it gives no
line numbers, and refuses or alters the NaN, huge integers and lone surrogates that Python itself writes.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from raypipe.data.records import (
    MAX_ROW_CHARACTERS,
    ReadOptions,
    Record,
    RowTooLongError,
    make_record,
    normalize_column_name,
)
from raypipe.errors import ConfigError
from raypipe.io.text import open_text
from raypipe.messages import first_line

_BLOCK_CHARACTERS = 1 << 22
_LOOKAHEAD_CHARACTERS = MAX_ROW_CHARACTERS + 1024  # so that no row within the limit is cut short
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have a byte order mark at each join
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "instances")

_RowsWithLines = Iterator[tuple[int | None, Any]]
"""Parsed rows, each after the line on which it starts. A row of a table by columns has no line."""


def read_json(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of a JSON or JSON Lines file."""
    with open_text(path, options.encoding, options.remarks) as file:
        rows = _read_lines(path, file) if _is_json_lines(file) else _read_documents(_JsonCursor(path, file), options)
        for number, (line, row) in enumerate(rows, start=1):
            where = f"{path}, row {number}"
            if line is not None and line != number:
                where += f" (line {line})"
            yield make_record(where, row)


def _is_json_lines(file: IO[str]) -> bool:
    """Return whether the first line holds a whole object and another object follows, and rewind the file."""
    first = _read_nonblank_line(file)
    second = _read_nonblank_line(file)
    file.seek(0)
    return first.startswith("{") and first.endswith("}") and second.lstrip("\ufeff").startswith("{")


def _read_nonblank_line(file: IO[str]) -> str:
    while line := file.readline(MAX_ROW_CHARACTERS):
        if not line.isspace():
            break
    return line.strip()


def _read_lines(path: Path, file: IO[str]) -> _RowsWithLines:
    """Yield the rows of a file that has one on each line."""
    line_number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 2):
        line_number += 1
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise RowTooLongError.at(f"{path}, line {line_number}")
        if text := line.lstrip("\ufeff").strip():
            try:
                yield line_number, _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise _invalid_json_error(path, line_number, error) from None


class _JsonCursor:
    """A position in a JSON file, with enough of the following text in memory to decode the longest row."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self.path = path
        self.line = 1
        self._file = file
        self._is_file_exhausted = False
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            self._move_to(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._is_file_exhausted or len(self._text) - self._position > _LOOKAHEAD_CHARACTERS:
                return self._text[self._position : self._position + 1]
            block = self._file.read(_BLOCK_CHARACTERS)
            self._is_file_exhausted = not block
            self._text = self._text[self._position :] + block
            self._position = 0

    def is_at_array_of_objects(self) -> bool:
        """Return whether the next value is an array that starts with an object."""
        self.peek()
        return _ARRAY_OF_OBJECTS.match(self._text, self._position) is not None

    def skip(self, punctuation: str) -> None:
        """Move past the next character, which must be `punctuation`."""
        if self.peek() != punctuation:
            raise _invalid_json_error(self.path, self.line, ValueError(f"Expecting '{punctuation}'"))
        self._position += 1

    def visit_items(self, opening: str, closing: str) -> Iterator[int]:
        """Stop at each item of an array or an object, for the caller to decode it, and yield its line.

        A comma after the last item is allowed.
        """
        self.skip(opening)
        while self.peek() != closing:
            yield self.line
            if self.peek() != closing:
                self.skip(",")
        self.skip(closing)

    def decode(self) -> Any:
        """Return the next value, and move past it."""
        self.peek()
        try:
            value, end = _DECODER.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            self._check_length(len(self._text) if error.msg.startswith("Unterminated") else error.pos)
            self._move_to(error.pos)
            raise _invalid_json_error(self.path, self.line, error) from None
        except (ValueError, RecursionError) as error:
            raise _invalid_json_error(self.path, self.line, error) from None
        self._check_length(end)
        self._move_to(end)
        return value

    def _check_length(self, end: int) -> None:
        if end - self._position > MAX_ROW_CHARACTERS:
            raise RowTooLongError.at(f"{self.path}, line {self.line}")

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position


def _read_documents(cursor: _JsonCursor, options: ReadOptions) -> _RowsWithLines:
    """Yield the rows of a file of one or more JSON documents, each an array of rows or a row itself."""
    if cursor.peek() == "{":
        yield from _read_first_object(cursor, options)
    while cursor.peek():
        if cursor.peek() == "[":
            yield from _read_array(cursor)
        else:
            yield cursor.line, cursor.decode()


def _read_array(cursor: _JsonCursor) -> _RowsWithLines:
    for line in cursor.visit_items("[", "]"):
        yield line, cursor.decode()


def _read_first_object(cursor: _JsonCursor, options: ReadOptions) -> _RowsWithLines:
    """Yield the rows of the object that opens a file: a wrapper like `{"data": [...]}`, a table by columns or a row."""
    first_line_number = cursor.line
    members = []
    is_wrapper = False
    for line in cursor.visit_items("{", "}"):
        if cursor.peek() != '"':
            raise _invalid_json_error(cursor.path, line, ValueError("Expecting a name in double quotes"))
        key = cursor.decode()
        cursor.skip(":")
        if key.lower() in _WRAPPER_KEYS and not is_wrapper and cursor.is_at_array_of_objects():
            is_wrapper = True
            yield from _read_array(cursor)
        else:
            members.append((key, _decode_member(cursor, key)))
    if is_wrapper:
        return

    try:
        document = _build_object(members)
    except ValueError as error:
        raise _invalid_json_error(cursor.path, first_line_number, error) from None
    columns = None if cursor.peek() else _find_columns(document)
    if columns is None or _is_one_sentence(document, options):
        yield first_line_number, document
        return
    for cells in zip(*columns, strict=True):
        yield None, dict(zip(document, cells, strict=True))


def _decode_member(cursor: _JsonCursor, key: str) -> Any:
    """Decode a value of the first object, which may be a whole column of a table."""
    may_be_column = cursor.peek() in ("[", "{")
    try:
        return cursor.decode()
    except RowTooLongError:
        if not may_be_column:
            raise
        raise ConfigError(
            f"{cursor.path}: {key:.40} is over {MAX_ROW_CHARACTERS >> 20} million characters long. Save a table of "
            'this size with a row on each line, as pandas does with to_json(orient="records", lines=True).'
        ) from None


def _find_columns(document: dict[str, Any]) -> list[list[Any]] | None:
    """Return the columns of `{"text": [...], ...}` or of pandas's `{"text": {"0": ...}, ...}`; None for a lone row."""
    values = list(document.values())
    if not values:
        return None
    first = values[0]
    if all(isinstance(value, dict) and value and value.keys() == first.keys() for value in values):
        columns = []
        for cells_by_index in values:
            columns.append([cells_by_index[index] for index in first])
        return columns
    if not all(isinstance(value, list) and len(value) == len(first) for value in values):
        return None
    if any(_is_chat(key, value) for key, value in document.items()):  # it may have as many images as messages
        return None
    # Lists of numbers alone are one tokenized row, such as `input_ids` and `labels`.
    has_text_or_lists = any(value and isinstance(value[0], str | list) for value in values)
    return values if has_text_or_lists else None


def _is_chat(key: str, cells: list[Any]) -> bool:
    """Return whether a list holds the messages of one chat. A column of chats would hold lists."""
    is_for_messages = normalize_column_name(key) in ("messages", "conversations", "conversation", "prompt")
    return is_for_messages and all(isinstance(cell, dict) and cell.keys() & {"role", "from"} for cell in cells)


def _is_one_sentence(document: dict[str, Any], options: ReadOptions) -> bool:
    """Return whether lists of equal length are a sentence's words and tags, and not the columns of a table."""
    for key, value in document.items():
        if normalize_column_name(key) in options.word_columns and isinstance(value, list):
            return all(isinstance(word, str) and " " not in word for word in value)
    return False


def _build_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the members of a JSON object as a dict. A repeated key is refused, since one value would be lost."""
    by_key = dict(members)
    if len(by_key) < len(members):
        keys = [key for key, _ in members]
        repeated = next(key for key in keys if keys.count(key) > 1)
        raise ValueError(f"{repeated!r} is given twice")
    return by_key


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def _invalid_json_error(path: Path, line: int, error: Exception) -> ConfigError:
    reason = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", first_line(error))
    return ConfigError(f"{path}, line {line}: this is not valid JSON ({reason}). Correct or remove that line.")
