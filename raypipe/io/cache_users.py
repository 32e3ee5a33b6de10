"""Knowing which entries of the cache a running process may need, so that clearing the cache leaves those alone.

Each process that uses the cache holds a lock on a file of its own in `users/`, until it ends. It also touches every
entry that it is about to rely on. So an entry that has not changed since the oldest live user came is needed by none.
All those times are read from files, and so come from one clock even if several nodes share the cache.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

_USERS_FOLDER = "users"
_USER_SUFFIX = ".raypipe-user"
_GUARD_FILE = "guard.raypipe-lock"

_held_files: dict[Path, BinaryIO] = {}
"""This process's locked file in each cache that it has used."""


@contextmanager
def exclusive_access(root: Path) -> Iterator[None]:
    """Keep any other process from joining the cache, marking an entry or clearing it, for the length of the block."""
    (root / _USERS_FOLDER).mkdir(exist_ok=True)
    with (root / _USERS_FOLDER / _GUARD_FILE).open("ab") as guard:
        lock_descriptor(guard.fileno())
        yield


def join_cache(root: Path) -> None:
    """Count this process among the users of the cache at `root`, until it ends."""
    if root in _held_files and os.path.exists(_held_files[root].name):
        return
    with suppress(OSError), exclusive_access(root):  # A cache that is read-only or has no locks is never cleared.
        find_oldest_user(root)  # which removes the files of those that have ended
        _held_files[root] = (root / _USERS_FOLDER / f"{uuid.uuid4().hex}{_USER_SUFFIX}").open("ab")
        lock_descriptor(_held_files[root].fileno())


def mark_in_use(*entries: Path) -> None:
    """Protect entries, which lie right inside a `cache_folder`. Call this before looking whether they exist."""
    with suppress(OSError), exclusive_access(entries[0].parent.parent):
        for entry in entries:
            with suppress(FileNotFoundError):
                os.utime(entry)


def find_oldest_user(root: Path) -> int | None:
    """Return when the oldest live user joined, as an `st_ctime_ns`, or None. The caller has `exclusive_access`."""
    times = []
    for path in (root / _USERS_FOLDER).glob(f"*{_USER_SUFFIX}"):
        try:
            with path.open("ab") as file:
                has_ended = lock_descriptor(file.fileno(), blocking=False)
        except PermissionError:  # It belongs to another account, so there is no telling.
            has_ended = False
        if has_ended:
            path.unlink()
        else:
            times.append(path.stat().st_ctime_ns)
    return min(times, default=None)
