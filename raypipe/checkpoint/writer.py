"""Writing a stage's file of a checkpoint: from a copy while training goes on, or else while it waits."""

import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import psutil
from torch import Tensor

from raypipe.io.storage import Location
from raypipe.io.tensor_files import CHUNK_BYTES, WrittenFile, serialize_tensors, write_chunks, write_tensors

_CGROUP = Path("/sys/fs/cgroup")


class Writer:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "raypipe-save")
        self._writing: Future[WrittenFile] | None = None

    def start(self, tensors: dict[str, Tensor], path: Location, room: float) -> None:
        """Once this returns, the tensors may change. `room` is the bytes that a copy of them may take."""
        if not hasattr(os, "memfd_create") or sum(each.nbytes for each in tensors.values()) > room:
            self._writing = Future()
            self._writing.set_result(write_tensors(tensors, path))
            return
        # A file in memory goes back to the system when it is closed. The heap of a CPU stage never does.
        copy = os.fdopen(os.memfd_create("checkpoint"), "w+b")
        copy.writelines(serialize_tensors(tensors))
        self._writing = self._thread.submit(_drain, copy, path)

    def written(self) -> list[WrittenFile] | None:
        """None while it is still at work. Raises what the writing raised."""
        if self._writing is None:
            return []
        return [self._writing.result()] if self._writing.done() else None


def _drain(copy: BinaryIO, path: Location) -> WrittenFile:
    with copy:
        copy.seek(0)
        return write_chunks(iter(partial(copy.read, CHUNK_BYTES), b""), path)


def spare_memory() -> int:
    """Of the host, within any limit of the container."""
    spare = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):
        limit, used = (int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        cached = re.findall(r"^(?:in)?active_file (\d+)", (_CGROUP / "memory.stat").read_text(), re.MULTILINE)
        spare = min(spare, limit - used + sum(map(int, cached)))
    return spare
