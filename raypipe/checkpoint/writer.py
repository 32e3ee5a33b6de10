"""Writing tensors to a file while training goes on, from a copy in host memory if there is room for one."""

import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

import psutil
from torch import Tensor

from raypipe.io.storage import Location
from raypipe.io.tensor_files import CHUNK_BYTES, WrittenFile, serialize_tensors, write_chunks, write_tensors

_CGROUP = Path("/sys/fs/cgroup")


def start_writing(tensors: dict[str, Tensor], path: Location, max_copy_bytes: float) -> Future[WrittenFile]:
    """Write `tensors` as a safetensors file. Once this returns, they may change.

    If they fit in `max_copy_bytes`, they are copied, and a thread writes the copy. Otherwise they are written now.
    """
    total_bytes = sum(tensor.nbytes for tensor in tensors.values())
    if total_bytes > max_copy_bytes or not hasattr(os, "memfd_create"):
        finished: Future[WrittenFile] = Future()
        finished.set_result(write_tensors(tensors, path))
        return finished

    # A file in memory goes back to the system when it is closed. The heap of a CPU stage never does.
    copy = os.fdopen(os.memfd_create("checkpoint"), "w+b")
    copy.writelines(serialize_tensors(tensors))
    thread = ThreadPoolExecutor(1, "raypipe-save")
    writing = thread.submit(_write_copy, copy, path)
    thread.shutdown(wait=False)
    return writing


def _write_copy(copy: BinaryIO, path: Location) -> WrittenFile:
    with copy:
        copy.seek(0)
        return write_chunks(iter(partial(copy.read, CHUNK_BYTES), b""), path)


def available_host_memory() -> int:
    """Return the bytes of memory that are available, within any limit of the container."""
    available = int(psutil.virtual_memory().available)
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        used = int((_CGROUP / "memory.current").read_text())
        statistics = (_CGROUP / "memory.stat").read_text()
    except (OSError, ValueError):  # no container, or no limit
        return available
    page_cache = sum(map(int, re.findall(r"^(?:in)?active_file (\d+)", statistics, re.MULTILINE)))
    return min(available, limit - used + page_cache)
