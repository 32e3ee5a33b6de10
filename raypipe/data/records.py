"""A record: one row of a user's data, with named columns, and where it came from."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from raypipe.errors import ConfigError

MAX_ROW = 16 << 20
"""Characters. A file whose line breaks or quotes are lost would otherwise be read as one row, however large."""


class TooLongError(ConfigError):
    """A row is over the limit."""


class Record(NamedTuple):
    where: str
    """The file and the row, for messages."""
    columns: dict[str, Any]
    """By name, in lower case and without surrounding space."""
    folder: Path | None = None
    """That of its file, to which the paths in it are relative."""


@dataclass(frozen=True)
class Dialect:
    """What is known of a table before it is read."""

    names: Collection[str] = ()
    """Columns that may be there, by which the header is told from a title."""
    header: tuple[str, ...] = ()
    """The columns of a file that has no header."""
    unquoted: bool = False
    """Whether a quote in a TSV file is always plain text."""
    remarks: list[str] = field(default_factory=list)
    """Readers add to this what the user should know of their choices."""


def record_of(where: str, row: Any) -> Record:
    if not isinstance(row, dict):
        raise ConfigError(f'{where} is not an object. Write each row like {{"text": "..."}}.')
    columns = {column_name(name): value for name, value in row.items()}
    if len(columns) < len(row):
        raise ConfigError(f"{where} has columns that differ only in case or spaces. Rename one of them.")
    return Record(where, columns)


def column_name(name: Any) -> str:
    return " ".join(str(name).replace("\ufeff", "").split()).lower()


def too_long(where: str) -> TooLongError:
    return TooLongError(
        f"{where}: this row is over {MAX_ROW >> 20} million characters long. Look for a lost line break or quote, or "
        "divide the row."
    )
