"""Prepared rows, cached as an Arrow file that every stage maps into memory."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from raypipe.io.atomic import atomic_write
from raypipe.io.manifest import FileManifest

EXAMPLES_FORMAT = 4
Array = NDArray[Any]


class Example(NamedTuple):
    columns: Mapping[str, Array | None]
    length: int
    """The width that it needs in a micro-batch."""
    targets: int
    """The positions at which the model's head has work."""
    tokens: int
    """Its real input tokens."""
    labels: int
    """What it adds to the count that divides the loss."""
    truncated: bool = False
    untruncated: tuple[int, int] | None = None
    """Its length and its targets before truncation, if they differ."""
    note: Any = None
    """Plain data for the driver, which scores its predictions with it."""


_MEASURES = ("length", "targets", "tokens", "labels", "truncated", "whole length", "whole targets")


def write_examples(path: Path, columns: Mapping[str, Any], examples: Iterable[Example]) -> None:
    """Write `examples`, whose `columns` hold flat arrays of those types. Nothing is left if they raise."""
    fields = [(name, pa.large_list(pa.from_numpy_dtype(kind))) for name, kind in columns.items()]
    fields += [(f"#{name}", pa.int32()) for name in _MEASURES] + [("#note", pa.large_string())]
    schema, examples = pa.schema(fields), iter(examples)
    with atomic_write(path) as scratch, pa.ipc.new_file(str(scratch), schema) as writer:
        while group := list(_group(examples)):
            content: list[Any] = [
                [_as(kind, example.columns.get(name)) for example in group] for name, kind in columns.items()
            ]
            measures = ((*each[1:6], *(each.untruncated or each[1:3])) for each in group)
            content += [list(map(int, column)) for column in zip(*measures, strict=True)]
            content.append([None if each.note is None else json.dumps(each.note) for each in group])
            writer.write_batch(pa.record_batch(content, schema=schema))


def _group(examples: Iterator[Example]) -> Iterator[Example]:
    """As many as make a batch of the file."""
    room = 1 << 22
    for example in islice(examples, 1024):
        yield example
        if (room := room - sum(each.size for each in example.columns.values() if each is not None)) < 0:
            return


def _as(kind: Any, values: Array | None) -> Array | None:
    return None if values is None else values.astype(kind).ravel()


@dataclass(frozen=True)
class ExampleTable:
    """An open file of rows. Only the columns that are asked for are ever read from the disk."""

    path: Path
    table: Any
    lengths: Array
    target_counts: Array
    token_counts: Array
    label_counts: Array
    truncated: int

    @staticmethod
    def open(path: Path) -> "ExampleTable":
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        lengths, targets, tokens, labels, truncated = (table[f"#{name}"].to_numpy() for name in _MEASURES[:5])
        return ExampleTable(path, table, lengths, targets, tokens, labels, int(truncated.sum()))

    def __len__(self) -> int:
        return len(self.lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExampleTable.arrived, (self.manifest,)

    @staticmethod
    def arrived(cargo: FileManifest) -> "ExampleTable":
        return ExampleTable.open(cargo.local_folder / cargo.digests[0][0])

    @property
    def manifest(self) -> FileManifest:
        return FileManifest.of(self.path.parent, [self.path.name])

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max())

    @property
    def is_ragged(self) -> bool:
        return int(self.lengths.min()) < self.longest

    @property
    def untruncated_lengths(self) -> tuple[Array, Array]:
        """The lengths and the targets before truncation."""
        return self.table["#whole length"].to_numpy(), self.table["#whole targets"].to_numpy()

    @property
    def has_notes(self) -> bool:
        return bool(self.table["#note"].null_count < len(self))

    def notes(self) -> list[Any]:
        return [each and json.loads(each) for each in self.table["#note"].to_pylist()]

    def row(self, index: int, columns: Iterable[str]) -> dict[str, Array]:
        """Those of `columns` that it has."""
        return {name: cell for name in columns if (cell := self._cell(name, index)) is not None}

    def take(self, column: str, indices: Array) -> list[Array | None]:
        return [self._cell(column, index) for index in indices]

    def _cell(self, column: str, index: int) -> Array | None:
        cell = self.table[column][int(index)]
        return cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None
