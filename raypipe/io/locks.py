"""Locks between processes: one for each output folder, and one for each entry of the cache.

A lock keeps others out while its holder is alive, and no longer.
"""

import itertools
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from raypipe.errors import RunError
from raypipe.io.atomic import write_text
from raypipe.io.digests import fingerprint
from raypipe.io.object_store import ObjectPath
from raypipe.io.storage import Location, cache_folder

LEASE_FILE = "lease"
_HEARTBEAT_SECONDS = 2.0
_MISSED_HEARTBEATS = 4
"""A lease that misses this many heartbeats in a row has expired."""


@contextmanager
def cache_lock(*key: Any) -> Iterator[None]:
    """Wait until no other process that shares this cache holds the lock for `key`, and hold it for the block."""
    lock_path = cache_folder("locks") / fingerprint(key)
    with lock_path.open("ab") as file:
        with suppress(OSError):  # Some shared file systems have no locks, and the cache is correct without them.
            lock_descriptor(file.fileno())
        yield


class DirectoryLock:
    """The lock on a local folder, which the kernel releases if the process dies.

    It is taken on the directory itself and not on a lock file, so it writes nothing and works on a read-only folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """Take the lock without waiting. Return False if another command holds it."""
        if self._descriptor is None:
            self._descriptor = os.open(self._folder, os.O_RDONLY)
            if not lock_descriptor(self._descriptor, blocking=False):
                self.release()
                return False
        return True

    def ensure_held(self) -> None:
        """Do nothing: unlike a lease, this lock can't be lost."""

    def release(self) -> None:
        """Give up the lock, if it is held."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class Lease:
    """The lock on a folder in an object store, which has no locks of its own.

    The holder keeps rewriting one object. If that object stays the same for a while, its holder is taken to be dead, so
    no clocks are compared. A holder that was only suspended learns at its next `ensure_held` that it was replaced.
    """

    def __init__(self, folder: ObjectPath) -> None:
        self._file = folder / LEASE_FILE
        self._token = uuid.uuid4().hex
        self._first_content: str | None = None  # What `acquire` first read from the lease object.
        self._released = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def acquire(self) -> bool:
        """Return False if another live command holds the lease. This writes nothing: `ensure_held` does."""
        if self._first_content is not None:
            return self._read() in (self._first_content, "") or self._is_ours()

        self._first_content = self._read()
        if not self._first_content:
            return True
        for _ in range(_MISSED_HEARTBEATS):
            time.sleep(_HEARTBEAT_SECONDS)
            content = self._read()
            if content != self._first_content:
                was_released = not content
                return was_released
        return True

    def ensure_held(self) -> None:
        """Start or confirm the lease, or raise a `RunError` if it is lost. Call this before writing to the folder."""
        may_write = self.acquire() if self._heartbeat is None else self._is_ours()
        if not may_write:
            raise RunError(f"Another command has taken over {self._file.parent}, so this one stops.")
        if self._heartbeat is None:
            write_text(self._file, f"{self._token} 0")
            self._heartbeat = threading.Thread(target=self._renew_until_released, name="raypipe-lease", daemon=True)
            self._heartbeat.start()

    def release(self) -> None:
        """Stop renewing the lease, and remove its object unless another command has taken over."""
        self._released.set()
        if self._heartbeat is not None:
            self._heartbeat.join()
            with suppress(OSError):
                if self._is_ours():
                    self._file.unlink()

    def _renew_until_released(self) -> None:
        for renewal in itertools.count(1):
            if self._released.wait(_HEARTBEAT_SECONDS):
                return
            with suppress(OSError):
                if not self._is_ours():
                    return
                write_text(self._file, f"{self._token} {renewal}")

    def _is_ours(self) -> bool:
        return self._read().startswith(self._token)

    def _read(self) -> str:
        """Return the content of the lease object, or "" if there is none."""
        try:
            with self._file.open("rb", seekable=False) as stream:
                return stream.read().decode(errors="replace")
        except FileNotFoundError:
            return ""


def make_folder_lock(folder: Location) -> DirectoryLock | Lease:
    """Return the kind of lock that suits `folder`, not yet acquired."""
    if isinstance(folder, Path):
        return DirectoryLock(folder)
    return Lease(folder)
