"""Where a split comes from: files, which are read here, or anything that `datasets` offers."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.data.delimited import read_delimited
from raypipe.data.features import ClassNames
from raypipe.data.files import DELIMITERS, DataKind, kind_of, suffix
from raypipe.data.json_files import read_json
from raypipe.data.records import Dialect, Record, record_of
from raypipe.errors import ConfigError
from raypipe.io.digests import file_sha256, fingerprint
from raypipe.messages import first_line

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<split>.+))?")


class DataSource(Protocol):
    @property
    def name(self) -> str:
        """For messages."""

    @property
    def kind(self) -> DataKind: ...

    @property
    def size(self) -> int:
        """Roughly, in bytes."""

    @property
    def content(self) -> str:
        """A fingerprint."""

    @property
    def paths(self) -> list[Path]:
        """Its files, if it has any."""

    @property
    def prefix(self) -> str:
        """With which the place of each record begins."""

    def records(self, dialect: Dialect) -> Iterator[Record]: ...


@dataclass(frozen=True)
class FileSource:
    name: str
    paths: list[Path]

    @property
    def kind(self) -> DataKind:
        return kind_of(self.paths[0])

    @property
    def size(self) -> int:
        return sum(path.stat().st_size * (3 if path.suffix in (".gz", ".parquet") else 1) for path in self.paths)

    @cached_property
    def content(self) -> str:
        has_names = len(self.paths) > 1 or self.kind is DataKind.IMAGES  # they are classes, or are in the predictions
        names = [path.relative_to(self._root.parent) for path in self.paths] if has_names else []
        return fingerprint([(file_sha256(path), suffix(path)) for path in self.paths], names)

    @property
    def prefix(self) -> str:
        return f"{self.paths[0]}, " if len(self.paths) == 1 and self.kind is not DataKind.IMAGES else f"{self._root}/"

    @cached_property
    def _root(self) -> Path:
        return Path(os.path.commonpath([path.parent for path in self.paths]))

    def records(self, dialect: Dialect) -> Iterator[Record]:
        if self.kind is DataKind.IMAGES:
            yield from self._pictures()
            return
        for path in self.paths:
            if suffix(path) in DELIMITERS or self.kind is DataKind.TEXT:
                records = read_delimited(path, DELIMITERS.get(suffix(path), "\t"), dialect)
            else:
                records = _read_parquet(path) if suffix(path) == ".parquet" else read_json(path)
            yield from (record._replace(folder=path.parent) for record in records)

    def _pictures(self) -> Iterator[Record]:
        """A class is a folder: the outermost in which the pictures differ."""
        root = self._root
        has_one_class = all(path.parent == root for path in self.paths)
        for path in self.paths:
            if path.parent == root and not has_one_class:
                raise ConfigError(f"{path} lies beside the folders of the classes. Move it into the one of its class.")
            label = root.name if has_one_class else path.relative_to(root).parts[0]
            yield Record(str(path), {"image": str(path), "label": label})


def hub_id(location: str) -> tuple[str, str | None] | None:
    """The name and the split of `owner/name` or `owner/name:split`. None for what is, or looks like, a path."""
    match = _HUB_ID.fullmatch(location)
    if match is None or os.path.lexists(location.partition("/")[0]) or re.search(r"\.[A-Za-z]+$", match["name"]):
        return None
    return match["name"], match["split"]


def is_saved_dataset(location: str) -> bool:
    return any(os.path.isfile(os.path.join(location, name)) for name in ("state.json", "dataset_dict.json"))


def _read_parquet(path: Path) -> Iterator[Record]:
    try:
        # Parquet is read from its end, and gzip can seek: backwards by starting again.
        file = pq.ParquetFile(gzip.open(path) if path.suffix.lower() == ".gz" else path)  # noqa: SIM115
        classes = ClassNames.of_schema(file.schema_arrow)
        rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield record_of(f"{path}, row {number}", classes.named(row))
    except (pa.ArrowException, OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is not a whole Parquet file: {first_line(error)}. Write or copy it again.") from None
