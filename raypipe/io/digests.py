"""Hashes of settings and of files, which show whether those have changed."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from raypipe.io.storage import Location

_READ_BYTES = 16 << 20
_PAGE_BYTES = 4096
_SAMPLED_PAGES = 256


def fingerprint(*values: Any) -> str:
    """Return 24 hex digits that identify `values`. They are hashed as JSON, with `str` for what JSON can't hold."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def file_sha256(path: Location) -> str:
    """Return the SHA-256 of a file. It is read in large chunks, since in an object store each read is a request."""
    sha256 = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            sha256.update(chunk)
    return sha256.hexdigest()


def sampled_digest(path: Path) -> str:
    """Return a file's size and a hash of evenly spaced pages of it.

    This suits files of weights, which are too large to read whole, and which change all over if they change at all.
    """
    size = path.stat().st_size
    stride = max(_PAGE_BYTES, size // _SAMPLED_PAGES)
    sha256 = hashlib.sha256()
    with path.open("rb") as file:
        for offset in range(0, size, stride):
            sha256.update(os.pread(file.fileno(), _PAGE_BYTES, offset))
    return f"{size} {sha256.hexdigest()}"
