"""The record: one line of a user's data, by column. Every reader of a file or a data set yields these."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from raypipe.config import DataConfig
from raypipe.errors import ConfigError

MAX_ROW_CHARACTERS = 16 << 20
"""Without a limit, a file whose line breaks or quotes are lost would be read as one row, however large."""


class RowTooLongError(ConfigError):
    """A row has more than `MAX_ROW_CHARACTERS` characters."""

    @staticmethod
    def at(where: str) -> "RowTooLongError":
        """Return the error for the row that starts at `where`."""
        return RowTooLongError(
            f"{where}: this row is over {MAX_ROW_CHARACTERS >> 20} million characters long. Look for a lost line "
            "break or quote, or divide the row."
        )


class Record(NamedTuple):
    """One line of a file, or one row of a data set."""

    where: str
    """The file and the line or row, for messages and prediction files."""
    columns: dict[str, Any]
    """The cells by column name, as `normalize_column_name` spells it."""
    folder: Path | None = None
    """The folder of the record's file. Paths in the record are relative to it."""
    is_from_arrow: bool = False
    """Whether it comes from Arrow or Parquet, where an object has the keys of all others in its column, as nulls."""
    written_names: tuple[Any, ...] = ()
    """The names of the columns as the user wrote them."""


@dataclass(frozen=True)
class ReadOptions:
    """What the settings and the task say about a file before it is read."""

    known_columns: Collection[str] = ()
    """The column names that may occur, by which the header is told from a title above it."""
    header: tuple[str, ...] = ()
    """The column names of a file that has no header."""
    unquoted: bool = False
    """Whether a quote in a TSV file is always plain text."""
    is_labelled: bool = True
    """False for rows to predict for. Each line of plain text is then a row, and images need no folders of classes."""
    encoding: str | None = None
    """The encoding of a text file, or None to detect it."""
    delimiter: str | None = None
    """The character between the cells of a table, or None to detect it."""
    has_lists: bool = False
    """Whether the task reads cells that are lists. Those of `datasets.ClassLabel` then come with their names."""
    word_columns: Collection[str] = ()
    """The columns whose cells are lists of words, so that one row of JSON is not taken for a table by columns."""
    guess_header: Callable[[list[list[str]]], tuple[str, ...]] | None = None
    """Given the first rows of a table with no known column, returns names for its columns, or none if it can't tell."""
    remarks: list[str] = field(default_factory=list)
    """The list to which a reader adds what the user should know of its choices."""

    @staticmethod
    def from_config(data: DataConfig, remarks: list[str]) -> "ReadOptions":
        """Return the options that the `data` settings give."""
        return ReadOptions(
            header=tuple(data.header or ()), encoding=data.encoding, delimiter=data.delimiter, remarks=remarks
        )


def make_record(where: str, row: Any, is_from_arrow: bool = False) -> Record:
    """Return the record for a parsed row, which must be a dict."""
    if not isinstance(row, dict):
        raise ConfigError(f'{where} is not an object. Write each row like {{"text": "..."}}.')
    columns = {normalize_column_name(name): value for name, value in row.items()}
    if len(columns) < len(row):
        raise ConfigError(f"{where} has columns that differ only in case or spaces. Rename one of them.")
    return Record(where, columns, is_from_arrow=is_from_arrow, written_names=tuple(row))


def normalize_column_name(name: Any) -> str:
    """Return a column's name in lower case, with single spaces and no byte order mark."""
    return " ".join(str(name).replace("\ufeff", "").split()).lower()


class ClassValue(NamedTuple):
    """A cell of a `datasets.ClassLabel` column, which stores a number and keeps the names apart.

    Its `repr` is hashed into the fingerprints that runs store, so the class and its fields must keep their names.
    """

    number: int
    """The index of the class in `names`."""
    names: tuple[str, ...]
    """All classes of the column, in order."""


@dataclass(frozen=True)
class ClassNames:
    """The class names of each `datasets.ClassLabel` column of a data set."""

    by_column: dict[str, tuple[str, ...]]
    by_list_column: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The same for the columns whose cells are lists of classes."""

    @staticmethod
    def from_schema(schema: Any) -> "ClassNames":
        """Read the names from an Arrow schema, in whose metadata `datasets` keeps them, in Parquet files too."""
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        by_column = {}
        by_list_column = {}
        for column, feature in metadata.get("info", {}).get("features", {}).items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature")
            if _is_class_label(feature):
                by_column[column] = tuple(feature["names"])
            elif _is_class_label(item):
                by_list_column[column] = tuple(item["names"])
        return ClassNames(by_column, by_list_column)

    def attach_to(self, row: dict[str, Any], in_lists: bool = False) -> dict[str, Any]:
        """Replace each class number in `row` by a `ClassValue`, and return the row. A test set's -1 becomes None."""
        for column, names in self.by_column.items():
            number = row.get(column)
            if number is not None and 0 <= number < len(names):
                row[column] = ClassValue(number, names)
            else:
                row[column] = None
        for column, names in self.by_list_column.items():
            if in_lists and isinstance(row.get(column), list):
                row[column] = [_name_list_item(number, names) for number in row[column]]
        return row


def _is_class_label(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel"


def _name_list_item(number: Any, names: tuple[str, ...]) -> Any:
    """Return a `ClassValue`, or None for -1. Any other number, such as the -100 that marks no label, stays."""
    if isinstance(number, int) and 0 <= number < len(names):
        return ClassValue(number, names)
    return None if number == -1 else number
