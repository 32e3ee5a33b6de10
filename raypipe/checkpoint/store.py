"""A run's checkpoint folders. A checkpoint counts only once its manifest exists, and the manifest is written last.

checkpoints/step-N/stage-I.safetensors    one file for each stage
checkpoints/step-N/manifest.json          the format, the step, and each file's size and SHA-256
checkpoints/step-N/keep                   present if the checkpoint is exempt from `checkpoint.keep`
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from raypipe.errors import ConfigError
from raypipe.io.atomic import make_empty_folder, write_json, write_text
from raypipe.io.digests import file_sha256, fingerprint
from raypipe.io.storage import Location, copy_file, remove_tree

CHECKPOINT_FORMAT = 1
_MANIFEST_FILE = "manifest.json"
_PIN_FILE = "keep"
# What a missing file or a malformed manifest raises. Any other OSError is not among these: an object store that does
# not answer must not cost a good checkpoint.
_DAMAGE_ERRORS = (
    FileNotFoundError,
    NotADirectoryError,
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    RecursionError,
)


def shard_name(stage: int) -> str:
    """Return the name of a stage's file in a checkpoint."""
    return f"stage-{stage}.safetensors"


def list_shards(folder: Location) -> list[str]:
    """Return the names of the stages' files in a checkpoint folder."""
    return sorted(file.name for file in folder.iterdir() if re.fullmatch(r"stage-\d+\.safetensors", file.name))


@dataclass(frozen=True)
class CheckpointStore:
    """The checkpoints under `root`, which is the checkpoints/ folder of a run."""

    root: Location

    @staticmethod
    def of_run(run_folder: Location) -> "CheckpointStore":
        """Return the checkpoints of the run in `run_folder`."""
        return CheckpointStore(run_folder / "checkpoints")

    def folder(self, step: int) -> Location:
        """Return the folder of the checkpoint of `step`."""
        return self.root / f"step-{step}"

    def begin(self, step: int) -> Location:
        """Return an empty folder for the stages to write to."""
        self.discard(step)
        return make_empty_folder(self.folder(step))

    def commit(
        self, step: int, files: Iterable[tuple[str, int, str]], keep: int | Literal["all"], best: int | None = None
    ) -> None:
        """Write the manifest of `step`, and delete all but the newest `keep` checkpoints and that of the `best` step.

        `files` has the name, the size and the SHA-256 of each file. Any later checkpoint is deleted too: the run went
        back past it because it was damaged.
        """
        entries = {name: {"bytes": size, "sha256": sha256} for name, size, sha256 in files}
        write_json(self.folder(step) / _MANIFEST_FILE, {"format": CHECKPOINT_FORMAT, "step": step, "files": entries})
        self.prune(step, keep, best)

    def prune(self, step: int, keep: int | Literal["all"], best: int | None) -> None:
        """Delete what `commit` does, once `step` is the latest checkpoint."""
        kept = [saved for saved in self.complete_steps() if saved <= step]
        if keep != "all":
            kept = kept[-keep:]
        for other in self._all_steps():
            if other in kept or other == best:
                continue
            if other > step or not (self.folder(other) / _PIN_FILE).exists():
                self.discard(other)

    def discard(self, step: int) -> None:
        """Delete a checkpoint, its manifest first."""
        (self.folder(step) / _MANIFEST_FILE).unlink(missing_ok=True)
        remove_tree(self.folder(step))

    def pin(self, step: int) -> None:
        """Exempt a checkpoint from `checkpoint.keep`."""
        write_text(self.folder(step) / _PIN_FILE, "")

    def copy(self, step: int, target: "CheckpointStore") -> None:
        """Copy a checkpoint into another run, its manifest last."""
        destination = target.begin(step)
        for name in (*list_shards(self.folder(step)), _MANIFEST_FILE):
            copy_file(self.folder(step) / name, destination / name)

    def complete_steps(self) -> list[int]:
        """Return, in order, the steps whose files all exist at their full size. This reads no tensor."""
        return [step for step in self._all_steps() if self._is_complete(step)]

    def damaged_steps(self) -> list[int]:
        """Return the steps that were committed, and are no longer complete."""
        committed = [step for step in self._all_steps() if (self.folder(step) / _MANIFEST_FILE).exists()]
        return [step for step in committed if not self._is_complete(step)]

    def corrupt_files(self, step: int, reader: int = 0, readers: int = 1) -> list[str]:
        """Return the files of a complete checkpoint that fail their checksums. Several readers may share the work."""
        entries = sorted(self._read_manifest(step)["files"].items())
        corrupt = []
        for name, entry in entries[reader::readers]:
            if file_sha256(self.folder(step) / name) != entry.get("sha256"):
                corrupt.append(name)
        return corrupt

    def fingerprint(self, step: int) -> str:
        """Return a fingerprint of a complete checkpoint's content."""
        return fingerprint(self._read_manifest(step)["files"])

    def check_format(self) -> None:
        """Raise `ConfigError` if a newer raypipe wrote any of the checkpoints."""
        for step in self._all_steps():
            self._is_complete(step)  # which reads the format, and raises

    def _all_steps(self) -> list[int]:
        if not self.root.is_dir():
            return []
        steps = []
        for folder in self.root.iterdir():
            match = re.fullmatch(r"step-(0|[1-9]\d*)", folder.name)
            if match:
                steps.append(int(match[1]))
        return sorted(steps)

    def _read_manifest(self, step: int) -> Any:
        return json.loads((self.folder(step) / _MANIFEST_FILE).read_bytes())

    def _is_complete(self, step: int) -> bool:
        """Return whether every file has its listed size. Raise `ConfigError` for a checkpoint of a newer format."""
        folder = self.folder(step)
        try:
            manifest = self._read_manifest(step)
            if manifest["format"] <= CHECKPOINT_FORMAT:
                actual_sizes = {name: (folder / name).stat().st_size for name in list_shards(folder)}
                listed_sizes = {name: entry["bytes"] for name, entry in manifest["files"].items()}
                return bool(actual_sizes) and actual_sizes == listed_sizes and manifest["step"] == step
        except _DAMAGE_ERRORS:
            return False
        raise ConfigError(
            f"{folder} has checkpoint format {manifest['format']}, from a newer raypipe; this one reads up to "
            f"{CHECKPOINT_FORMAT}. Upgrade raypipe to use it."
        )
