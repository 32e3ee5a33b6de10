"""Tokenized examples, cached as an Arrow file that every stage maps into memory."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raypipe.io.atomic import atomic_write
from raypipe.io.cache import FileManifest

Array = NDArray[Any]

EXAMPLES_FORMAT = 6
"""The version of the cached files. It is part of their keys, so raise it when the same data gives other examples."""

_MAX_EXAMPLES_PER_BATCH = 1024
_MAX_VALUES_PER_BATCH = 1 << 22
# Our columns start with "#", to keep them apart from a task's.
_COUNT_COLUMNS = ("#length", "#targets", "#tokens", "#labels", "#truncated", "#whole length", "#whole targets")
_METADATA_COLUMN = "#note"


class Example(NamedTuple):
    """A tokenized row, with the counts that batching, planning and the loss need."""

    columns: Mapping[str, Array | None]
    """The task's arrays, such as `input_ids` and `labels`."""
    length: int
    """The width that it needs in a micro-batch."""
    target_count: int
    """The number of positions at which the model's head has work."""
    token_count: int
    """The number of its input tokens, without padding."""
    label_count: int
    """What it adds to the count that divides the loss."""
    truncated: bool = False
    """Whether it was cut to the maximum length."""
    untruncated: tuple[int, int] | None = None
    """Its `length` and `target_count` before truncation. None means that they are the same."""
    metadata: Any = None
    """JSON data that the driver needs to score this example's prediction."""


def write_examples(path: Path, dtypes: Mapping[str, Any], examples: Iterable[Example]) -> None:
    """Write examples to an Arrow file. If iterating over them raises, no file is left.

    `dtypes` gives the NumPy type of each of the task's columns. Arrays are stored flattened.
    """
    fields = [(name, pa.large_list(pa.from_numpy_dtype(dtype))) for name, dtype in dtypes.items()]
    fields += [(name, pa.int32()) for name in _COUNT_COLUMNS]
    fields.append((_METADATA_COLUMN, pa.large_string()))
    schema = pa.schema(fields)

    remaining = iter(examples)
    with atomic_write(path) as scratch, pa.ipc.new_file(str(scratch), schema) as writer:
        while batch := _take_batch(remaining):
            stored_rows = [_get_stored_cells(example, dtypes) for example in batch]
            columns = [list(cells) for cells in zip(*stored_rows, strict=True)]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _take_batch(examples: Iterator[Example]) -> list[Example]:
    """Take as many examples as make one record batch of the file."""
    batch = []
    value_count = 0
    for example in islice(examples, _MAX_EXAMPLES_PER_BATCH):
        batch.append(example)
        value_count += sum(array.size for array in example.columns.values() if array is not None)
        if value_count > _MAX_VALUES_PER_BATCH:
            break
    return batch


def _get_stored_cells(example: Example, dtypes: Mapping[str, Any]) -> list[Any]:
    """Return an example's cells in the order of the file's columns: the task's, the counts, and the metadata."""
    cells: list[Any] = []
    for name, dtype in dtypes.items():
        array = example.columns.get(name)
        cells.append(None if array is None else array.astype(dtype).ravel())
    full_length, full_targets = example.untruncated or (example.length, example.target_count)
    counts = (
        example.length,
        example.target_count,
        example.token_count,
        example.label_count,
        example.truncated,
        full_length,
        full_targets,
    )
    cells.extend(map(int, counts))
    cells.append(None if example.metadata is None else json.dumps(example.metadata))
    return cells


