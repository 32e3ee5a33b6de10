"""Encoding rows a chunk at a time, as the processes that prepare a split do."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raypipe.data.examples import Example
from raypipe.data.notes import Note, NoteCounts
from raypipe.data.roles import Row
from raypipe.tasks.hub_task import EncodeOptions, HubTask

# A chunk ends at whichever limit it reaches first.
_MAX_CHUNK_ROWS = 256
_MAX_CHUNK_CHARACTERS = 1 << 20
_MIN_CHUNK_ROWS = 8
EMPTY_REASON = "with no input or no label"
_EMPTY_ROW = Note(f"Dropped {{count}} {EMPTY_REASON}, first {{where}}.", "row", is_warning=True)


class EncodedChunk(NamedTuple):
    """What a worker process makes of one chunk of rows."""

    examples: list[Example]
    notes: NoteCounts


def split_into_chunks(rows: Iterable[Row], preparation_cost: int = 1) -> Iterator[list[Row]]:
    """Yield lists of rows. Costly rows make short ones, since their examples hold whole image files."""
    max_rows = max(_MAX_CHUNK_ROWS // preparation_cost, _MIN_CHUNK_ROWS)
    chunk: list[Row] = []
    num_characters = 0
    for row in rows:
        chunk.append(row)
        for value in row.values.values():
            if isinstance(value, str | list):
                num_characters += len(value)
        if len(chunk) == max_rows or num_characters > _MAX_CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            num_characters = 0
    yield chunk


def encode_chunk(
    task: HubTask, options: EncodeOptions, source_prefix: str, label: str, rows: list[Row]
) -> EncodedChunk:
    """Encode `rows`, and add to each example's metadata where its row is, with `label` for `source_prefix`."""
    chunk = EncodedChunk(examples=[], notes=NoteCounts())
    options = options._replace(notes=chunk.notes)
    for row in rows:
        examples = list(task.encode_row(row, options))
        if not examples:
            chunk.notes.drop(_EMPTY_ROW, row.where)
        for example in examples:
            if example.metadata is not None:
                example.metadata["where"] = label + row.where.removeprefix(source_prefix)
        chunk.examples.extend(examples)
    return chunk
