"""Splits that come through the `datasets` library or from Python: hub ids, saved folders and objects in memory."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from raypipe.data.files import EVALUATION_SPLITS, DataKind
from raypipe.data.records import ClassNames, ReadOptions, Record, make_record
from raypipe.errors import ConfigError
from raypipe.messages import first_line


@dataclass(frozen=True)
class DatasetSource:
    """A `DataSource` whose rows are already loaded."""

    name: str
    rows: Any
    """A `datasets.Dataset`, or a sequence of dicts."""
    class_names: ClassNames
    size_bytes: int = 0
    hub_fingerprint: str | None = None
    """The fingerprint that `datasets` gives a split from the hub. Other data is hashed row by row."""
    kind: DataKind = DataKind.ROWS
    paths: list[Path] = field(default_factory=list)

    @cached_property
    def content_fingerprint(self) -> str:
        if self.hub_fingerprint:
            return self.hub_fingerprint
        digest = hashlib.sha256()
        for record in self.read_records(ReadOptions()):
            digest.update(_serialize_for_hashing(record.columns))
        return digest.hexdigest()

    @property
    def where_prefix(self) -> str:
        return f"{self.name}, "

    def read_records(self, options: ReadOptions) -> Iterator[Record]:
        for number, row in enumerate(self.rows, start=1):
            if isinstance(row, Mapping):
                row = self.class_names.attach_to(_convert_arrays_to_lists(row), options.has_lists)
            yield make_record(f"{self.name}, row {number}", row, is_from_arrow=not isinstance(self.rows, Sequence))


def get_class_lists(source: object) -> dict[str, tuple[str, ...]] | None:
    """Return the class names of a data set's columns of lists, if it has any. Its fingerprint does not cover them."""
    if isinstance(source, DatasetSource) and source.class_names.by_list_column:
        return source.class_names.by_list_column
    return None


def load_hub_source(setting: str, name: str, subset: str | None, split: str | None) -> DatasetSource:
    """Load a data set from the Hugging Face hub. With no `split`, it is the one that `setting` is for."""
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # the hub, the cache and each format fail in ways of their own
        raise ConfigError(
            f"{setting}: there is no file at {name}, and it does not load from the Hugging Face hub: "
            f"{first_line(error):.300}. Check the path; or the id, data.subset and the network."
        ) from None
    return _wrap_dataset(setting, f"{name}:{split}" if split else name, dataset, is_from_hub=True)


def load_saved_source(setting: str, folder: str) -> DatasetSource:
    """Load a data set from a folder that `save_to_disk` wrote."""
    import datasets

    try:
        return _wrap_dataset(setting, folder, datasets.load_from_disk(folder), is_from_hub=False)
    except (OSError, KeyError, ValueError) as error:
        raise ConfigError(f"{setting}: {folder} does not load: {first_line(error)}. Save the data set again.") from None


def wrap_object_source(setting: str, rows: Any) -> DatasetSource:
    """Return the source for a `Dataset`, a `DatasetDict`, a DataFrame or a list of dicts."""
    import datasets
    import pandas as pd

    if isinstance(rows, datasets.Dataset | datasets.DatasetDict):
        return _wrap_dataset(setting, setting, rows, is_from_hub=False)
    if isinstance(rows, pd.DataFrame):
        rows = rows.to_dict("records")
    if not isinstance(rows, Sequence) or not rows:
        article = "an empty" if isinstance(rows, Sequence) else "a"
        raise ConfigError(
            f"{setting} is {article} {type(rows).__name__}. Give a path, a datasets.Dataset, a DataFrame or a list "
            "of dicts."
        )
    return DatasetSource(setting, rows, ClassNames({}))


def _wrap_dataset(setting: str, name: str, dataset: Any, is_from_hub: bool) -> DatasetSource:
    """Return the source for a `Dataset` or a `DatasetDict`, set to give plain values and undecoded images."""
    import datasets

    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[_choose_split(setting, name, list(dataset), is_from_hub)]
    class_names = ClassNames.from_schema(dataset.features.arrow_schema)
    if dataset.format["type"] != "custom":  # a transform is part of the data
        dataset = dataset.with_format(None)
        for column, feature in dataset.features.items():
            if isinstance(feature, datasets.Image):
                dataset = dataset.cast_column(column, datasets.Image(decode=False))
    hub_fingerprint = dataset._fingerprint if is_from_hub else None  # stored runs have it from before the next casts
    for column, feature in dataset.features.items():
        is_image_list = isinstance(feature, datasets.List) and isinstance(feature.feature, datasets.Image)
        if is_image_list and dataset.format["type"] != "custom":
            dataset = dataset.cast_column(column, datasets.List(datasets.Image(decode=False)))
    return DatasetSource(name, dataset, class_names, size_bytes=dataset.data.nbytes, hub_fingerprint=hub_fingerprint)


def _choose_split(setting: str, name: str, splits: list[str], is_from_hub: bool) -> str:
    preferred = ("train",) if setting == "data.train" else EVALUATION_SPLITS
    for split in preferred:
        if split in splits:
            return split
    separator = ":" if is_from_hub else "/"
    raise ConfigError(
        f"{setting}: {name} has no {preferred[0]} split. Name one of {', '.join(splits)}, as in "
        f"{setting}={name}{separator}{splits[0]}."
    )


def _convert_arrays_to_lists(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _convert_arrays_to_lists(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def _serialize_for_hashing(columns: dict[str, Any]) -> bytes:
    """Return bytes that depend only on a record's values.

    Neither `repr` nor pickle serves for every cell: an image's `repr` holds its address, and a pickle of strings tells
    which of them are one object.
    """
    pieces = [ascii(list(columns)).encode()]
    for cell in columns.values():
        if hasattr(cell, "getpixel"):
            pieces.append(pickle.dumps(cell))
        else:
            pieces.append(ascii(_digest_images(cell)).encode())
    return b"\0".join(pieces)


def _digest_images(value: Any) -> Any:
    """Return a cell with a digest in the place of each image in its lists and messages."""
    if type(value) is list and not (value and isinstance(value[0], int | float)):
        return [_digest_images(item) for item in value]
    if type(value) is dict:
        return {key: _digest_images(item) for key, item in value.items()}
    return hashlib.sha256(pickle.dumps(value)).hexdigest() if hasattr(value, "getpixel") else value
