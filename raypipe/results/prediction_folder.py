"""The folder of `raypipe predict`, whose predictions.jsonl grows a few rows at a time and survives an interruption."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from raypipe.errors import ConfigError, RunError
from raypipe.io.log_files import LogFiles
from raypipe.io.storage import Location, copy_file, is_local
from raypipe.results.output_folder import OutputFolder
from raypipe.results.predictions import format_lines
from raypipe.results.run_folder import is_run_folder

PREDICTION_FORMAT = 1
PREDICTIONS_FILE = "predictions.jsonl"
_UPLOAD_SECONDS = 60


@dataclass(frozen=True)
class Predictions:
    """What `raypipe.predict` returns. Iterating over it reads a dict for each row, in the order of the input."""

    path: Location
    """The folder. The lines are in `path / "predictions.jsonl"`."""
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with (self.path / PREDICTIONS_FILE).open("rb") as file:
            yield from map(json.loads, file)


class _PredictionRecord(BaseModel):
    inputs: dict[str, Any]


class PredictionFolder(OutputFolder):
    """Its record is prediction.json, whose `inputs` are all that decides the predictions, by name."""

    kind = "prediction"
    format = PREDICTION_FORMAT
    record_schema = _PredictionRecord

    def __init__(self, path: Location) -> None:
        if is_run_folder(path):
            raise ConfigError(
                f"out={path} holds a run. To predict with its weights, name it in the place of the config: raypipe "
                f"predict {path} data.predict=FILE. Otherwise choose another out."
            )
        super().__init__(path)
        self.logs = LogFiles(path)
        self.line_count = 0
        self._last_upload_time = time.monotonic()

    def __exit__(self, *_: object) -> None:
        if self.record is not None:
            with suppress(RunError, OSError):  # another command may have taken over
                self.lock.ensure_held()
                self.logs.upload()
        super().__exit__()

    def start(self, inputs: Mapping[str, Any]) -> None:
        """Claim the folder, and count the lines that it has. Refuse one that has lines of other inputs."""
        inputs = json.loads(json.dumps(inputs))
        if self.record is not None:
            whole_bytes = self._count_whole_lines()
            changed = [name for name, value in inputs.items() if self.record["inputs"].get(name) != value]
            if changed and self.line_count:
                raise ConfigError(
                    f"out={self.path} holds other predictions: their {changed[0]} differs. Choose another out, or "
                    "delete that folder."
                )
            with self.logs.local_path(PREDICTIONS_FILE).open("ab") as file:
                file.truncate(whole_bytes)
        self.claim({"inputs": inputs})

    def append(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Add lines, and return once they are on the disk. An object store gets them within a minute."""
        self.lock.ensure_held()
        with self.logs.local_path(PREDICTIONS_FILE).open("ab") as file:
            file.write(format_lines(lines).encode())
            file.flush()
            os.fsync(file.fileno())
        self.line_count += len(lines)
        if time.monotonic() - self._last_upload_time > _UPLOAD_SECONDS:
            self.logs.upload()
            self._last_upload_time = time.monotonic()

    def finish(self) -> Predictions:
        """Return the predictions, once all of them are in the folder."""
        if not is_local(self.path):  # unlike a log, these must not be lost in silence
            self.lock.ensure_held()
            copy_file(self.logs.local_path(PREDICTIONS_FILE), self.path / PREDICTIONS_FILE)
        return Predictions(self.path, self.line_count)

    def _count_whole_lines(self) -> int:
        """Set `line_count`, and return the bytes of those lines. Only the last may have been cut short by a crash."""
        path = self.logs.local_path(PREDICTIONS_FILE)
        self.line_count = size = 0
        with path.open("a+b") as file:
            file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                if not line.startswith(b'{"where": '):
                    raise ConfigError(f"{path}, line {self.line_count + 1} is damaged. Delete the lines from there on.")
                self.line_count += 1
                size += len(line)
        return size
