"""Writing files so that a reader, or a crash, never meets half of one; and where caches live."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raypipe.errors import ConfigError

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move what was written there to `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Return once the file's content is on the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def fresh_folder(path: Path) -> Path:
    """Create `path` empty, discarding what an interrupted attempt left there."""
    shutil.rmtree(path, ignore_errors=True)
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
