"""Writing files so that a reader, or a crash, never meets half of one; and where caches live."""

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


@contextmanager
def atomic_write(path: Location) -> Iterator[Path]:
    """Yield a local scratch path, and move what was written there to `path` if the block succeeds."""
    name = f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
    scratch = path.with_name(name) if isinstance(path, Path) else cache_folder("spools") / name
    try:
        yield scratch
        if isinstance(path, Path):
            flush(scratch)
            scratch.replace(path)
        else:
            copy_file(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Return once the file's content is on the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text(path: Location, text: str) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Location, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def make_empty_folder(path: Location) -> Location:
    """Create `path` empty, discarding what an interrupted attempt left there."""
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
        with TemporaryDirectory(dir=cache_folder("spools")) as local:
            yield make_empty_folder(folder), Path(local)
            copy_tree(Path(local), folder)
