"""What a node keeps in its cache: measurements, downloads from an object store, and files sent by the driver."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raypipe.io.atomic import atomic_write, write_json
from raypipe.io.digests import fingerprint, sampled_digest
from raypipe.io.locks import cache_lock
from raypipe.io.object_store import ObjectPath
from raypipe.io.storage import cache_folder, copy_file, is_uri, locate

COSTS_FORMAT = 4
"""Raise this when a cached measurement changes its layout or its meaning."""


def cached_json(key: Any, measure: Callable[[], Any]) -> Any:
    """Return the result that is cached under `key`, or call `measure` and cache its result.

    Either way the result has been through JSON, so tuples come back as lists. A result of None is measured again the
    next time.
    """
    path = cache_folder("costs") / f"{fingerprint(COSTS_FORMAT, key)}.json"
    with cache_lock(path.name):  # Of several trials that start together, only one measures.
        result = _read_json_or_none(path)
        if result is None:
            result = json.loads(json.dumps(measure()))
            write_json(path, result)
    return result


def _read_json_or_none(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def fetch_local_copy(name: str) -> str:
    """Return a local path for a file or a folder. One in an object store is downloaded, and again if it has changed."""
    if not is_uri(name):
        return name
    location = locate(name)
    if isinstance(location, Path):
        return str(location)
    return str(_download(location))


def _download(source: ObjectPath) -> Path:
    """Download the files of `source` that the cache lacks, and return the path of the copy."""
    source_info = source.filesystem.get_file_info(source.path)
    files = [source_info] if source_info.is_file else source.list_files()
    versions = [(info.path, info.size, info.mtime_ns) for info in files]
    folder = cache_folder("downloads") / fingerprint(str(source), versions)
    for info in files:
        relative_name = source.name + info.path.removeprefix(source.path)
        target = folder / relative_name
        leaves_the_cache = ".." in Path(relative_name).parts
        if leaves_the_cache or target.exists():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as scratch:
            copy_file(source.with_segments(info.path), scratch)
    return folder / source.name


@dataclass(frozen=True)
class FileManifest:
    """The files that a stage reads, wherever it runs. A node that lacks them is sent a copy for its cache."""

    folder: Path
    """The folder that holds the files on the driver's node."""
    digests: tuple[tuple[str, str], ...]
    """The name and the digest of each file in the folder that is needed."""

    @staticmethod
    def from_files(folder: Path, names: Iterable[str]) -> "FileManifest":
        """Return the manifest of the files with these names in `folder`."""
        digests = tuple((name, sampled_digest(folder / name)) for name in sorted(names))
        return FileManifest(folder, digests)

    @property
    def local_folder(self) -> Path:
        """The folder that holds the files on this node, or that will once they are sent."""
        if self._find_missing(self.folder):
            return cache_folder("copies") / fingerprint(self.digests)
        return self.folder

    def missing_files(self) -> list[str]:
        """Return the names of the files that have yet to be sent to this node."""
        return self._find_missing(self.local_folder)

    def _find_missing(self, folder: Path) -> list[str]:
        return [name for name, digest in self.digests if not _has_digest(folder / name, digest)]


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return sampled_digest(path) == digest
    except OSError:
        return False
