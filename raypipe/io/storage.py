"""Places that hold a run: a folder on a disk, or one in an object store, which pyarrow's file systems reach."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeGuard
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.fs

from raypipe.errors import ConfigError
from raypipe.messages import first_line

_SCHEMES = ("s3", "gs", "gcs")


@dataclass(frozen=True)
class Remote:
    """A place in an object store. It offers as much of `pathlib.Path` as a run needs."""

    scheme: str
    key: str
    """The bucket, and the path in it."""
    query: str
    system: Any = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}{'?' * bool(self.query)}{self.query}"

    def __truediv__(self, name: str) -> "Remote":
        return replace(self, key=f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def parent(self) -> "Remote":
        return replace(self, key=self.key.rpartition("/")[0] or self.key)

    @property
    def bucket(self) -> "Remote":
        return replace(self, key=self.key.partition("/")[0])

    def info(self) -> Any:
        return self.system.get_file_info(self.key)

    def exists(self) -> bool:
        return self.info().type != pyarrow.fs.FileType.NotFound

    def is_file(self) -> bool:
        return self.info().type == pyarrow.fs.FileType.File

    def is_dir(self) -> bool:
        return self.info().type == pyarrow.fs.FileType.Directory

    def iterdir(self) -> Iterator["Remote"]:
        return (replace(self, key=each.path) for each in self.listing(recursive=False))

    def listing(self, recursive: bool) -> list[Any]:
        return list(self.system.get_file_info(pyarrow.fs.FileSelector(self.key, True, recursive)))

    def read_bytes(self) -> bytes:
        with self.system.open_input_stream(self.key, compression=None) as stream:
            return bytes(stream.read())

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """A folder is there as soon as something is in it."""

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.is_file():
            self.system.delete_file(self.key)


Location = Path | Remote
LocationName = str | os.PathLike[str] | Remote
"""What a caller may pass to name a location."""


def is_local(location: Location) -> TypeGuard[Path]:
    """Return whether `location` is on a file system, and not in an object store."""
    return isinstance(location, Path)


def is_location_name(value: object) -> TypeGuard[LocationName]:
    """Return whether `value` names a file or a folder, as opposed to being an object such as a dict."""
    return isinstance(value, str | os.PathLike | Remote)


def is_uri(name: object) -> bool:
    return "://" in str(name)


def locate(name: "str | os.PathLike[str] | Remote") -> Location:
    """The absolute path or the remote place that `name` stands for."""
    if isinstance(name, Remote):
        return name
    if not is_uri(name):
        return Path(os.path.abspath(os.path.expanduser(name)))
    parts = urlsplit(os.fspath(name))
    if parts.scheme == "file":
        return locate(unquote(parts.netloc + parts.path))
    if "@" in parts.netloc:
        raise ConfigError(
            f"The {parts.scheme}:// URI holds credentials, which would be written into the results. "
            "Leave them out, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if parts.scheme not in _SCHEMES or not parts.netloc:
        raise ConfigError(
            f"{name} is not a place that raypipe can use. Name a folder, s3://BUCKET/... or gs://BUCKET/..."
        )
    try:
        system = pyarrow.fs.FileSystem.from_uri(parts._replace(path="").geturl())[0]
        place = Remote(parts.scheme, (parts.netloc + parts.path).rstrip("/"), parts.query, system)
        found = place.bucket.exists()
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(
            f"{name} can't be reached: {first_line(error)}. Check the bucket's name, the credentials and the network."
        ) from None
    if not found:
        raise ConfigError(f"{name}: there is no bucket {parts.netloc}. Create it, or name another.")
    return place


def locate_in(system: Any, path: str) -> Location:
    """The place that a pyarrow file system and a path stand for, as Tune and Train give them."""
    return locate(path) if system.type_name == "local" else Remote(system.type_name, path.rstrip("/"), "", system)


def size_of(file: Location) -> int:
    if isinstance(file, Path):
        return file.stat().st_size
    if (size := file.info().size) is None:
        raise FileNotFoundError(str(file))
    return int(size)


def files_under(folder: Location) -> list[str]:
    """Relative to `folder`, at any depth."""
    if isinstance(folder, Path):
        return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())
    return sorted(each.path.removeprefix(f"{folder.key}/") for each in folder.listing(recursive=True) if each.is_file)


def open_input(file: Location) -> Any:
    """For reading at any position."""
    return file.open("rb") if isinstance(file, Path) else file.system.open_input_file(file.key)


def open_output(file: Location) -> Any:
    return file.open("wb") if isinstance(file, Path) else file.system.open_output_stream(file.key, compression=None)


def copy_file(source: Location, target: Location) -> None:
    """An object appears whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path) and isinstance(target, Path):
        shutil.copyfile(source, target)
        return
    names = [str(each) if isinstance(each, Path) else each.key for each in (source, target)]
    systems = [pyarrow.fs.LocalFileSystem() if isinstance(each, Path) else each.system for each in (source, target)]
    pyarrow.fs.copy_files(*names, *systems)


def copy_tree(source: Location, target: Location) -> None:
    for name in files_under(source):
        copy_file(source / name, target / name)


def remove_tree(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.is_dir():
        folder.system.delete_dir(folder.key)


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached result. Deleting it loses nothing but time."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raypipe"
    folder = Path(os.environ.get("RAYPIPE_CACHE") or default).absolute() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"The cache folder {folder} can't be created: {error.strerror}. Set RAYPIPE_CACHE to a writable folder."
        ) from None
    return folder
