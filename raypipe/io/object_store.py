"""Paths in an object store: universal_pathlib's `UPath` on top of a pyarrow file system.

`UPath` would reach a store through s3fs or gcsfs. raypipe uses pyarrow's file systems instead, because they need no
further dependency, cache no listings, and are what Ray Tune and Ray Train hand over. Nothing here is registered with
fsspec or universal_pathlib, so `s3://` keeps its usual meaning for other code in the process.
"""

import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

import pyarrow.fs
from fsspec.implementations.arrow import ArrowFSWrapper
from upath import UPath
from upath._chain import FSSpecChainParser

SCHEMES = ("s3", "gs", "gcs")

MAX_QUEUED_BYTES = 80 << 20
"""The most that an upload holds in memory: one of pyarrow's 10 MiB parts for each of its eight I/O threads."""

# To fsspec, "::" chains file systems, as in "zip::s3://...". Here it is part of a name, so chain on what no name has.
_UNCHAINED_PARSER = FSSpecChainParser()
_UNCHAINED_PARSER.link = "\0"


class _BoundedUpload(io.RawIOBase):
    """A pyarrow output stream that waits for the store whenever `MAX_QUEUED_BYTES` have been written.

    pyarrow's stream to S3 copies whatever it is given into a queue with no limit, and `flush` waits until that is
    empty. Its stream to GCS sends the data as it is written, so there `flush` has nothing to wait for.
    """

    def __init__(self, stream: pyarrow.NativeFile) -> None:
        self._stream = stream
        self._queued_bytes = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        buffer = pyarrow.py_buffer(data)
        start = 0
        while start < buffer.size:
            if self._queued_bytes == MAX_QUEUED_BYTES:
                self._stream.flush()
                self._queued_bytes = 0
            size = min(buffer.size - start, MAX_QUEUED_BYTES - self._queued_bytes)
            self._stream.write(buffer.slice(start, size))
            self._queued_bytes += size
            start += size
        return start

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._stream.close()


def is_access_denied(error: Exception) -> bool:
    """Return whether the store answered a request by refusing it. Only GCS's refusals have a type of their own."""
    return isinstance(error, PermissionError) or "AWS Error ACCESS_DENIED" in str(error)


class _StrictArrowFileSystem(ArrowFSWrapper):
    """An fsspec file system that raises if the store does not answer, where fsspec would report a missing file."""

    cachable = False  # fsspec would keep each instance for ever, under the address of its pyarrow file system.

    def file_info(self, path: str) -> pyarrow.fs.FileInfo:
        """Return what is at `path`. If the role may not look that up, find it out from listings."""
        try:
            return self.fs.get_file_info(path)
        except OSError as error:
            if not is_access_denied(error):
                raise
        path = path.rstrip("/")
        parent = path.rpartition("/")[0]
        # A role for objects alone can't look up the bucket. One for the keys under `team/` can't look up `team`.
        if self._list(path) or not parent:
            return pyarrow.fs.FileInfo(path, pyarrow.fs.FileType.Directory)
        try:
            for info in self._list(parent):
                if info.path == path:  # A file that the role can't read must not pass for a missing one.
                    return info
        except OSError as error:
            if not is_access_denied(error):
                raise
        return pyarrow.fs.FileInfo(path, pyarrow.fs.FileType.NotFound)

    def _list(self, path: str) -> list[pyarrow.fs.FileInfo]:
        return list(self.fs.get_file_info(pyarrow.fs.FileSelector(path, allow_not_found=True)))

    def exists(self, path: str, **options: Any) -> bool:
        return self.file_info(path).type != pyarrow.fs.FileType.NotFound

    def isfile(self, path: str) -> bool:
        return self.file_info(path).type == pyarrow.fs.FileType.File

    def isdir(self, path: str) -> bool:
        return self.file_info(path).type == pyarrow.fs.FileType.Directory

    def _open(self, path: str, mode: str = "rb", seekable: bool = True, **options: Any) -> Any:
        # These are pyarrow's own files. fsspec's wrapper takes any error that says "does not exist" for a missing
        # file, and in older versions it lacks `readinto`.
        if mode == "rb" and seekable:
            return self.fs.open_input_file(path)
        if mode == "rb":
            return self.fs.open_input_stream(path, compression=None)
        if mode == "wb":
            return _BoundedUpload(self.fs.open_output_stream(path, compression=None))
        return super()._open(path, mode, **options)


