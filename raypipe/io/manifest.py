"""Files that a stage reads, wherever it runs: a node that lacks them gets a copy in its cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from raypipe.io.digests import fingerprint, sampled_digest
from raypipe.io.storage import cache_folder


@dataclass(frozen=True)
class FileManifest:
    folder: Path
    """On the driver's node."""
    digests: tuple[tuple[str, str], ...]
    """Of each file in it that is needed."""

    @staticmethod
    def of(folder: Path, names: Iterable[str]) -> "FileManifest":
        return FileManifest(folder, tuple((name, sampled_digest(folder / name)) for name in sorted(names)))

    @property
    def local_folder(self) -> Path:
        """The folder that has them on this node, or that will."""
        return cache_folder("copies") / fingerprint(self.digests) if self._missing_files(self.folder) else self.folder

    def missing_files(self) -> list[str]:
        """Those that have yet to be sent to this node."""
        return self._missing_files(self.local_folder)

    def _missing_files(self, folder: Path) -> list[str]:
        return [name for name, digest in self.digests if not _has(folder / name, digest)]


def _has(path: Path, digest: str) -> bool:
    try:
        return sampled_digest(path) == digest
    except OSError:
        return False
