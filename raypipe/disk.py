"""Writing files so that a reader, or a crash, never meets half of one; and where caches live."""

import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raypipe.errors import ConfigError
from raypipe.storage import Location, copy_file, is_uri, locate, remove_tree

PARTIAL = ".partial"


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yield a local scratch path, and move what was written there to `path` if the block succeeds."""
    name = f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}"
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


@contextmanager
def exclusively(*key: Any) -> Iterator[None]:
    """Wait until no other process with this cache is in a block with this key."""
    with (cache_folder("locks") / fingerprint(key)).open("ab") as file:
        with suppress(OSError):  # some shared file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def flush(path: Path) -> None:
    """Return once the file's content is on the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text(path: Location, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Location, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def fresh_folder(path: Location) -> Location:
    """Create `path` empty, discarding what an interrupted attempt left there."""
    remove_tree(path)
    path.mkdir(parents=True)
    return path


def fingerprint(*parts: Any) -> str:
    """A short name for plain data, which changes when the data does."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def sampled_digest(path: Path) -> str:
    """A digest of 256 evenly spaced pages, for files of weights: they are large, and change all over."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(4096, size // 256)):
            digest.update(os.pread(file.fileno(), 4096, start))
    return f"{size} {digest.hexdigest()}"


def fetched(name: str) -> str:
    """A local path for a file or a folder. One in an object store is downloaded, and again whenever it has changed."""
    if not is_uri(name):
        return name
    if isinstance(place := locate(name), Path):
        return str(place)
    files = [
        each for each in (place.info(), *(place.listing(recursive=True) if place.is_dir() else ())) if each.is_file
    ]
    folder = cache_folder("fetched") / fingerprint(name, [(each.path, each.size, each.mtime_ns) for each in files])
    for relative in (each.path.removeprefix(f"{place.parent.key}/") for each in files):
        if ".." not in Path(relative).parts and not (folder / relative).exists():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / relative) as scratch:
                copy_file(place.parent / relative, scratch)
    return str(folder / place.name)


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached result. Deleting it loses nothing but time."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raypipe"
    folder = Path(os.environ.get("RAYPIPE_CACHE") or default).absolute() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"The cache folder {folder} can't be created: {error.strerror}. Set RAYPIPE_CACHE to a writable folder."
        ) from None
    return folder
