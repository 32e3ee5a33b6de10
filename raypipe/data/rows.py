"""Prepared rows, cached as an Arrow file that every stage maps into memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raypipe.disk import replacing

ROWS_FORMAT = 1
Array = NDArray[Any]


class Example(NamedTuple):
    columns: dict[str, Array | None]
    length: int
    """The width that it needs in a micro-batch."""
    tokens: int
    """Its real input tokens."""
    labels: int
    """What it adds to the count that divides the loss."""
    truncated: bool = False


_MEASURES = Example._fields[1:]


def write_rows(path: Path, columns: Sequence[str], examples: Iterable[Example]) -> None:
    """Write `examples`, whose `columns` hold integers. Nothing is left at `path` if they raise."""
    fields = [(name, pa.large_list(pa.int32())) for name in columns] + [(f"#{name}", pa.int32()) for name in _MEASURES]
    schema, examples = pa.schema(fields), iter(examples)
    with replacing(path) as scratch, pa.ipc.new_file(str(scratch), schema) as writer:
        while group := list(islice(examples, 1024)):
            content: list[Any] = [[_narrow(example.columns[name]) for example in group] for name in columns]
            content += [[int(getattr(example, name)) for example in group] for name in _MEASURES]
            writer.write_batch(pa.record_batch(content, schema=schema))


def _narrow(values: Array | None) -> Array | None:
    return None if values is None else values.astype(np.int32)


@dataclass(frozen=True)
class Rows:
    """An open file of rows. Only the columns that are asked for are ever read from the disk."""

    path: Path
    table: Any
    lengths: Array
    tokens: Array
    labels: Array
    truncated: int

    @staticmethod
    def open(path: Path) -> "Rows":
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        lengths, tokens, labels, truncated = (table[f"#{name}"].to_numpy() for name in _MEASURES)
        return Rows(path, table, lengths, tokens, labels, int(truncated.sum()))

    def __len__(self) -> int:
        return len(self.lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows.open, (self.path,)

    def take(self, column: str, indices: Array) -> list[Array | None]:
        cells = (self.table[column][int(index)] for index in indices)
        return [cell.values.to_numpy() if cell.is_valid else None for cell in cells]
