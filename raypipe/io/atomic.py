"""Writing files and folders so that neither a reader nor a crash ever meets half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from raypipe.io.storage import Location, cache_folder, copy_file, copy_tree, remove_tree

PARTIAL_SUFFIX = ".partial"
"""The suffix of scratch files and folders. What a crash leaves under such a name is safe to ignore."""


@contextmanager
def atomic_write(path: Location) -> Iterator[Path]:
    """Yield a local scratch path, and move what was written there to `path` if the block succeeds."""
    scratch_folder = path.parent if isinstance(path, Path) else cache_folder("uploads")
    scratch = scratch_folder / f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
    try:
        yield scratch
        if isinstance(path, Path):
            _sync_to_disk(scratch)
            scratch.replace(path)
        else:
            copy_file(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def _sync_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text(path: Location, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Location, content: Any) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(content, indent=2) + "\n")


def make_empty_folder(path: Location) -> Location:
    """Create `path` empty and return it, discarding what an interrupted attempt left there."""
    remove_tree(path)
    path.mkdir(parents=True)
    return path


@contextmanager
def atomic_folder(folder: Location) -> Iterator[tuple[Location, Path]]:
    """Replace `folder` by what is written in this block.

    Yield two folders: one that every node can write to, and a local one for the files that must appear last. On a file
    system they are one scratch folder, which is renamed. An object store can't rename, so there the first is `folder`
    itself, and the second is uploaded at the end.
    """
    if isinstance(folder, Path):
        scratch = folder.with_name(f".{folder.name}{PARTIAL_SUFFIX}")
        yield make_empty_folder(scratch), scratch
        remove_tree(folder)
        scratch.rename(folder)
    else:
        with TemporaryDirectory(dir=cache_folder("uploads")) as local_folder:
            yield make_empty_folder(folder), Path(local_folder)
            copy_tree(Path(local_folder), folder)
