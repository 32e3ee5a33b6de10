"""A run's checkpoint folders. One counts only once its manifest is there, and the manifest is written last."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from raypipe.errors import ConfigError
from raypipe.io.atomic import make_empty_folder, write_json, write_text
from raypipe.io.digests import file_sha256
from raypipe.io.storage import Location, copy_file, remove_tree, size_of

CHECKPOINT_FORMAT = 1
_MANIFEST = "manifest.json"
_PIN = "keep"


def shard_name(stage: int) -> str:
    return f"stage-{stage}.safetensors"


def shard_files(folder: Location) -> list[str]:
    return sorted(each.name for each in folder.iterdir() if re.fullmatch(r"stage-\d+\.safetensors", each.name))


@dataclass(frozen=True)
class CheckpointStore:
    root: Location

    def folder(self, step: int) -> Location:
        return self.root / f"step-{step}"

    def begin(self, step: int) -> Location:
        self.discard(step)
        return make_empty_folder(self.folder(step))

    def commit(self, step: int, files: Iterable[tuple[str, int, str]], keep: int | Literal["all"]) -> None:
        """`files` has the name, the size and the SHA-256 of each. Any later checkpoint belongs to a damaged past."""
        listed = {name: {"bytes": size, "sha256": sha256} for name, size, sha256 in files}
        write_json(self.folder(step) / _MANIFEST, {"format": CHECKPOINT_FORMAT, "step": step, "files": listed})
        kept = [each for each in self.complete_steps() if each <= step][0 if keep == "all" else -keep :]
        for other in set(self._steps()) - set(kept):
            if other > step or not (self.folder(other) / _PIN).exists():
                self.discard(other)

    def discard(self, step: int) -> None:
        (self.folder(step) / _MANIFEST).unlink(missing_ok=True)
        remove_tree(self.folder(step))

    def pin(self, step: int) -> None:
        """Exempt it from `checkpoint.keep`."""
        write_text(self.folder(step) / _PIN, "")

    def copy(self, step: int, target: "CheckpointStore") -> None:
        folder = target.begin(step)
        for name in (*shard_files(self.folder(step)), _MANIFEST):
            copy_file(self.folder(step) / name, folder / name)

    def complete_steps(self) -> list[int]:
        """The steps whose files are all there, at their full size, in order."""
        return [step for step in self._steps() if self._is_whole(step)]

    def damaged_steps(self) -> list[int]:
        """The steps that were committed, and are no longer whole."""
        return [step for step in self._steps() if (self.folder(step) / _MANIFEST).exists() and not self._is_whole(step)]

    def corrupt_files(self, step: int, part: int = 0, parts: int = 1) -> list[str]:
        """The files of a whole checkpoint that fail their checksums. Several readers may each take a part of them."""
        files = sorted(self._manifest(step)["files"].items())[part::parts]
        return [name for name, facts in files if file_sha256(self.folder(step) / name) != facts.get("sha256")]

    def _steps(self) -> list[int]:
        names = (each.name for each in self.root.iterdir()) if self.root.is_dir() else ()
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(0|[1-9]\d*)", name)))

    def _manifest(self, step: int) -> Any:
        return json.loads((self.folder(step) / _MANIFEST).read_bytes())

    def _is_whole(self, step: int) -> bool:
        """Any other `OSError` is raised: a store that does not answer must not cost a good checkpoint."""
        folder = self.folder(step)
        try:
            manifest = self._manifest(step)
            if manifest["format"] <= CHECKPOINT_FORMAT:
                sizes = {name: size_of(folder / name) for name in shard_files(folder)}
                listed = {name: each["bytes"] for name, each in manifest["files"].items()}
                return bool(sizes) and sizes == listed and manifest["step"] == step
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return False
        raise ConfigError(
            f"{folder} has checkpoint format {manifest['format']}, from a newer raypipe; this one reads up to "
            f"{CHECKPOINT_FORMAT}. Upgrade raypipe to use it."
        )
