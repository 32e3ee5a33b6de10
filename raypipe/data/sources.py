"""Where a split comes from: the `DataSource` protocol, and the source for local files.

`datasets.py` has the other source, for whatever comes through the `datasets` library or from Python.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import pyarrow.parquet as pq

from raypipe.data.csv_files import read_csv
from raypipe.data.files import DELIMITER_BY_SUFFIX, DataKind, get_data_kind, get_format_suffix
from raypipe.data.json_files import read_json
from raypipe.data.records import ClassNames, ReadOptions, Record, make_record
from raypipe.errors import ConfigError
from raypipe.io.digests import file_sha256, fingerprint
from raypipe.io.text import open_bytes, open_text
from raypipe.messages import first_line

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<split>.+))?")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]+$")
_USUAL_COMPRESSION_RATIO = 3
_PARQUET_BATCH_ROWS = 256


class DataSource(Protocol):
    """One split of a user's data, which can be read as records any number of times."""

    @property
    def name(self) -> str:
        """The source as messages call it."""

    @property
    def kind(self) -> DataKind:
        """Whether it holds rows, plain text or images."""

    @property
    def size_bytes(self) -> int:
        """Its rough size in bytes, uncompressed."""

    @property
    def content_fingerprint(self) -> str:
        """A fingerprint of the data, which a run stores to recognize it on resuming."""

    @property
    def paths(self) -> list[Path]:
        """Its files, if it has any."""

    @property
    def where_prefix(self) -> str:
        """The text with which the `where` of every record starts. Prediction files leave it out."""

    def read_records(self, options: ReadOptions) -> Iterator[Record]:
        """Yield the records in order."""


@dataclass(frozen=True)
class FileSource:
    """A `DataSource` of local files, all of one kind, as `find_files` returns them."""

    name: str
    paths: list[Path]

    @property
    def kind(self) -> DataKind:
        return get_data_kind(self.paths[0])

    @property
    def size_bytes(self) -> int:
        total = 0
        for path in self.paths:
            ratio = _USUAL_COMPRESSION_RATIO if path.suffix in (".gz", ".parquet") else 1
            total += path.stat().st_size * ratio
        return total

    @cached_property
    def content_fingerprint(self) -> str:
        names = []
        if self._do_names_matter:
            names = [path.relative_to(self._common_folder.parent) for path in self.paths]
        return fingerprint([(file_sha256(path), get_format_suffix(path)) for path in self.paths], names)

    @property
    def where_prefix(self) -> str:
        if self._do_names_matter:
            return f"{self._common_folder}/"
        return f"{self.paths[0]}, "

    def read_records(self, options: ReadOptions) -> Iterator[Record]:
        if self.kind is DataKind.IMAGES:
            yield from self._list_images(options.is_labelled)
            return
        for path in self.paths:
            folder = path.parent
            for record in _read_file(path, options):
                yield record._replace(folder=folder)

    @property
    def _do_names_matter(self) -> bool:
        """Whether the files' names are part of the data: as the classes of images, or in the predictions."""
        return len(self.paths) > 1 or self.kind is DataKind.IMAGES

    @cached_property
    def _common_folder(self) -> Path:
        return Path(os.path.commonpath([path.parent for path in self.paths]))

    def _list_images(self, is_labelled: bool) -> Iterator[Record]:
        """Yield a record for each image. Its class is the outermost folder in which the images' paths differ."""
        root = self._common_folder
        has_one_class = all(path.parent == root for path in self.paths)
        for path in self.paths:
            if not is_labelled:
                yield Record(str(path), {"image": str(path)})
                continue
            if path.parent == root and not has_one_class:
                raise ConfigError(f"{path} lies beside the folders of the classes. Move it into the one of its class.")
            label = root.name if has_one_class else path.relative_to(root).parts[0]
            yield Record(str(path), {"image": str(path), "label": label})


def parse_hub_id(location: str) -> tuple[str, str | None] | None:
    """Return the name and the split of `owner/name` or `owner/name:split`; None for what is, or looks like, a path."""
    match = _HUB_ID.fullmatch(location)
    if match is None:
        return None
    owner = location.partition("/")[0]
    if os.path.lexists(owner) or _FILE_SUFFIX.search(match["name"]):
        return None
    return match["name"], match["split"]


def is_saved_dataset(location: str) -> bool:
    """Return whether `location` is a folder that `save_to_disk` of `datasets` wrote."""
    return any(os.path.isfile(os.path.join(location, name)) for name in ("state.json", "dataset_dict.json"))


def _read_file(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Return the records of one file. Plain text that is asked for records is read as a table, most likely a TSV."""
    suffix = get_format_suffix(path)
    if is_read_by_line(get_data_kind(path), options):
        return _read_lines(path, options)
    if suffix in DELIMITER_BY_SUFFIX or get_data_kind(path) is DataKind.TEXT:
        return read_csv(path, DELIMITER_BY_SUFFIX.get(suffix, "\t"), options)
    if suffix == ".parquet":
        return _read_parquet(path, options)
    return read_json(path, options)


def is_read_by_line(kind: DataKind, options: ReadOptions) -> bool:
    """Return whether each line of a file is one text: plain text to predict for, unless it is said to be a table."""
    return kind is DataKind.TEXT and not (
        options.is_labelled or options.header or options.delimiter or options.unquoted
    )


def _read_lines(path: Path, options: ReadOptions) -> Iterator[Record]:
    options.remarks.append("Reading each line as one text. For a table, set data.delimiter.")
    with open_text(path, options.encoding, options.remarks) as file:
        for number, line in enumerate(file, start=1):
            yield Record(f"{path}, line {number}", {"text": line.removesuffix("\n")})


def _read_parquet(path: Path, options: ReadOptions) -> Iterator[Record]:
    for number, row in enumerate(_read_parquet_rows(path, options), start=1):
        yield make_record(f"{path}, row {number}", row, is_from_arrow=True)


def _read_parquet_rows(path: Path, options: ReadOptions) -> Iterator[dict[str, Any]]:
    try:
        # Parquet is read from its end. A compressed stream can seek too: backwards by starting again.
        with open_bytes(path) as file:
            parquet = pq.ParquetFile(file)
            class_names = ClassNames.from_schema(parquet.schema_arrow)
            for batch in parquet.iter_batches(batch_size=_PARQUET_BATCH_ROWS):
                for row in batch.to_pylist():
                    yield class_names.attach_to(row, options.has_lists)
    except Exception as error:  # Arrow and each decompressor fail in ways of their own
        raise ConfigError(f"{path} is not a whole Parquet file: {first_line(error)}. Write or copy it again.") from None
