"""Short names for data and for files, which change when those do."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from raypipe.io.storage import Location, open_input

_PIECE = 16 << 20


def fingerprint(*parts: Any) -> str:
    """Of plain data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def file_sha256(path: Location) -> str:
    """The file's SHA-256. It is read in large pieces, since each is a request to an object store."""
    sha256 = hashlib.sha256()
    with open_input(path) as file:
        while piece := file.read(_PIECE):
            sha256.update(piece)
    return sha256.hexdigest()


def sampled_digest(path: Path) -> str:
    """A digest of 256 evenly spaced pages, for files of weights: they are large, and change all over."""
    size, sha256 = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(4096, size // 256)):
            sha256.update(os.pread(file.fileno(), 4096, start))
    return f"{size} {sha256.hexdigest()}"
