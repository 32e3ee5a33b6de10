"""Keeping a second command out of a folder while the first is alive, and no longer."""

import fcntl
import os
import threading
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

from raypipe.errors import RunError
from raypipe.io.atomic import write_text
from raypipe.io.storage import Location, Remote

LEASE_FILE = "lease"
_BEAT_SECONDS = 2.0
_SILENT_BEATS = 4


class KernelLock:
    """On the folder itself, so it writes nothing, and dies with the process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """Whether the folder was free."""
        if self._descriptor is None:
            self._descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.release()
                return False
        return True

    def ensure_held(self) -> None:
        """It can't be lost."""

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class Lease:
    """An object store has no locks. The holder keeps rewriting an object, and one that stays the same is a dead one's.

    No clocks are compared. A holder that was merely suspended learns at its next `hold` that it has been replaced.
    """

    def __init__(self, folder: Remote) -> None:
        self._file, self._token = folder / LEASE_FILE, uuid.uuid4().hex
        self._found: str | None = None
        self._released = threading.Event()
        self._beating: threading.Thread | None = None

    def acquire(self) -> bool:
        """Whether the folder was free. This writes nothing."""
        if self._found is not None:
            return self._read() in (self._found, "") or self._is_mine()
        self._found = self._read()
        for _ in range(_SILENT_BEATS if self._found else 0):
            time.sleep(_BEAT_SECONDS)
            if (now := self._read()) != self._found:
                return not now
        return True

    def ensure_held(self) -> None:
        """Call this before writing to the folder."""
        if not (self._is_mine() if self._beating else self.acquire()):
            raise RunError(f"Another command has taken over {self._file.parent}, so this one stops.")
        if self._beating is None:
            write_text(self._file, f"{self._token} 0")
            self._beating = threading.Thread(target=self._beat, name="raypipe-lease", daemon=True)
            self._beating.start()

    def release(self) -> None:
        self._released.set()
        if self._beating is not None:
            self._beating.join()
            with suppress(OSError):
                if self._is_mine():
                    self._file.unlink()

    def _beat(self) -> None:
        for number in count(1):
            if self._released.wait(_BEAT_SECONDS):
                return
            with suppress(OSError):
                if not self._is_mine():
                    return
                write_text(self._file, f"{self._token} {number}")

    def _is_mine(self) -> bool:
        return self._read().startswith(self._token)

    def _read(self) -> str:
        try:
            return self._file.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""


def folder_lock(folder: Location) -> KernelLock | Lease:
    return KernelLock(folder) if isinstance(folder, Path) else Lease(folder)
