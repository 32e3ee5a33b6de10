"""Reading rows with named columns from JSON, JSON Lines and Parquet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.data.files import suffix
from raypipe.decoding import open_text
from raypipe.errors import ConfigError, first_line


class Record(NamedTuple):
    where: str
    """The file and the row, for messages."""
    columns: dict[str, Any]
    """By name, in lower case and without surrounding space."""


def read_records(path: Path) -> Iterator[Record]:
    rows = _parquet_rows(path) if suffix(path) == ".parquet" else _json_rows(path)
    for number, (line, row) in enumerate(rows, start=1):
        where = f"{path}, row {number}" + (f" (line {line})" if line not in (None, number) else "")
        if not isinstance(row, dict):
            raise ConfigError(f'{where} is not an object. Write each row like {{"text": "..."}}.')
        columns = {column_name(name): value for name, value in row.items()}
        if len(columns) < len(row):
            raise ConfigError(f"{where} has columns that differ only in case or spaces. Rename one of them.")
        yield Record(where, columns)


def column_name(name: str) -> str:
    return name.strip().lower()


def _parquet_rows(path: Path) -> Iterator[tuple[int | None, Any]]:
    try:
        for batch in pq.ParquetFile(path).iter_batches(batch_size=256):
            yield from ((None, row) for row in batch.to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is not a whole Parquet file: {first_line(error)}. Write or copy it again.") from None


def _json_rows(path: Path) -> Iterator[tuple[int | None, Any]]:
    """The content tells the form, whatever the suffix: an object on each line, or one document."""
    with open_text(path) as file:
        first = next((line.strip() for line in file if line.strip()), "")
        file.seek(0)
        if first.startswith("{") and first.endswith("}"):
            for number, line in enumerate(file, start=1):
                # Files joined with `cat` have a byte order mark at each join.
                if text := line.lstrip("\ufeff").strip():
                    yield number, _parse(path, text, number)
        elif first:
            yield from ((None, row) for row in _document_rows(path, file.read()))


def _document_rows(path: Path, text: str) -> Iterator[Any]:
    """One array of rows, or indented objects one after another."""
    decoder, position = json.JSONDecoder(), 0
    while True:
        while position < len(text) and text[position].isspace():
            position += 1
        if position == len(text):
            return
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _invalid(path, getattr(error, "lineno", 1), error) from None
        yield from value if isinstance(value, list) else [value]


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(path, line, error) from None


def _invalid(path: Path, line: int, error: Exception) -> ConfigError:
    reason = getattr(error, "msg", None) or first_line(error)
    return ConfigError(f"{path}, line {line}: this is not valid JSON ({reason}). Correct or remove that line.")
