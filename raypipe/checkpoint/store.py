"""A run's checkpoint folders. One counts only once its manifest is there, and the manifest is written last."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from raypipe.disk import fresh_folder, write_json
from raypipe.errors import ConfigError

CHECKPOINT_FORMAT = 1
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoints:
    root: Path

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def begin(self, step: int) -> Path:
        return fresh_folder(self.folder(step))

    def commit(self, step: int, files: list[Path | None], keep: int | Literal["all"]) -> None:
        sizes = {path.name: {"bytes": path.stat().st_size} for path in files if path is not None}
        write_json(self.folder(step) / _MANIFEST, {"format": CHECKPOINT_FORMAT, "step": step, "files": sizes})
        kept = [each for each in self.whole() if each <= step][0 if keep == "all" else -keep :]
        for other in set(self._steps()) - set(kept):
            (self.folder(other) / _MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(self.folder(other))

    def whole(self) -> list[int]:
        """The steps that can be resumed from, in order."""
        return [step for step in self._steps() if self._is_whole(step)]

    def damaged(self) -> list[int]:
        """The steps whose checkpoint was committed and has changed since."""
        return [step for step in self._steps() if (self.folder(step) / _MANIFEST).exists() and not self._is_whole(step)]

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.root.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def _is_whole(self, step: int) -> bool:
        folder = self.folder(step)
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            if manifest["format"] <= CHECKPOINT_FORMAT:
                return all((folder / name).stat().st_size == file["bytes"] for name, file in manifest["files"].items())
        except (OSError, ValueError, KeyError, TypeError):
            return False
        raise ConfigError(f"{folder} was written by a newer raypipe. Upgrade raypipe to resume it.")
