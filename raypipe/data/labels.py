"""The classes of a data set: which labels it has, and which of the model's outputs each stands for."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from raypipe.data.cells import is_missing
from raypipe.data.files import suggest_similar_file
from raypipe.data.records import ClassValue
from raypipe.data.roles import Row
from raypipe.errors import ConfigError
from raypipe.io.cache import fetch_local_copy
from raypipe.io.text import open_text
from raypipe.messages import did_you_mean, first_few

MAX_CLASSES = 100_000
IGNORE_INDEX = -100
"""The label of a position or a row that the loss leaves out, as in PyTorch."""

_INTEGER = re.compile(r"(-?(?:0|[1-9]\d{0,17}))(?:[.,]0+)?")
_FRACTION = re.compile(r"-?\d+\.\d+")
_JOINED_LABELS = re.compile(r"\S\s*[,;|]\s*\S|^\s*\[(?:['\"\d].*)?\]\s*$|^\s*\d+(?: \d+)+\s*$")
_INDEX_BY_TRUTH_VALUE = {"false": 0, "true": 1}


ListLabels = Callable[[Row], Iterable[Any]]
"""A function that returns the cells of a row's labels."""


def list_single_label(row: Row) -> list[Any]:
    """Return the one label of a row, in a list."""
    return [row.values.get("label")]


def looks_like_several_labels(label: Any) -> bool:
    """Return whether a cell is a list, or a text that joins names or numbers as one."""
    if isinstance(label, str):
        return _JOINED_LABELS.search(label) is not None and not _INTEGER.fullmatch(label.strip())
    return isinstance(label, list)


def suggest_multi_label(label: Any) -> str:
    """Return a sentence to add to the message about a label that looks like several, or ""."""
    return " For several labels in a row, use task=multi_label." if looks_like_several_labels(label) else ""


class LabelSummary(NamedTuple):
    """The labels that occur in a split."""

    first_seen_at: dict[str, str]
    """For each label, the `where` of the first row that has it."""
    listed_classes: list[str]
    """All classes in order, if the data set lists them as a `ClassLabel`; otherwise empty."""
    is_tokenized: bool = False
    """Whether any row has `input_ids`."""

    @staticmethod
    def from_rows(rows: Iterable[Row], list_labels: ListLabels = list_single_label) -> "LabelSummary":
        """Go through a split's rows and collect their labels."""
        first_places: dict[str, str] = {}
        listed_classes: Sequence[str] = ()
        is_tokenized = False
        for row in rows:
            if "input_ids" in row.values:
                is_tokenized = True
            for label in list_labels(row):
                if isinstance(label, ClassValue):
                    listed_classes = label.names
                elif not is_missing(label):
                    first_places.setdefault(_normalize_label(label, row.where), row.where)
            first_places.pop(str(IGNORE_INDEX), None)
            if len(first_places) > MAX_CLASSES:
                role = next((role for role in ("tags", "labels") if role in row.values), "label")
                raise ConfigError(
                    f"{row.where}: by here there are over {MAX_CLASSES:,} different labels. Check data.columns.{role}."
                )
        return LabelSummary(first_places, list(listed_classes), is_tokenized)

    @staticmethod
    def merge(summaries: Sequence["LabelSummary"]) -> "LabelSummary":
        """Return the labels of several sources together. The classes that a data set lists come first, in its order."""
        if len(summaries) == 1:
            return summaries[0]
        first_places: dict[str, str] = {}
        listed: list[str] = []
        for summary in summaries:
            known = ClassLabels(tuple(listed))
            listed += [name for name in summary.listed_classes if not known.covers([name])]
            for name, where in summary.first_seen_at.items():
                first_places.setdefault(name, where)
        _check_labelled_alike(summaries)

        if listed:
            known = ClassLabels(tuple(listed))
            listed += sorted((name for name in first_places if not known.covers([name])), key=_label_sort_key)
        return LabelSummary(first_places, listed, any(summary.is_tokenized for summary in summaries))

    @property
    def class_indices(self) -> list[int] | None:
        """The labels as integers, if every one of them can be the index of a class; otherwise None."""
        if self.listed_classes or not all(map(_is_class_index, self.first_seen_at)):
            return None
        return [int(name) for name in self.first_seen_at]

    def infer_class_names(self) -> list[str]:
        """Return the classes in the data set's own order, or else sorted. Labels that look mistaken are refused."""
        first_spellings: dict[str, str] = {}
        for name, where in self.first_seen_at.items():
            first_spelling = first_spellings.setdefault(name.casefold(), name)
            if first_spelling != name:
                raise ConfigError(
                    f"{where} has the label {name!r}, and {self.first_seen_at[first_spelling]} has {first_spelling!r}. "
                    "Spell them alike, or list the classes in data.labels."
                )
            if _FRACTION.fullmatch(name):
                raise ConfigError(
                    f"{where} has the label {name}, which looks like a score. Use task=regression, or list the "
                    "classes in data.labels."
                )
        return self.listed_classes or sorted(self.first_seen_at, key=_label_sort_key)


