"""Finding the files that a data setting names, and telling their kinds."""

import glob
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from enum import StrEnum
from pathlib import Path

from raypipe.errors import ConfigError
from raypipe.io.atomic import PARTIAL_SUFFIX
from raypipe.io.digests import file_sha256
from raypipe.io.storage import cache_folder
from raypipe.messages import did_you_mean, first_line


class DataKind(StrEnum):
    TEXT = "plain text"
    ROWS = "rows"
    IMAGES = "pictures"


DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
EVALUATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "validation_matched", "dev_matched", "test")
_ROWS = {".json", ".jsonl", ".ndjson", ".parquet", *DELIMITERS}
_PICTURES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
_UNSUPPORTED = {".arrow", ".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".pt", ".npy", ".pkl", ".heic"}
_CLUTTER = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*")
_SPLIT = r"(train(?:ing)?|(?:validation|valid|val|dev|eval)(?:_(?:mis)?matched)?|test)(?![a-z])"


def find_files(key: str, pattern: str) -> list[Path]:
    """The files of a path, a glob, a folder or an archive, in name order. `key` is the setting."""
    if os.path.isfile(pattern) and pattern.lower().endswith(_ARCHIVES):
        files = _in_folder(key, _unpacked(key, Path(pattern)))
    elif os.path.isdir(pattern):
        files = _in_folder(key, Path(pattern))
    else:
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        files = sorted(Path(match) for match in matches if os.path.isfile(match))
    if not files:
        raise ConfigError(
            f"{key}: there is no file at {pattern}.{suggest_similar_file(pattern)} Name a file, a glob or a folder."
        )
    for path in files:
        if suffix(path) in _UNSUPPORTED:
            raise ConfigError(
                f"{key}: {path} is a {suffix(path)} file, which raypipe does not read. "
                "Save it as CSV, JSON Lines, Parquet, plain text or a JPEG."
            )
        if not os.access(path, os.R_OK):
            raise ConfigError(f"{key}: {path} can't be read. Check its permissions.")
    if not any(path.stat().st_size for path in files):
        raise ConfigError(f"{key}: {pattern} is empty. Name a file that holds text or rows.")
    if other := next((path for path in files if kind_of(path) is not kind_of(files[0])), None):
        raise ConfigError(
            f"{key}: {pattern} mixes {kind_of(files[0])} with {kind_of(other)} ({files[0].name}, {other.name}). "
            f"Choose one kind with a glob, such as '**/*{files[0].suffix}'."
        )
    return files


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def kind_of(path: Path) -> DataKind:
    return DataKind.ROWS if suffix(path) in _ROWS else DataKind.IMAGES if suffix(path) in _PICTURES else DataKind.TEXT


def suggest_similar_file(pattern: str) -> str:
    folder, name = os.path.split(pattern)
    try:
        return did_you_mean(name, os.listdir(folder or "."), cutoff=0.8)  # a shared suffix alone scores 0.6
    except OSError:
        return ""


def _in_folder(key: str, folder: Path) -> list[Path]:
    """Of a folder that holds several splits, only the one that `key` is for."""
    names = [Path(each) for each in glob.glob("**", root_dir=folder, recursive=True) if (folder / each).is_file()]
    files = sorted(each for each in names if not _CLUTTER.fullmatch(each.name) and "__MACOSX" not in each.parts)
    splits = _splits(files)
    named, is_training = sorted(splits.keys() - {""}), key == "data.train"
    if len(named) > 1 or (list(splits) == ["train"] and not is_training):
        wanted = ["train"] if is_training else [*EVALUATION_SPLITS, *(each for each in named if each != "train")]
        if not (chosen := next((name for name in wanted if name in splits), None)):
            raise ConfigError(f"{key}: {folder} has no {wanted[0]} split, only {' and '.join(named)}. Name a file.")
        files = splits[chosen]
    return [folder / file for file in files]


def _splits(files: list[Path]) -> dict[str, list[Path]]:
    """A name that begins with a split's is of that split. Elsewhere in a name it counts only if all names have one."""
    texts = ["/".join(each.parts).lower() for each in files]
    if pictures := [each for each in files if kind_of(each) is DataKind.IMAGES]:
        # A picture and its class may have any name, so some split must lie above the classes.
        has_splits = any(re.search(rf"(?:^|/){_SPLIT}", "/".join(each.parts[:-2]).lower()) for each in pictures)
        texts = [text.rpartition("/")[0] * has_splits for text in texts]
    matches = [re.search(rf"(?<![a-z]){_SPLIT}", text) for text in texts]
    if not all(matches):
        matches = [re.search(rf"(?:^|/){_SPLIT}", text) for text in texts]
    splits: dict[str, list[Path]] = {}
    for file, match in zip(files, matches, strict=True):
        splits.setdefault(match[1].removesuffix("ing") if match else "", []).append(file)
    return splits


def _unpacked(key: str, archive: Path) -> Path:
    folder = cache_folder("archives") / file_sha256(archive)[:24]
    if not folder.is_dir():
        scratch = tempfile.mkdtemp(PARTIAL_SUFFIX, dir=folder.parent)
        try:
            if archive.suffix.lower() == ".zip":
                shutil.unpack_archive(archive, scratch, "zip")
            else:
                shutil.unpack_archive(archive, scratch, "tar", filter="data")
            os.rename(scratch, folder)
        except (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile) as error:
            if not folder.is_dir():  # or another run has just unpacked it
                raise ConfigError(
                    f"{key}: {archive} can't be unpacked: {first_line(error)}. Unpack it, and name the folder."
                ) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder
