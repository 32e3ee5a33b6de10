"""A folder that one command writes to, with the JSON record that says what it holds."""

import json
import os
from pathlib import Path
from typing import Any, ClassVar, Self

from raypipe.errors import ConfigError
from raypipe.io.atomic import PARTIAL_SUFFIX, write_json
from raypipe.io.locks import LEASE_FILE, folder_lock
from raypipe.io.storage import Location
from raypipe.messages import first_line


class OutputFolder:
    """Nothing is written before `claim`."""

    kind: ClassVar[str]
    """What it holds. Its record is KIND.json."""
    format: ClassVar[int]

    def __init__(self, path: Location) -> None:
        self.path, self.lock = path, folder_lock(path)
        self.record: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        if isinstance(self.path, Path):
            nearest = next(each for each in (self.path, *self.path.parents) if os.path.lexists(each))
            if not nearest.is_dir():
                raise ConfigError(
                    f"out={self.path} can't be a folder, because {nearest} is a file. Choose another out."
                )
            if nearest != self.path:
                if not os.access(nearest, os.W_OK):
                    raise ConfigError(
                        f"out={self.path} can't be created: {nearest} is not writable. Choose another out."
                    )
                return self
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def claim(self, record: dict[str, Any]) -> None:
        """Write the record, which for a new folder is the first thing in it."""
        try:
            if self.record is None:
                self.path.mkdir(parents=True, exist_ok=True)
                self._open()
                if self.record is not None:
                    raise ConfigError(f"out={self.path} was just taken by another {self.kind}. Choose another out.")
            elif self.read_record(self.path) != self.record:
                raise ConfigError(
                    f"out={self.path} was written by another command while this one started. Run it again."
                )
            self.write_record(record)
        except OSError as error:
            raise ConfigError(f"out={self.path} can't be written: {_reason(error)}. Choose another out.") from None

    def write_record(self, record: dict[str, Any]) -> None:
        self.lock.ensure_held()
        record = json.loads(json.dumps({"format": self.format} | record))
        write_json(self.path / f"{self.kind}.json", record)
        self.record = record

    @classmethod
    def read_record(cls, folder: Location) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads((folder / f"{cls.kind}.json").read_bytes())
            newer = record["format"] > cls.format
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise ConfigError(
                f"out={folder} holds files that are not a raypipe {cls.kind}. Name a new or empty folder."
            ) from None
        if newer:
            raise ConfigError(f"{folder} was written by a newer raypipe. Upgrade raypipe, or choose another out.")
        return record

    def _open(self) -> None:
        try:
            if not self.lock.acquire():
                raise ConfigError(
                    f"out={self.path} holds a {self.kind} that is still going. Wait for it, or choose another out."
                )
            is_empty = all(
                each.name == LEASE_FILE or each.name.endswith(PARTIAL_SUFFIX) for each in self.path.iterdir()
            )
            self.record = None if is_empty else self.read_record(self.path)
        except BaseException as error:
            self.lock.release()
            if isinstance(error, OSError):
                raise ConfigError(f"out={self.path} can't be opened: {_reason(error)}. Choose another out.") from None
            raise


def _reason(error: OSError) -> str:
    return error.strerror or first_line(error)
