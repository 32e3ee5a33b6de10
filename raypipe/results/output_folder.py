"""The base of run folders and sweep folders: a folder that one command at a time writes to."""

import json
import os
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from raypipe.errors import ConfigError
from raypipe.io.atomic import PARTIAL_SUFFIX, write_json
from raypipe.io.locks import LEASE_FILE, make_folder_lock
from raypipe.io.storage import Location, is_disk_full, is_local
from raypipe.messages import first_line

DAMAGE_KEY = "damage"
"""A record that had to be recovered has this key, with a warning for the user. It is never written."""
RECORD_ERRORS = (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError)
"""What reading a missing or malformed record raises."""


def backup_name(kind: str) -> str:
    """Return the name of the second copy of a folder's record."""
    return f"{kind}.backup.json"


class OutputFolder:
    """A locked folder, with a JSON record that says what it holds.

    Entering the context takes the lock and reads the record. Nothing is written before `claim`, so a command that is
    refused leaves the folder as it was, or leaves none. The record is kept twice, so that damage to one file loses
    nothing.
    """

    kind: ClassVar[str]
    """What the folder holds: "run" or "sweep". The record is the file of that name, such as run.json."""
    format: ClassVar[int]
    """The format version that is written, which is the newest that can be read."""
    record_schema: ClassVar[type[BaseModel]]
    """What a sound record has, in any format."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.lock = make_folder_lock(path)
        self.record: dict[str, Any] | None = None  # None while the folder is new or empty.

    def __enter__(self) -> Self:
        if is_local(self.path):
            _check_usable_as_folder(self.path)
            if not os.path.lexists(self.path):
                return self  # There is nothing to lock until `claim` creates it.
        self._lock_and_read()
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def claim(self, record: dict[str, Any]) -> None:
        """Create the folder if needed and write `record`, unless another command has written there in the meantime."""
        try:
            if self.record is None:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock_and_read()
                if self.record is not None:
                    raise ConfigError(f"out={self.path} was just taken by another {self.kind}. Choose another out.")
            elif self.read_record(self.path) != self.record:
                raise ConfigError(
                    f"out={self.path} was written by another command while this one started. Run it again."
                )
            self.write_record(record)
        except OSError as error:
            fix = "Make room there, or choose another out" if is_disk_full(error) else "Choose another out"
            raise ConfigError(f"out={self.path} can't be written: {_describe(error)}. {fix}.") from None

    def write_record(self, record: dict[str, Any]) -> None:
        """Replace the folder's record. One that has no format version gets the current one."""
        self.lock.ensure_held()
        record = json.loads(json.dumps({"format": self.format} | record))  # Keep it as a later read would give it.
        record.pop(DAMAGE_KEY, None)
        write_json(self.path / f"{self.kind}.json", record)
        write_json(self.path / backup_name(self.kind), record)
        self.record = record

    @classmethod
    def read_record(cls, folder: Location) -> dict[str, Any]:
        """Return the record in `folder` without locking it. Refuse a folder that has none, or one of a newer format."""
        path = folder / f"{cls.kind}.json"
        try:
            return cls._read_file(folder, path.name)
        except ConfigError:
            raise
        except RECORD_ERRORS as error:
            damage = f"{path} {_describe_damage(error)}"
        try:
            backup = cls._read_file(folder, backup_name(cls.kind))
        except ConfigError:
            raise
        except RECORD_ERRORS:
            return cls._rebuild_record(folder, damage)
        return backup | {DAMAGE_KEY: f"{damage}, so its copy {backup_name(cls.kind)} is used."}

    @classmethod
    def _read_file(cls, folder: Location, name: str) -> dict[str, Any]:
        record: dict[str, Any] = json.loads((folder / name).read_bytes())
        if record["format"] > cls.format:
            raise ConfigError(f"{folder} was written by a newer raypipe. Upgrade raypipe, or choose another out.")
        cls.record_schema.model_validate(record)
        return record

    @classmethod
    def _rebuild_record(cls, folder: Location, damage: str) -> dict[str, Any]:
        """Return a record for a folder that has no sound copy of it. This base class can only refuse the folder."""
        if not (folder / f"{cls.kind}.json").exists():
            raise ConfigError(
                f"out={folder} holds files that are not a raypipe {cls.kind}. Name a new or empty folder."
            )
        raise ConfigError(
            f"{damage}, or the folder holds files that are not a raypipe {cls.kind}. "
            "Restore that file, or name a new or empty folder."
        )

    def _lock_and_read(self) -> None:
        """Take the lock and set `record`. If that fails, the lock is released."""
        try:
            if not self.lock.acquire():
                raise ConfigError(
                    f"out={self.path} holds a {self.kind} that is still going. Wait for it, or choose another out."
                )
            self.record = None if _is_empty(self.path) else self.read_record(self.path)
        except OSError as error:
            self.lock.release()
            raise ConfigError(f"out={self.path} can't be opened: {_describe(error)}. Choose another out.") from None
        except BaseException:
            self.lock.release()
            raise


def _check_usable_as_folder(path: Path) -> None:
    """Refuse a local path that is not a folder and can't be made one."""
    nearest_existing = path
    while not os.path.lexists(nearest_existing):
        nearest_existing = nearest_existing.parent
    if not nearest_existing.is_dir():
        raise ConfigError(f"out={path} can't be a folder, because {nearest_existing} is a file. Choose another out.")
    if nearest_existing != path and not os.access(nearest_existing, os.W_OK):
        raise ConfigError(f"out={path} can't be created: {nearest_existing} is not writable. Choose another out.")


def _is_empty(folder: Location) -> bool:
    """Return whether `folder` holds nothing but a lease and scratch files."""
    return all(child.name == LEASE_FILE or child.name.endswith(PARTIAL_SUFFIX) for child in folder.iterdir())


def _describe_damage(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "is missing"
    if isinstance(error, ValidationError):
        return f"is damaged (it has no valid {'.'.join(map(str, error.errors()[0]['loc'][:3]))})"
    if isinstance(error, KeyError | TypeError):
        return "is damaged (it has no valid format)"
    return "is damaged (it is cut short, or is not JSON)"


def _describe(error: OSError) -> str:
    return error.strerror or first_line(error)
