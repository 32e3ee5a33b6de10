"""Finding the files that a data setting names, and telling what each holds from its suffix."""

import glob
import os
import re
from enum import StrEnum
from functools import partial
from pathlib import Path

from raypipe.data.archives import ARCHIVE_SUFFIXES, unpack_into_cache
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean


class DataKind(StrEnum):
    """What a source of data holds. The values are for messages."""

    TEXT = "plain text"
    ROWS = "rows"
    IMAGES = "images"


DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
EVALUATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "validation_matched", "dev_matched", "test")
"""The names of the splits that `data.eval` takes, in order of preference."""

_ROW_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet", *DELIMITER_BY_SUFFIX}
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_REFUSED_SUFFIXES = {".arrow", ".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".pt", ".npy", ".pkl", ".heic"}
_NOT_DATA = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*")
_SPLIT_NAME = r"(train(?:ing)?|(?:validation|valid|val|dev|eval)(?:_(?:mis)?matched)?|test)(?![a-z])"
_SPLIT_AT_START_OF_NAME = re.compile(rf"(?:^|/){_SPLIT_NAME}")
_SPLIT_ANYWHERE = re.compile(rf"(?<![a-z]){_SPLIT_NAME}")
_NO_SPLIT = ""


def find_files(setting: str, pattern: str, rows_name_images: bool = False) -> list[Path]:
    """Return the files that a path, a glob, a folder or an archive stands for, in name order.

    `setting` is the key that gave `pattern`, such as "data.train". It chooses among the splits of a folder. An archive
    is unpacked into the cache, and the paths are those of the unpacked files. With `rows_name_images`, the images in a
    folder that has rows belong to those rows, and are left out.
    """
    if os.path.isfile(pattern) and pattern.lower().endswith(ARCHIVE_SUFFIXES):
        check = partial(_check_folder, setting, pattern, rows_name_images)
        files = _list_folder(setting, unpack_into_cache(setting, Path(pattern), check=check), rows_name_images)
    elif os.path.isdir(pattern):
        files = _list_folder(setting, Path(pattern), rows_name_images)
    else:
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        files = sorted(Path(match) for match in matches if os.path.isfile(match))
    _check_files(setting, pattern, files)
    return files


def get_format_suffix(path: Path) -> str:
    """Return the suffix that tells a file's format, in lower case: ".csv" for "Train.CSV.gz"."""
    name = path.name.lower()
    if name.endswith(_COMPRESSION_SUFFIXES):
        name = name.rpartition(".")[0]
    return Path(name).suffix


def get_data_kind(path: Path) -> DataKind:
    """Return what a file holds, going by its suffix. An unknown suffix means plain text."""
    suffix = get_format_suffix(path)
    if suffix in _ROW_SUFFIXES:
        return DataKind.ROWS
    if suffix in _IMAGE_SUFFIXES:
        return DataKind.IMAGES
    return DataKind.TEXT


def suggest_similar_file(pattern: str) -> str:
    """Return " Did you mean X?" for a file in the same folder with a similar name, or ""."""
    folder, name = os.path.split(pattern)
    try:
        return did_you_mean(name, os.listdir(folder or "."), cutoff=0.8)  # a shared suffix alone scores 0.6
    except (OSError, ValueError):
        return ""


def _check_folder(setting: str, pattern: str, rows_name_images: bool, folder: Path) -> None:
    _check_files(setting, pattern, _list_folder(setting, folder, rows_name_images))


def _check_files(setting: str, pattern: str, files: list[Path]) -> None:
    """Refuse files that are missing, unreadable, all empty, or of more than one kind."""
    if not files:
        raise ConfigError(
            f"{setting}: there is no file at {pattern}.{suggest_similar_file(pattern)} Name a file, a glob or a folder."
        )
    for path in files:
        suffix = get_format_suffix(path)
        if suffix in _REFUSED_SUFFIXES:
            raise ConfigError(
                f"{setting}: {path} is a {suffix} file, which raypipe does not read. "
                "Save it as CSV, JSON Lines, Parquet, plain text or a JPEG."
            )
        if not os.access(path, os.R_OK):
            raise ConfigError(f"{setting}: {path} can't be read. Check its permissions.")
    if not any(path.stat().st_size for path in files):
        raise ConfigError(f"{setting}: {pattern} is empty. Name a file that holds text or rows.")

    first = files[0]
    first_kind = get_data_kind(first)
    for path in files:
        if get_data_kind(path) is not first_kind:
            raise ConfigError(
                f"{setting}: {pattern} mixes {first_kind} with {get_data_kind(path)} ({first.name}, {path.name}). "
                f"Choose one kind with a glob, such as '**/*{first.suffix}'."
            )


def _list_folder(setting: str, folder: Path, rows_name_images: bool) -> list[Path]:
    """Return the data files under a folder or, if it holds several splits, those of the split that `setting` is for."""
    files = []
    for name in glob.glob("**", root_dir=folder, recursive=True):
        file = Path(name)
        if (folder / file).is_file() and not _NOT_DATA.fullmatch(file.name) and "__MACOSX" not in file.parts:
            files.append(file)
    files.sort()
    if rows_name_images and DataKind.ROWS in map(get_data_kind, files):
        files = [file for file in files if get_data_kind(file) is not DataKind.IMAGES]

    files_by_split = _group_by_split(files)
    splits = sorted(files_by_split.keys() - {_NO_SPLIT})
    would_evaluate_on_training_data = setting != "data.train" and list(files_by_split) == ["train"]
    if len(splits) > 1 or would_evaluate_on_training_data:
        files = files_by_split[_choose_split(setting, folder, splits)]
    return [folder / file for file in files]


def _choose_split(setting: str, folder: Path, splits: list[str]) -> str:
    if setting == "data.train":
        preferred = ["train"]
    else:
        preferred = [*EVALUATION_SPLITS, *(split for split in splits if split != "train")]
    for split in preferred:
        if split in splits:
            return split
    raise ConfigError(f"{setting}: {folder} has no {preferred[0]} split, only {' and '.join(splits)}. Name a file.")


def _group_by_split(files: list[Path]) -> dict[str, list[Path]]:
    """Group relative paths by the split that they name.

    A file or folder whose name starts with a split's belongs to that split. A split elsewhere in a name, as in
    "wiki.train.raw", counts only if every path has one, since "on-the-train.txt" names none.
    """
    searched_names = _get_names_to_search(files)
    matches = [_SPLIT_ANYWHERE.search(name) for name in searched_names]
    if not all(matches):
        matches = [_SPLIT_AT_START_OF_NAME.search(name) for name in searched_names]
    files_by_split: dict[str, list[Path]] = {}
    for file, match in zip(files, matches, strict=True):
        split = match[1].removesuffix("ing") if match else _NO_SPLIT
        files_by_split.setdefault(split, []).append(file)
    return files_by_split


def _get_names_to_search(files: list[Path]) -> list[str]:
    """Return the part of each path that may name a split, in lower case."""
    images = [file for file in files if get_data_kind(file) is DataKind.IMAGES]
    if not images:
        return ["/".join(file.parts).lower() for file in files]
    # An image and its class may have any name, so there are splits only if one lies above the classes.
    if any(_SPLIT_AT_START_OF_NAME.search("/".join(image.parts[:-2]).lower()) for image in images):
        return ["/".join(file.parts[:-1]).lower() for file in files]
    return [""] * len(files)
