"""What a node keeps in its cache: measurements, digests, downloads from an object store, and the driver's files."""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raypipe.io.atomic import atomic_write, write_json
from raypipe.io.cache_users import mark_in_use
from raypipe.io.digests import file_sha256, fingerprint, sampled_digest
from raypipe.io.locks import cache_lock
from raypipe.io.object_store import ObjectPath
from raypipe.io.storage import cache_folder, copy_file, is_uri, locate

COSTS_FORMAT = 5
"""Raise this when a cached measurement changes its layout or its meaning."""
_DIGESTS_FORMAT = 1
_CHECKSUM_SUFFIX = ".checksum"
_TIME_RESOLUTION_SECONDS = 2
"""A file that changed less than this long ago may change again without its times showing it."""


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


def record_checksums(*paths: Path) -> None:
    """Note the checksums of the files of one entry, which have just been written. They differ only in their suffix."""
    write_json(paths[0].with_suffix(_CHECKSUM_SUFFIX), [file_sha256(path) for path in paths])


def is_intact(*paths: Path) -> bool:
    """Return whether these files are as `record_checksums` saw them. If so, they stay while this process lives."""
    checksum_file = paths[0].with_suffix(_CHECKSUM_SUFFIX)
    mark_in_use(checksum_file, *paths)
    try:
        return bool(_read_json_or_none(checksum_file) == [file_sha256(path) for path in paths])
    except OSError:
        return False


def remembered_digest(path: Path, kind: str, compute: Callable[[Path], str], claimed: str | None = None) -> str:
    """Return `compute(path)`, which is called again only when the file's size or one of its times has changed.

    `kind` tells one function from another. `claimed` is a digest that came with the file. It is believed when the file
    is first seen, and for as long as the file stays as it was then.
    """
    status = path.stat()
    version = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    key = fingerprint(_DIGESTS_FORMAT, kind, path.name, claimed, status.st_dev, status.st_ino)  # it survives a move
    note_path = cache_folder("digests") / f"{key}.json"
    with cache_lock(key):  # Of several trials that start together, only one reads the file.
        note = _read_json_or_none(note_path)
        if isinstance(note, list) and note[1:] == version:
            return str(note[0])
        is_settled = time.time() - status.st_ctime > _TIME_RESOLUTION_SECONDS
        digest = claimed if claimed is not None and note is None else compute(path)
        if is_settled or digest == claimed:
            with suppress(OSError):  # Without the note, the next run only takes longer.
                write_json(note_path, [digest, *version])
    return digest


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
    source_info = source.file_info()
    files = [source_info] if source_info.is_file else source.list_files()
    versions = [(info.path, info.size, info.mtime_ns) for info in files]
    folder = cache_folder("downloads") / fingerprint(str(source), versions)
    mark_in_use(folder)
    for info in files:
        relative_name = source.name + info.path.removeprefix(source.path)
        target = folder / relative_name
        leaves_the_cache = ".." in Path(relative_name).parts
        if leaves_the_cache or (target.exists() and target.stat().st_size == info.size):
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
    times: tuple[int, ...] = ()
    """When the files last changed on the driver's node, if a copy from before then must not be used."""

    @staticmethod
    def from_files(folder: Path, names: Iterable[str]) -> "FileManifest":
        """Return the manifest of the files with these names in `folder`."""
        digests = tuple((name, sampled_digest(folder / name)) for name in sorted(names))
        return FileManifest(folder, digests)

    def with_file_times(self) -> "FileManifest":
        """Return the manifest of files that a user may edit. The digests are samples, and miss a small edit."""
        return replace(self, times=tuple((self.folder / name).stat().st_mtime_ns for name, _ in self.digests))

    @property
    def local_folder(self) -> Path:
        """The folder that holds the files on this node, or that will once they are sent."""
        if not self._find_missing(self.folder):
            return self.folder
        copy = cache_folder("copies") / fingerprint(self.digests, *self.times)
        mark_in_use(copy)
        return copy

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
