"""Splits that come through `datasets`: hub ids, folders from `save_to_disk`, and objects from Python."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from raypipe.data.features import ClassNames
from raypipe.data.files import EVALUATION_SPLITS, DataKind
from raypipe.data.records import Dialect, Record, record_of
from raypipe.errors import ConfigError
from raypipe.messages import first_line


@dataclass(frozen=True)
class Loaded:
    name: str
    rows: Any
    """A `Dataset`, or a sequence of dicts."""
    classes: ClassNames
    size: int = 0
    revision: str | None = None
    """Stands for the content, if `datasets` vouches for that."""
    kind: DataKind = DataKind.ROWS
    paths: list[Path] = field(default_factory=list)

    @cached_property
    def content(self) -> str:
        if self.revision:
            return self.revision
        digest = hashlib.sha256()
        for record in self.records(Dialect()):
            digest.update(_canonical(record.columns))
        return digest.hexdigest()

    @property
    def prefix(self) -> str:
        return f"{self.name}, "

    def records(self, dialect: Dialect) -> Iterator[Record]:
        for number, row in enumerate(self.rows, start=1):
            row = self.classes.named(_plain(row)) if isinstance(row, Mapping) else row
            yield record_of(f"{self.name}, row {number}", row)


def from_hub(key: str, name: str, subset: str | None, split: str | None) -> Loaded:
    import datasets

    try:
        found = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # the hub, the cache and each format fail in ways of their own
        raise ConfigError(
            f"{key}: there is no file at {name}, and it does not load from the Hugging Face hub: "
            f"{first_line(error):.300}. Check the path; or the id, data.subset and the network."
        ) from None
    return _of_dataset(key, f"{name}:{split}" if split else name, found, vouched=True)


def from_disk(key: str, folder: str) -> Loaded:
    import datasets

    try:
        return _of_dataset(key, folder, datasets.load_from_disk(folder), vouched=False)
    except (OSError, KeyError, ValueError) as error:
        raise ConfigError(f"{key}: {folder} does not load: {first_line(error)}. Save the data set again.") from None


def from_object(key: str, rows: Any) -> Loaded:
    import datasets
    import pandas as pd

    if isinstance(rows, datasets.Dataset | datasets.DatasetDict):
        return _of_dataset(key, key, rows, vouched=False)
    rows = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else rows
    if not isinstance(rows, Sequence) or not rows:
        raise ConfigError(
            f"{key} is {'an empty' if isinstance(rows, Sequence) else 'a'} {type(rows).__name__}. Give a path, a "
            "datasets.Dataset, a DataFrame or a list of dicts."
        )
    return Loaded(key, rows, ClassNames({}))


def _of_dataset(key: str, name: str, found: Any, vouched: bool) -> Loaded:
    import datasets

    if isinstance(found, datasets.DatasetDict):
        wanted = ("train",) if key == "data.train" else EVALUATION_SPLITS
        if (split := next((each for each in wanted if each in found), None)) is None:
            raise ConfigError(
                f"{key}: {name} has no {wanted[0]} split. Name one of {', '.join(found)}, as in "
                f"{key}={name}{':' if vouched else '/'}{next(iter(found))}."
            )
        found = found[split]
    classes = ClassNames.of_schema(found.features.arrow_schema)
    if found.format["type"] != "custom":  # a transform is part of the data
        found = found.with_format(None)
        for column, feature in found.features.items():
            if isinstance(feature, datasets.Image):
                found = found.cast_column(column, datasets.Image(decode=False))
    return Loaded(name, found, classes, found.data.nbytes, found._fingerprint if vouched else None)


def _plain(value: Any) -> Any:
    """Arrays and tensors as lists."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _canonical(columns: dict[str, Any]) -> bytes:
    """A picture's `repr` holds its address, and a pickle of strings tells which of them are one object."""
    parts = (pickle.dumps(each) if hasattr(each, "getpixel") else ascii(each).encode() for each in columns.values())
    return b"\0".join([ascii(list(columns)).encode(), *parts])
