"""The classes of a data set: one mapping from what its cells say to the model's outputs."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from raypipe.data.cells import is_missing
from raypipe.data.features import ClassValue
from raypipe.data.roles import Row
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean, first_few

MOST_CLASSES = 100_000
IGNORE_INDEX = -100
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d{0,17}))(?:[.,]0+)?")
_FRACTION = re.compile(r"-?\d+\.\d+")


class LabelSummary(NamedTuple):
    """The labels of a split."""

    places: dict[str, str]
    """Where each first appears."""
    order: list[str]
    """All classes, if the data set lists them."""
    is_tokenized: bool = False

    @staticmethod
    def of(rows: Iterable[Row]) -> "LabelSummary":
        places: dict[str, str] = {}
        order: Sequence[str] = ()
        is_tokenized = False
        for where, values in rows:
            is_tokenized |= "input_ids" in values
            if isinstance(label := values.get("label"), ClassValue):
                order = label.names
            elif not is_missing(label) and (name := label_name(label, where)) != str(IGNORE_INDEX):
                places.setdefault(name, where)
                if len(places) > MOST_CLASSES:
                    raise ConfigError(
                        f"{where}: by here there are over {MOST_CLASSES:,} different labels. Check data.columns.label."
                    )
        return LabelSummary(places, list(order), is_tokenized)

    @property
    def numbers(self) -> list[int] | None:
        """The labels, if they all count classes from 0."""
        counts = all(name.isdecimal() and _WHOLE.fullmatch(name) and int(name) < MOST_CLASSES for name in self.places)
        return list(map(int, self.places)) if counts and not self.order else None

    def names(self) -> list[str]:
        """In the data set's own order, or else sorted."""
        seen: dict[str, str] = {}
        for name, where in self.places.items():
            if (other := seen.setdefault(name.casefold(), name)) != name:
                raise ConfigError(
                    f"{where} has the label {name!r}, and {self.places[other]} has {other!r}. Spell them alike, or "
                    "list the classes in data.labels."
                )
            if _FRACTION.fullmatch(name):
                raise ConfigError(
                    f"{where} has the label {name}, which looks like a score. Use task=regression, or list the "
                    "classes in data.labels."
                )
        return self.order or sorted(
            self.places, key=lambda name: (int(name) if _WHOLE.fullmatch(name) else 0, name.lower())
        )


def label_name(value: Any, where: str) -> str:
    """1, 1.0, "1" and true are one label."""
    if not isinstance(value, str | int | float):
        raise ConfigError(f"{where}: label is {value!r:.40}, but should be one name or number. Correct it.")
    name = str(int(value) if isinstance(value, bool) else value).strip()
    return match[1] if (match := _WHOLE.fullmatch(name)) else name


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    are_given: bool = False
    """Whether the user listed them. Only then may they stand for a data set's classes of other names, in order."""

    def covers(self, names: Iterable[str]) -> bool:
        return all(self._find(name) is not None for name in names)

    def lines_up_with(self, names: Sequence[str]) -> bool:
        """Whether these can only be the same classes in the same order."""
        doubtful = [name for at, name in enumerate(names) if self._find(name) != at]
        return len(doubtful) <= 1 and not any(self.covers([each]) for each in doubtful)

    def index(self, value: Any, where: str) -> int:
        """A number that is no name counts the classes from 0."""
        if isinstance(value, ClassValue):
            if self._keeps_order(value.names):
                return value.number
            value = value.names[value.number]
        name = label_name(value, where)
        if (found := self._find(name)) is not None:
            return found
        number = {"false": 0, "true": 1}.get(name.lower(), int(name) if _WHOLE.fullmatch(name) else None)
        if number == IGNORE_INDEX or (number is not None and 0 <= number < len(self.names) and not self._are_numbers):
            return number
        if self.names == default_label_names(len(self.names)):
            raise ConfigError(
                f"{where}: label is {value!r:.40}, but should be a whole number from 0 to {len(self.names) - 1}. "
                "Correct it, or set num_labels or data.labels to give the model a new head."
            )
        listed = first_few(self.names, 12)
        raise ConfigError(
            f"{where}: the label {name!r:.60} is not one of the classes ({listed}).{did_you_mean(name, self.names)} "
            "Correct it, or list all classes in data.labels."
        )

    def _find(self, name: str) -> int | None:
        return self._indices.get(name, self._indices.get(name.casefold()))

    def _keeps_order(self, names: tuple[str, ...]) -> bool:
        if names not in self._orders:
            are_others = len(names) == len(self.names) and all(self._find(each) is None for each in names)
            self._orders[names] = names == self.names or (self.are_given and are_others)
        return self._orders[names]

    @cached_property
    def _orders(self) -> dict[tuple[str, ...], bool]:
        return {}

    @cached_property
    def _indices(self) -> dict[str, int]:
        exact = {name.strip(): index for index, name in enumerate(self.names)}
        return {name.casefold(): index for name, index in exact.items()} | exact

    @cached_property
    def _are_numbers(self) -> bool:
        return any(map(_WHOLE.fullmatch, self.names))


def default_label_names(count: int) -> tuple[str, ...]:
    """What transformers calls classes that have no names."""
    return tuple(f"LABEL_{index}" for index in range(count))
