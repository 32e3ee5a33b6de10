"""Finding the files that a data setting names, and telling their kinds."""

import glob
import hashlib
import os
from pathlib import Path

from raypipe.errors import ConfigError, suggestion

_RECORDS = {".json", ".jsonl", ".ndjson", ".parquet"}
_UNSUPPORTED = {".csv", ".tsv", ".arrow", ".xlsx", ".xls", ".docx", ".pdf", ".zip", ".tar", ".pt", ".npy"}


def find_files(key: str, pattern: str) -> list[Path]:
    """The files of a path, a glob or a folder, in name order. `key` is the setting, for messages."""
    if os.path.isdir(pattern):
        matches = glob.glob(os.path.join(glob.escape(pattern), "**"), recursive=True)
    else:
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    files = sorted(Path(match) for match in matches if os.path.isfile(match))
    if not files:
        raise ConfigError(f"{key}: there is no file at {pattern}.{_near(pattern)} Name a file, a glob or a folder.")
    for path in files:
        if suffix(path) in _UNSUPPORTED:
            raise ConfigError(
                f"{key}: {path} is a {suffix(path)} file, which raypipe does not read. "
                "Save it as plain text, JSON Lines or Parquet."
            )
        if not os.access(path, os.R_OK):
            raise ConfigError(f"{key}: {path} can't be read. Check its permissions.")
    if not any(path.stat().st_size for path in files):
        raise ConfigError(f"{key}: {pattern} is empty. Name a file that holds text or rows.")
    other = next((path for path in files if holds_records(path) != holds_records(files[0])), None)
    if other:
        raise ConfigError(
            f"{key}: {pattern} mixes plain text with rows ({files[0].name}, {other.name}). "
            f"Choose one kind with a glob, such as '*{other.suffix}'."
        )
    return files


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def holds_records(path: Path) -> bool:
    """Whether the file holds rows with named columns. Any other file is plain text."""
    return suffix(path) in _RECORDS


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _near(pattern: str) -> str:
    folder, name = os.path.split(pattern)
    try:
        return suggestion(name, os.listdir(folder or "."), cutoff=0.8)  # a shared suffix alone scores 0.6
    except OSError:
        return ""
