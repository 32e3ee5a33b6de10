"""Listing and clearing the cache. `RAYPIPE_CACHE` may name a folder with other files too, which are left alone."""

import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from raypipe.errors import ConfigError
from raypipe.io.atomic import PARTIAL_SUFFIX
from raypipe.io.cache_users import exclusive_access, find_oldest_user
from raypipe.io.storage import cache_root, remove_tree

CONTENTS_BY_FOLDER = {
    "rows": "tokenized examples",
    "labels": "the classes of data sets",
    "reference": "the log-probabilities of reference models",
    "archives": "unpacked archives",
    "downloads": "files from object stores",
    "copies": "files that a driver sent to this node",
    "costs": "measurements and checks of models",
    "digests": "checksums of models' files",
    "uploads": "files on their way to an object store",
    "objects": "models and data passed from Python",
    "rendezvous": "files through which stages find each other",
    "tune": "the working files of Ray Tune",
    "locks": "locks",
}
"""Every name that is passed to `cache_folder`, and what that folder holds."""
FORMER_FOLDERS = dict.fromkeys(["fetched", "spools", "meetings"], "left by an earlier raypipe")

_HASHED_NAME = r"[0-9a-f]{24}([0-9a-f]{8})?(\.(arrow|json|parquet|checksum))?"
_ATOMIC_WRITE_NAME = r"\..+\.[0-9a-f]{8}\.partial"
_TEMPORARY_NAME = r"tmp[a-z0-9_]{8}(\.partial)?"
_OWN_NAME = re.compile(f"{_HASHED_NAME}|{_ATOMIC_WRITE_NAME}|{_TEMPORARY_NAME}")


class CacheEntry(NamedTuple):
    """A file or a folder that raypipe put right inside one of the cache's folders."""

    path: Path
    size_bytes: int


def list_cache() -> list[CacheEntry]:
    """Return the entries of this node's cache."""
    entries = []
    for folder in CONTENTS_BY_FOLDER | FORMER_FOLDERS:
        for path in sorted((cache_root() / folder).glob("*")):
            if _OWN_NAME.fullmatch(path.name) and not path.is_symlink():
                entries.append(CacheEntry(path, _measure(path)))
    return entries


def clear_cache() -> tuple[list[CacheEntry], list[CacheEntry]]:
    """Remove every entry that no running process may need. Return those that were removed, and those that were kept."""
    root = cache_root()
    entries = list_cache()
    removed: list[CacheEntry] = []
    kept: list[CacheEntry] = []
    if not entries:
        return removed, kept
    try:
        with exclusive_access(root):
            oldest_user = find_oldest_user(root)
            for entry in entries:
                with suppress(FileNotFoundError):  # A scratch file goes by itself.
                    if _may_be_needed(entry.path, oldest_user):
                        kept.append(entry)
                    else:
                        _remove(entry.path)
                        removed.append(entry)
    except OSError as error:
        raise ConfigError(f"The cache in {root} can't be cleared: {error}. Delete it while no run is going.") from None
    return removed, kept


def _may_be_needed(path: Path, oldest_user: int | None) -> bool:
    if oldest_user is None:
        return False
    return path.parent.name == "locks" or path.stat().st_ctime_ns >= oldest_user


def _remove(path: Path) -> None:
    if not path.is_dir():
        path.unlink()
        return
    # It is renamed first, so that a command that is interrupted leaves nothing that looks like a whole entry.
    remove_tree(path.rename(path.with_name(f".removed.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")))


def _measure(path: Path) -> int:
    """Return the bytes of a file, or of the files under a folder. A running job may remove any of them meanwhile."""
    files = [path]
    if path.is_dir():
        files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    total = 0
    for file in files:
        with suppress(FileNotFoundError):
            total += file.lstat().st_size
    return total
