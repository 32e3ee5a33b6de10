"""Unpacking a zip or tar archive of data into the cache, within a limit on what it may expand to."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.filesize import decimal

from raypipe.errors import ConfigError
from raypipe.io.atomic import PARTIAL_SUFFIX
from raypipe.io.cache_users import mark_in_use
from raypipe.io.digests import file_sha256
from raypipe.io.storage import cache_folder
from raypipe.messages import first_line

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")

# An archive may expand to the larger of these two. Text shrinks about 3 to 10 times, and images not at all.
_MAX_EXPANSION = 100
_ALWAYS_ALLOWED_BYTES = 100_000_000
_BYTES_PER_MEMBER = 512
"""What a member counts beside its content, so that millions of empty files reach the limit too."""
_UNPACK_ERRORS = (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def unpack_into_cache(setting: str, archive: Path, check: Callable[[Path], object]) -> Path:
    """Return the folder of the cache that holds an archive's files, unpacking it there the first time.

    `check` is given the files' folder before it enters the cache. Nothing is left if that raises `ConfigError`.
    """
    folder = cache_folder("archives") / file_sha256(archive)[:24]
    mark_in_use(folder)
    if folder.is_dir():
        return folder
    with TemporaryDirectory(PARTIAL_SUFFIX, dir=folder.parent, ignore_cleanup_errors=True) as scratch:
        unpacked = Path(scratch, folder.name)
        try:
            unpacked.mkdir()
            _unpack(setting, archive, unpacked)
            check(unpacked)
            unpacked.rename(folder)
        except ConfigError as error:
            raise ConfigError(str(error).replace(str(unpacked), str(archive))) from None
        except _UNPACK_ERRORS as error:
            if not folder.is_dir():  # if it is there, another run has just unpacked it
                raise ConfigError(
                    f"{setting}: {archive} can't be unpacked: {first_line(error)}. Unpack it, and name the folder."
                ) from None
    return folder


def _unpack(setting: str, archive: Path, folder: Path) -> None:
    """Unpack the archive. Neither library writes more of a member than its declared size, so those sizes are added."""
    free_bytes = shutil.disk_usage(folder).free
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zip_file:
            total = sum(member.file_size + _BYTES_PER_MEMBER for member in zip_file.infolist())
        _check_size(setting, archive, total, free_bytes)
        shutil.unpack_archive(archive, folder, "zip")
        return

    def members_within_limit(tar_file: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        total = 0
        for member in tar_file:  # A tar file has no index, so each size is known only when its turn comes.
            total += member.size + _BYTES_PER_MEMBER
            _check_size(setting, archive, total, free_bytes)
            yield member

    with tarfile.open(archive) as tar_file:
        tar_file.extractall(folder, members_within_limit(tar_file), filter="data")


def _check_size(setting: str, archive: Path, unpacked_bytes: int, free_bytes: int) -> None:
    problem = f"{setting}: {archive} expands to {decimal(unpacked_bytes)} or more"
    if unpacked_bytes > max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION * archive.stat().st_size):
        raise ConfigError(
            f"{problem}. The limit is {_MAX_EXPANSION} times an archive's size, or {decimal(_ALWAYS_ALLOWED_BYTES)} "
            "if that is more. If you trust it, unpack it yourself and name the folder."
        )
    if unpacked_bytes > free_bytes:
        raise ConfigError(
            f"{problem}, and the disk of the cache has {decimal(free_bytes)} free. Make room, as with "
            "`raypipe cache --clear`, or set RAYPIPE_CACHE to a folder on another disk."
        )