class ObjectPath(UPath):
    """A file or a folder in an object store. Its `path` is the bucket followed by the key, and `str` gives its URI."""

    __slots__ = ()

    @classmethod
    def from_filesystem(cls, filesystem: pyarrow.fs.FileSystem, path: str, scheme: str, query: str = "") -> Self:
        """Return `path` on `filesystem`. The `scheme` and the `query` serve only to write the path as a URI."""
        # The protocol tells `UPath` how to split a path. A file system of the user's own splits them as S3 does.
        protocol = scheme if scheme in SCHEMES else "s3"
        return cls(path.rstrip("/"), protocol=protocol, filesystem=filesystem, uri_scheme=scheme, uri_query=query)

    def __new__(cls, *segments: Any, **options: Any) -> Self:
        return object.__new__(cls)  # `UPath.__new__` would choose the class that is registered for the protocol.

    def __init__(self, *segments: Any, **options: Any) -> None:
        super().__init__(*segments, chain_parser=_UNCHAINED_PARSER, **options)

    def with_segments(self, *segments: Any) -> Self:
        """Return the path that joins `segments`. They are joined first, or a name such as "a::b" passes for a URI."""
        return super().with_segments(self.parser.join(*segments))

    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> ArrowFSWrapper:
        return _StrictArrowFileSystem(storage_options["filesystem"])

    def __str__(self) -> str:
        if not self.is_absolute():
            return super().__str__()
        uri = f"{self.storage_options['uri_scheme']}://{self.path}"
        query = self.storage_options["uri_query"]
        return f"{uri}?{query}" if query else uri

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectPath) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    @property
    def name(self) -> str:
        """The last component. For a bucket, that is the bucket's name."""
        return super().name or self.path

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        """The pyarrow file system that reaches the store."""
        return self.storage_options["filesystem"]

    def mkdir(self, *args: Any, **options: Any) -> None:
        """Do nothing: in an object store, a folder exists as soon as something is in it."""

    def iterdir(self) -> Iterator[Self]:
        """Yield what is directly in this folder. A store does not tell a missing folder from an empty one."""
        # On GCS, pyarrow's listing of one level leaves out every folder that has no marker object.
        is_gcs = self.filesystem.type_name == "gcs"
        selector = pyarrow.fs.FileSelector(self.path, allow_not_found=True, recursive=is_gcs)
        names = set()
        for info in self.filesystem.get_file_info(selector):
            relative_name = info.path.removeprefix(self.path).lstrip("/")
            names.add(relative_name.partition("/")[0])
        for name in sorted(names - {""}):
            yield self / name

    def file_info(self) -> pyarrow.fs.FileInfo:
        """Return the type of what is at this path, and for a file its size and its time."""
        return _StrictArrowFileSystem(self.filesystem).file_info(self.path)

    def remove_tree(self) -> None:
        """Remove everything under this folder. A bucket itself stays."""
        is_bucket = "/" not in self.path.rstrip("/")
        if is_bucket:
            for child in self.iterdir():
                if child.is_file():
                    child.unlink()
                child.remove_tree()
        elif self.is_dir():
            # On GCS, pyarrow ends by deleting the folder's marker object, which need not exist.
            with suppress(FileNotFoundError):
                self.filesystem.delete_dir(self.path)

    def list_files(self) -> list[pyarrow.fs.FileInfo]:
        """Return the files at any depth under this folder. Unlike `rglob`, this raises if the store does not answer."""
        selector = pyarrow.fs.FileSelector(self.path, allow_not_found=True, recursive=True)
        return [info for info in self.filesystem.get_file_info(selector) if info.is_file]