@dataclass(frozen=True)
class ExampleTable:
    """An open file of examples, or several as one. Only the columns that are asked for are ever read from the disk.

    It is pickled as a `FileManifest`, so a stage maps the file itself and the examples don't travel in the pickle.
    """

    paths: tuple[Path, ...]
    """The files, which are in one folder."""
    table: Any
    """The memory-mapped `pyarrow.Table`."""
    lengths: Array
    """`Example.length` of every example."""
    target_counts: Array
    """`Example.target_count` of every example."""
    token_counts: Array
    """`Example.token_count` of every example."""
    label_counts: Array
    """`Example.label_count` of every example."""
    truncated_count: int
    """The number of examples that were truncated."""
    reference: Array | None = None
    """For a task that needs one: a row for each example, from the reference pass. Only the stages have it."""

    @staticmethod
    def open(*paths: Path) -> "ExampleTable":
        """Map files that `write_examples` wrote into memory, one after another."""
        table = pa.concat_tables(pa.ipc.open_file(pa.memory_map(str(path))).read_all() for path in paths)
        return ExampleTable(
            paths=paths,
            table=table,
            lengths=table["#length"].to_numpy(),
            target_counts=table["#targets"].to_numpy(),
            token_counts=table["#tokens"].to_numpy(),
            label_counts=table["#labels"].to_numpy(),
            truncated_count=int(table["#truncated"].to_numpy().sum()),
        )

    @staticmethod
    def empty() -> "ExampleTable":
        """Return a table of no examples, which has no file."""
        counts = np.zeros(0, np.int32)
        return ExampleTable((), None, counts, counts, counts, counts, truncated_count=0)

    @staticmethod
    def concatenate(tables: Sequence["ExampleTable"]) -> "ExampleTable":
        """Return the examples of all `tables` in order. No file is copied."""
        if len(tables) == 1:
            return tables[0]
        return ExampleTable.open(*chain.from_iterable(table.paths for table in tables))

    @staticmethod
    def from_manifest(manifest: FileManifest, names: Sequence[str]) -> "ExampleTable":
        """Open this machine's copy of the files that `manifest` lists, in the order of `names`."""
        folder = manifest.local_folder
        return ExampleTable.open(*(folder / name for name in names))

    def __reduce__(self) -> tuple[Any, ...]:
        return ExampleTable.from_manifest, (self.manifest, [path.name for path in self.paths])

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def path(self) -> Path:
        """The file of a table that has only one."""
        (path,) = self.paths
        return path

    @property
    def manifest(self) -> FileManifest:
        """The names and digests of the files, by which another machine finds or fetches them."""
        return FileManifest.from_files(self.paths[0].parent, {path.name for path in self.paths})

    @cached_property
    def max_length(self) -> int:
        """The length of the longest example."""
        return int(self.lengths.max())

    @property
    def is_ragged(self) -> bool:
        """Whether the examples differ in length, so that micro-batches need padding."""
        return int(self.lengths.min()) < self.max_length

    @property
    def untruncated_lengths(self) -> tuple[Array, Array]:
        """The `lengths` and the `target_counts` before truncation."""
        return self.table["#whole length"].to_numpy(), self.table["#whole targets"].to_numpy()

    @property
    def has_metadata(self) -> bool:
        """Whether any example has metadata."""
        return bool(self.table[_METADATA_COLUMN].null_count < len(self))

    def read_metadata(self) -> list[Any]:
        """Return `Example.metadata` of every example."""
        return list(self.iterate_metadata())

    def iterate_metadata(self) -> Iterator[Any]:
        """Yield the same, and hold only a few at a time."""
        for chunk in self.table[_METADATA_COLUMN].chunks:
            yield from (None if text is None else json.loads(text) for text in chunk.to_pylist())

    def read_example(self, index: int, columns: Iterable[str]) -> dict[str, Array]:
        """Return one example's arrays by column, leaving out the columns in which it has none."""
        arrays = {}
        for column in columns:
            array = self._read_cell(column, index)
            if array is not None:
                arrays[column] = array
        return arrays

    def take(self, column: str, indices: Array) -> list[Array | None]:
        """Return one column's array for each of the examples, or None for an example that has none."""
        return [self._read_cell(column, index) for index in indices]

    def _read_cell(self, column: str, index: int) -> Array | None:
        cell = self.table[column][int(index)]
        return cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None
