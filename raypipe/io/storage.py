"""Locations: files and folders that are on a file system or in an object store.

`locate` turns a path or a URI into a `Location`. Both kinds have the methods of `pathlib.Path`, so most code need not
know which it holds. The functions here add what `shutil` offers for local paths only.
"""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeGuard
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.fs

from raypipe.errors import ConfigError
from raypipe.io.cache_users import join_cache
from raypipe.io.object_store import MAX_QUEUED_BYTES, SCHEMES, ObjectPath, is_access_denied
from raypipe.messages import first_line

Location = Path | ObjectPath
LocationName = str | os.PathLike[str] | ObjectPath
"""What a caller may pass to name a location."""

_COPY_CHUNK_BYTES = 16 << 20
_MAX_SERVER_COPY_BYTES = 5 * 10**9
"""The largest object that S3 copies in one request."""


def is_local(location: Location) -> TypeGuard[Path]:
    """Return whether `location` is on a file system, and not in an object store."""
    return isinstance(location, Path)


def is_location_name(value: object) -> TypeGuard[LocationName]:
    """Return whether `value` names a file or a folder, as opposed to being an object such as a dict."""
    return isinstance(value, str | os.PathLike | ObjectPath)


def is_uri(name: object) -> bool:
    """Return whether `name` has a scheme, as `s3://bucket/key` does."""
    return "://" in str(name)


def locate(name: LocationName) -> Location:
    """Return the absolute location that a path or a URI names. For an object store, check that the bucket is there."""
    if isinstance(name, ObjectPath):
        return name
    if not is_uri(name):
        return Path(os.path.abspath(os.path.expanduser(name)))
    uri = urlsplit(str(name))
    if uri.scheme == "file":
        return locate(unquote(uri.netloc + uri.path))
    return _connect(str(name))


def _connect(name: str) -> ObjectPath:
    """Return the path that an object store's URI names, or raise a `ConfigError` that says why it can't be used."""
    uri = urlsplit(name)
    bucket = uri.netloc
    if "@" in bucket:
        raise ConfigError(
            f"The {uri.scheme}:// URI holds credentials, which would be written into the results. "
            "Leave them out, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if uri.scheme not in SCHEMES or not bucket:
        raise ConfigError(
            f"{name} is not a place that raypipe can use. Name a folder, s3://BUCKET/... or gs://BUCKET/..."
        )
    try:
        filesystem = _open_filesystem(uri._replace(path="").geturl())
        location = ObjectPath.from_filesystem(filesystem, bucket + uri.path, uri.scheme, uri.query)
        bucket_exists = _bucket_exists(bucket, location)
    except (OSError, pa.ArrowException) as error:
        if is_access_denied(error):
            raise ConfigError(
                f"{name}: access is denied. Check the bucket's name, and use credentials that may list and read the "
                "objects there."
            ) from None
        raise ConfigError(
            f"{name} can't be reached: {first_line(error)}. Check the bucket's name, the credentials and the network."
        ) from None
    if not bucket_exists:
        raise ConfigError(f"{name}: there is no bucket {bucket}. Create it, or name another.")
    return location


def _open_filesystem(bucket_uri: str) -> pyarrow.fs.FileSystem:
    filesystem, _ = pyarrow.fs.FileSystem.from_uri(bucket_uri)
    return filesystem


def _bucket_exists(bucket: str, location: ObjectPath) -> bool:
    """Return whether `bucket` exists. Raise if the role may see neither the bucket nor `location` in it."""
    try:
        return location.filesystem.get_file_info(bucket).type != pyarrow.fs.FileType.NotFound
    except OSError as error:
        if not is_access_denied(error):
            raise
    # A store reports a missing bucket to any role, so what remains to check is the access to the objects.
    location.file_info()
    return True


def locate_on_filesystem(filesystem: pyarrow.fs.FileSystem, path: str) -> Location:
    """Return the location of `path` on a pyarrow file system, as Ray Tune and Ray Train name their storage."""
    if filesystem.type_name == "local":
        return locate(path)
    return ObjectPath.from_filesystem(filesystem, path, filesystem.type_name)


def list_files(folder: Location) -> list[str]:
    """Return the sorted names of the files at any depth under `folder`, relative to it."""
    if isinstance(folder, Path):
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return sorted(info.path.removeprefix(f"{folder.path}/") for info in folder.list_files())


def copy_file(source: Location, target: Location) -> None:
    """Copy a file, and create the target's folder if needed. In an object store it appears whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path) and isinstance(target, Path):
        shutil.copyfile(source, target)
        return
    if isinstance(target, ObjectPath) and _is_large_upload(source, target):
        # Closing a stream commits what it has so far. In a thread, Ctrl-C can't cut the copy short.
        with ThreadPoolExecutor(1, "raypipe-upload") as thread:
            thread.submit(_upload_in_chunks, source, target).result()
        return
    source_filesystem, source_path = _to_pyarrow(source)
    target_filesystem, target_path = _to_pyarrow(target)
    pyarrow.fs.copy_files(source_path, target_path, source_filesystem, target_filesystem)


def _is_large_upload(source: Location, target: ObjectPath) -> bool:
    """Return whether a file is too large for pyarrow's `copy_files`, which may queue all of it in memory."""
    if isinstance(source, ObjectPath) and source.filesystem.equals(target.filesystem):  # the store makes the copy
        return source.stat().st_size > _MAX_SERVER_COPY_BYTES
    return source.stat().st_size > MAX_QUEUED_BYTES


def _upload_in_chunks(source: Location, target: ObjectPath) -> None:
    with source.open("rb") as reader:
        writer = target.open("wb")
        try:
            shutil.copyfileobj(reader, writer, _COPY_CHUNK_BYTES)
        except OSError:
            # pyarrow can't abandon an upload. Unless the store has failed, closing commits a part of the file.
            with suppress(OSError):
                writer.close()
                target.unlink()
            raise
        writer.close()


def _to_pyarrow(location: Location) -> tuple[pyarrow.fs.FileSystem, str]:
    """Return the pyarrow file system that holds `location`, and its path there."""
    if isinstance(location, Path):
        return pyarrow.fs.LocalFileSystem(), str(location)
    return location.filesystem, location.path


def copy_tree(source: Location, target: Location) -> None:
    """Copy every file under `source` to the same relative name under `target`."""
    for name in list_files(source):
        copy_file(source / name, target / name)


def remove_tree(folder: Location) -> None:
    """Remove `folder` with everything in it, if it exists."""
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        folder.remove_tree()


def is_disk_full(error: OSError) -> bool:
    """Return whether a write failed for lack of space, or of quota."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def cache_root() -> Path:
    """Return the folder of raypipe's cache on this node, which may not exist yet."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raypipe"
    return Path(os.environ.get("RAYPIPE_CACHE") or default_root).absolute()


def cache_folder(name: str) -> Path:
    """Return a subfolder of raypipe's cache on this node, and create it if needed. Deleting it loses only time."""
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"The cache folder {folder} can't be created: {error.strerror}. Set RAYPIPE_CACHE to a writable folder."
        ) from None
    join_cache(folder.parent)
    return folder