@dataclass(frozen=True)
class ClassLabels:
    """The classes of a run, in the order of the model's outputs. Names match whatever their case."""

    names: tuple[str, ...]
    are_user_given: bool = False
    """Whether the user listed them. Only then may they rename a data set's own classes, in order."""

    def covers(self, names: Iterable[str]) -> bool:
        """Return whether each of `names` is one of the classes."""
        return all(self._find_index(name) is not None for name in names)

    def lines_up_with(self, names: Sequence[str]) -> bool:
        """Return whether `names` can only be these classes in this order: all are in place but one unknown name."""
        misplaced = [name for index, name in enumerate(names) if self._find_index(name) != index]
        return len(misplaced) <= 1 and all(self._find_index(name) is None for name in misplaced)

    def index(self, label: Any, where: str) -> int:
        """Return the index of the class in a cell. A number that is not a class's name is taken as an index."""
        if isinstance(label, ClassValue):
            if self._has_order_of(label.names):
                return label.number
            label = label.names[label.number]
        name = _normalize_label(label, where)
        index = self._find_index(name)
        if index is not None:
            return index

        index = int(name) if _INTEGER.fullmatch(name) else _INDEX_BY_TRUTH_VALUE.get(name.lower())
        if index == IGNORE_INDEX:
            return index
        if index is not None and 0 <= index < len(self.names) and not self._has_numeric_names:
            return index
        raise self._unknown_label_error(label, name, where)

    def is_unknown_name(self, label: Any) -> bool:
        """Return whether a cell holds a name, and not a number, that is none of the classes."""
        if isinstance(label, ClassValue):
            return not self._has_order_of(label.names) and not self.covers([label.names[label.number]])
        return isinstance(label, str) and not self.covers([label.strip()]) and not _INTEGER.fullmatch(label.strip())

    def _unknown_label_error(self, label: Any, name: str, where: str) -> ConfigError:
        hint = suggest_multi_label(label)
        if self.names == default_label_names(len(self.names)):
            return ConfigError(
                f"{where}: label is {label!r:.40}, but should be a whole number from 0 to {len(self.names) - 1}. "
                f"Correct it, or set num_labels or data.labels to give the model a new head.{hint}"
            )
        return ConfigError(
            f"{where}: the label {name!r:.60} is not one of the classes ({first_few(self.names, 12)})."
            f"{did_you_mean(name, self.names)} Correct it, or list all classes in data.labels.{hint}"
        )

    def _find_index(self, name: str) -> int | None:
        return self._index_by_name.get(name, self._index_by_name.get(name.casefold()))

    def _has_order_of(self, dataset_names: tuple[str, ...]) -> bool:
        """Return whether a data set's class numbers are ours too: its names are the same, or the user renamed all."""
        if dataset_names not in self._same_order_cache:
            has_same_count = len(dataset_names) == len(self.names)
            are_renamed = has_same_count and all(self._find_index(name) is None for name in dataset_names)
            self._same_order_cache[dataset_names] = dataset_names == self.names or (self.are_user_given and are_renamed)
        return self._same_order_cache[dataset_names]

    @cached_property
    def _same_order_cache(self) -> dict[tuple[str, ...], bool]:
        return {}

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        exact = {name.strip(): index for index, name in enumerate(self.names)}
        caseless = {name.casefold(): index for name, index in exact.items()}
        return caseless | exact

    @cached_property
    def _has_numeric_names(self) -> bool:
        return any(map(_INTEGER.fullmatch, self.names))


def _check_labelled_alike(summaries: Sequence[LabelSummary]) -> None:
    """Refuse sources of which one numbers its classes and another names them: which is which would be a guess."""
    numbered = [summary for summary in summaries if summary.class_indices]
    for summary in summaries:
        names = summary.listed_classes or list(summary.first_seen_at)
        if numbered and names and not any(map(_INTEGER.fullmatch, names)):
            number, where = next(iter(numbered[0].first_seen_at.items()))
            raise ConfigError(
                f"{where} has the label {number}, but another source names its classes ({first_few(names, 5)}). "
                "List the names in data.labels, in the order of the numbers."
            )


def read_label_names(location: str) -> list[str]:
    """Return the names in a file that has one on each line, for `data.labels`."""
    path = Path(fetch_local_copy(location)).expanduser()
    if not path.is_file():
        raise ConfigError(
            f"data.labels: there is no file at {location}.{suggest_similar_file(location)} Name a file with a class on "
            "each line, or list the classes, as in data.labels=[bad,good]."
        )
    with open_text(path) as file:
        names = [line.strip() for line in file.read().rstrip().split("\n")]
    for index, name in enumerate(names):
        if len(name) > 1 and name[0] == name[-1] == '"':  # as a spreadsheet saves a name with a comma
            names[index] = name[1:-1].replace('""', '"')
    if "" in names[:-1]:
        raise ConfigError(
            f"{path}, line {names.index('') + 1} is blank, which would shift the classes' numbers. Remove it."
        )
    if len(names) < 2:
        raise ConfigError(f"data.labels: {path} names fewer than two classes. Write one on each line.")
    return names


def default_label_names(count: int) -> tuple[str, ...]:
    """Return the names that transformers gives to classes that have none."""
    return tuple(f"LABEL_{index}" for index in range(count))


def _normalize_label(label: Any, where: str) -> str:
    """Return a label as text, such that 1, 1.0, "1" and true are the same."""
    if not isinstance(label, str | int | float):
        hint = suggest_multi_label(label)
        raise ConfigError(f"{where}: label is {label!r:.40}, but should be one name or number. Correct it.{hint}")
    if isinstance(label, bool):
        label = int(label)
    name = str(label).strip()
    integer = _INTEGER.fullmatch(name)
    return integer[1] if integer else name


def _is_class_index(name: str) -> bool:
    return name.isdecimal() and _INTEGER.fullmatch(name) is not None and int(name) < MAX_CLASSES


def _label_sort_key(name: str) -> tuple[int, str]:
    """Sort integers by their value, so that 2 comes before 10, and other names alphabetically."""
    number = int(name) if _INTEGER.fullmatch(name) else 0
    return number, name.lower()
