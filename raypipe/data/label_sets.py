"""Rows that have any number of labels: as a list, joined in one cell, or in a column of 0 and 1 for each label."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raypipe.data.cells import is_missing, parse_list
from raypipe.data.labels import ClassLabels
from raypipe.data.reader import RowReader
from raypipe.data.records import ClassValue, ReadOptions, Record, normalize_column_name
from raypipe.data.roles import ID_COLUMNS, Row
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.messages import first_few

LABEL_SET_ROLE = "labels|label|tags|categories|classes|topics|emotions|genres"

_SEPARATORS = ";|,\n"
_SEPARATOR = re.compile(f"[{_SEPARATORS}]")
_JOINED_NUMBERS = re.compile(rf"\d+(?:[{_SEPARATORS} ]+\d+)*")
_BRACKETED = re.compile(r"[\[{]([^\[\]{}]*)[\]}]")
_MANGLED = re.compile(r"\d{1,2}[-.] ?[A-Z][a-z]{2}|[A-Z][a-z]{2}-\d{1,2}|nan|NaN|#?N/A|<NA>|NULL")
_BIT_STRING = re.compile(r"0[01]{2,}")
_FRACTION = re.compile(r"\d*\.\d*[1-9]\d*")
_FLAG_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "y", "x", "wahr", "vrai"), True),
    **dict.fromkeys(("0", "false", "no", "n", "falsch", "faux"), False),
}
_ZERO_DECIMALS = re.compile(r"(?<=\d)(?:[.,]0+)?(?:e\+?0+)?$")


class LabelSet(NamedTuple):
    """The labels of one row."""

    labels: list[Any]
    """Names, numbers or `ClassValue`s."""
    vector_length: int | None = None
    """If the row had a 0 or 1 for each label, how many. `labels` then holds the positions of the ones."""
    column_names: tuple[str, ...] = ()
    """The labels that the source has a column for, if it has such columns."""

    def list_known_labels(self) -> Sequence[Any]:
        """Return the labels that this row shows to exist, be they its own or not."""
        if self.column_names:
            return [ClassValue(0, self.column_names)]
        return self.labels if self.vector_length is None else range(self.vector_length)


@dataclass(frozen=True)
class LabelSetReader(RowReader):
    """Reads rows in which `labels` is a `LabelSet`."""

    known_labels: ClassLabels = ClassLabels(())  # noqa: RUF009
    """The labels, as far as they are known before the data is read. They show where a joined cell is to be split."""

    def get_options(self, remarks: list[str]) -> ReadOptions:
        """Ask for cells that are lists, and allow a table of texts and numbers to have no header."""
        return replace(super().get_options(remarks), has_lists=True, guess_header=_guess_header)

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Return the rows of a source, lazily."""
        if not self.is_labelled:
            yield from super().read_rows(source, remarks)
            return
        # Whether [0, 1] is two labels or the second of two belongs to the whole column.
        vector_length = _find_vector_length(self._read_label_sets(source, remarks=[]))
        for row in self._read_label_sets(source, remarks):
            if vector_length is not None:
                row.values["labels"] = _parse_vector(row.values["labels"].labels, vector_length, row.where)
            yield row

    def read_records(self, source: DataSource, options: ReadOptions) -> Iterator[Record]:
        """Yield the records, with any columns of 0 and 1 joined into one."""
        label_columns = self._find_label_columns(source, replace(options, remarks=[]))
        records = source.read_records(options)
        if not label_columns:
            return records
        if self.is_labelled:
            options.remarks.append(
                f"Reading a label from each of the columns {first_few([*label_columns.values()], 12)}."
            )
        return (self._join_label_columns(record, label_columns) for record in records)

    def _read_label_sets(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        for where, values in super().read_rows(source, remarks):
            cell = values["labels"]
            label_set = cell if isinstance(cell, LabelSet) else LabelSet(split_labels(cell, where, self.known_labels))
            yield Row(where, values | {"labels": label_set})

    def _find_label_columns(self, source: DataSource, options: ReadOptions) -> dict[str, str]:
        """Return the columns that hold one label each, with their names as they are written. There may be none."""
        first = next(source.read_records(options), None)
        has_joined_labels = first is None or not first.columns.keys().isdisjoint(LABEL_SET_ROLE.split("|"))
        if has_joined_labels or "labels" in self.matcher.user_columns:
            return {}
        listed = {normalize_column_name(name): name for name in self.config.data.labels or ()}
        if first is not None and listed and listed.keys() <= first.columns.keys():
            return listed

        other_columns = {
            "text",
            "text_pair",
            *ID_COLUMNS,
            *map(normalize_column_name, self.matcher.user_columns.values()),
        }
        written_names: dict[Any, None] = {}
        flag_surplus: Counter[str] = Counter()
        for record in source.read_records(options):
            written_names |= dict.fromkeys(record.written_names or record.columns)
            for column, cell in record.columns.items():
                if not is_missing(cell):
                    flag_surplus[column] += -1 if _parse_flag(cell) is None else 1
        # A column that is mostly flags is a label's, so that a mistyped cell is refused and does not hide the column.
        columns: dict[str, str] = {}
        for name in written_names:
            column = normalize_column_name(name)
            if flag_surplus[column] > 0 and column not in other_columns:
                columns.setdefault(column, " ".join(str(name).split()))
        return columns if len(columns) > 1 else {}

    def _join_label_columns(self, record: Record, label_columns: dict[str, str]) -> Record:
        columns = {name: cell for name, cell in record.columns.items() if name not in label_columns}
        if not self.is_labelled:
            return record._replace(columns=columns)
        names = tuple(label_columns.values())
        labels = []
        for number, column in enumerate(label_columns):
            cell = record.columns.get(column)
            flag = False if is_missing(cell) else _parse_flag(cell)
            if flag is None:
                raise ConfigError(
                    f"{record.where}: {names[number]} is {cell!r:.40}, but a label's column holds 0 or 1. Correct it; "
                    "or, if this column is no label, list those that are in data.labels."
                )
            if flag:
                labels.append(ClassValue(number, names))
        return record._replace(columns=columns | {"labels": LabelSet(labels, column_names=names)})


def split_labels(cell: Any, where: str, known_labels: ClassLabels) -> list[Any]:
    """Return the labels in a cell, which is a list, a text that joins them, a single label, or empty."""
    labels = parse_list(cell, where, "labels")
    if labels is None:
        labels = _split_text(cell.strip(), known_labels) if isinstance(cell, str) else [cell]
    labels = [label for label in labels if not is_missing(label)]
    for label in labels:
        is_scalar = isinstance(label, str | int | float)
        if not is_scalar and not isinstance(label, ClassValue):
            raise ConfigError(
                f"{where}: labels holds {label!r:.40}, but should hold names or numbers, like [joy, fear]."
            )
        if _MANGLED.fullmatch(str(label)) and not known_labels.covers([str(label)]):
            raise ConfigError(
                f"{where}: labels holds {label}, which a spreadsheet or pandas may have made of numbers or of an empty "
                "cell. Correct it; or if it is a name, list the labels in data.labels."
            )
        if _BIT_STRING.fullmatch(str(label)) and str(label) not in known_labels.names:
            raise ConfigError(
                f"{where}: labels holds {label}. If that is a 0 or 1 for each label, put commas between them; if it is "
                "a name, list the labels in data.labels."
            )
        if is_scalar and _FRACTION.fullmatch(str(label)) and not known_labels.covers([str(label)]):
            raise ConfigError(
                f"{where}: labels holds {label}, which is no label's number. A spreadsheet may have read "
                f"{str(label).replace('.', ',')} as a decimal, which also loses a final 0: save the column as text. "
                "If it is a score, write 0 or 1; if a name, list the labels in data.labels."
            )
    return labels


def _split_text(text: str, known_labels: ClassLabels) -> list[str]:
    """Split at every separator, unless the known labels show that a name holds one, or that spaces separate them."""
    if known_labels.covers([text]):
        return [text]
    bracketed = _BRACKETED.fullmatch(text)
    if bracketed:  # a list without quotes, as people type it and as Postgres writes it
        return [part.strip("\"'") for part in _split_text(bracketed[1].strip(), known_labels)]
    for separator in f"{_SEPARATORS} ":
        parts = [part.strip() for part in text.split(separator) if part.strip()]
        if known_labels.covers(parts):
            return parts
    if _JOINED_NUMBERS.fullmatch(text):
        return re.findall(r"\d+", text)
    return [part.strip() for part in _SEPARATOR.split(text)]


def _parse_flag(cell: Any) -> bool | None:
    """Return whether a cell says yes or no, or None if it says neither."""
    if isinstance(cell, ClassValue):
        cell = cell.number if len(cell.names) == 2 else None
    return _FLAG_VALUES.get(_ZERO_DECIMALS.sub("", str(cell).strip().lower()))


def _are_bits(labels: list[Any]) -> bool:
    return all(
        not isinstance(label, ClassValue) and str(label).lower() in ("0", "1", "0.0", "1.0", "true", "false")
        for label in labels
    )


def _find_vector_length(rows: Iterable[Row]) -> int | None:
    """Return the number of labels if the rows have a 0 or 1 for each, and None if they list the labels that apply."""
    lengths = set()
    has_repeats = False
    is_always_both = True
    for row in rows:
        labels = row.values["labels"].labels
        if not _are_bits(labels):
            return None
        if len(labels) > 2:  # As numbers, these would name a label twice.
            return len(labels)
        lengths.add(len(labels))
        has_repeats |= len(set(map(_parse_flag, labels))) < len(labels)
        is_always_both &= list(map(str, labels)) == ["0", "1"]
    return 2 if has_repeats or (lengths == {2} and not is_always_both) else None


def _parse_vector(values: list[Any], length: int, where: str) -> LabelSet:
    if len(values) != length or not _are_bits(values):
        raise ConfigError(
            f"{where}: labels is {values!r:.40}, but other rows have a 0 or 1 for each of {length} labels. Write every "
            "row in the same way."
        )
    return LabelSet([index for index, value in enumerate(values) if _parse_flag(value)], vector_length=length)


def _guess_header(table: list[list[str]]) -> tuple[str, ...]:
    """Return names for the columns of a table that starts with a row: one has texts, and one joined numbers."""
    width = len(table[0])
    columns = list(zip(*(cells for cells in table if len(cells) == width), strict=True))
    numbered = []
    for index, cells in enumerate(columns):
        filled = [cell.strip() for cell in cells if cell.strip()]
        if filled and all(_JOINED_NUMBERS.fullmatch(cell.replace(".", ",")) for cell in filled):
            numbered.append(index)
    texts = [
        index for index, cells in enumerate(columns) if index not in numbered and " " in "".join(map(str.strip, cells))
    ]
    if len(numbered) != 1 or len(texts) != 1 or not table[0][numbered[0]].strip():
        return ()
    names = [f"column {number}" for number in range(1, width + 1)]
    names[texts[0]], names[numbered[0]] = "text", "labels"
    return tuple(names)
