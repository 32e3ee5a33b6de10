"""Prepared rows, cached as an Arrow file that every stage maps into memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from raypipe.disk import replacing

ROWS_FORMAT = 2
Array = NDArray[Any]


class Example(NamedTuple):
    columns: dict[str, Array | None]
    length: int
    """The width that it needs in a micro-batch."""
    targets: int
    """The positions at which the model's head has work."""
    tokens: int
    """Its real input tokens."""
    labels: int
    """What it adds to the count that divides the loss."""
    truncated: bool = False


_MEASURES = Example._fields[1:]


def write_rows(path: Path, columns: Mapping[str, Any], examples: Iterable[Example]) -> None:
    """Write `examples`, whose `columns` hold flat arrays of those types. Nothing is left if they raise."""
    fields = [(name, pa.large_list(pa.from_numpy_dtype(kind))) for name, kind in columns.items()]
    fields += [(f"#{name}", pa.int32()) for name in _MEASURES]
    schema, examples = pa.schema(fields), iter(examples)
    with replacing(path) as scratch, pa.ipc.new_file(str(scratch), schema) as writer:
        while group := list(_group(examples)):
            content: list[Any] = [
                [_as(kind, example.columns.get(name)) for example in group] for name, kind in columns.items()
            ]
            content += [[int(getattr(example, name)) for example in group] for name in _MEASURES]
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
class Rows:
    """An open file of rows. Only the columns that are asked for are ever read from the disk."""

    path: Path
    table: Any
    lengths: Array
    targets: Array
    tokens: Array
    labels: Array
    truncated: int

    @staticmethod
    def open(path: Path) -> "Rows":
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        lengths, targets, tokens, labels, truncated = (table[f"#{name}"].to_numpy() for name in _MEASURES)
        return Rows(path, table, lengths, targets, tokens, labels, int(truncated.sum()))

    def __len__(self) -> int:
        return len(self.lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows.open, (self.path,)

    def take(self, column: str, indices: Array) -> list[Array | None]:
        cells = (self.table[column][int(index)] for index in indices)
        return [cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None for cell in cells]
