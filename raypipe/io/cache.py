"""Measuring and downloading once, for all runs that share a cache folder."""

import fcntl
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raypipe.io.atomic import atomic_write, write_json
from raypipe.io.digests import fingerprint
from raypipe.io.storage import cache_folder, copy_file, is_uri, locate

COSTS_FORMAT = 4
"""Raise it when a measurement changes its form or its meaning."""


def cached_json(key: Any, measure: Callable[[], Any]) -> Any:
    """The result of `measure` as JSON gives it back. None is measured again the next time."""
    path = cache_folder("costs") / f"{fingerprint(COSTS_FORMAT, key)}.json"

    def read() -> Any:
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError):
            return None

    with cache_lock(path.name):  # of trials that start together, one measures
        if (result := read()) is None:
            result = json.loads(json.dumps(measure()))
            write_json(path, result)
    return result


def local_copy(name: str) -> str:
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
            with atomic_write(folder / relative) as scratch:
                copy_file(place.parent / relative, scratch)
    return str(folder / place.name)


@contextmanager
def cache_lock(*key: Any) -> Iterator[None]:
    """Wait until no other process with this cache is in a block with this key."""
    with (cache_folder("locks") / fingerprint(key)).open("ab") as file:
        with suppress(OSError):  # some shared file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
