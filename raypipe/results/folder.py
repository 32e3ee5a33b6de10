"""A run's folder: who may write to it, and which run it holds."""

import fcntl
import json
import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

import yaml

from raypipe.config import Config, flatten
from raypipe.disk import PARTIAL, write_json, write_text
from raypipe.errors import ConfigError
from raypipe.plan import Plan

RUN_FORMAT = 1

_MAY_CHANGE = {
    *("stages", "replicas", "cuts", "placement", "segments", "schedule", "recompute", "transport", "memory"),
    *("gpus_per_stage", "cpus_per_stage", "hardware.tflops", "hardware.link"),
    *("retries", "steps", "epochs", "out", "trace", "log_gap", "data.workers"),
}
_KEPT_IF_UNSET = {"agg", "device", "precision", "data.max_length"}
_ELSEWHERE = "Choose another out."


def new_folder_name() -> str:
    return os.path.join("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")


class RunFolder:
    """Nothing is written before `start`. The lock is the kernel's, on the folder itself, so it dies with the run."""

    def __init__(self, path: Path, command: str = "train") -> None:
        self.command = command
        self.path, self.logs, self.model, self.adapter = path, path / "logs", path / "model", path / "adapter"
        self.record: dict[str, Any] | None = None
        """run.json, if the folder holds a run."""
        self._lock: int | None = None
        self._created = not os.path.lexists(path)

    def __enter__(self) -> "RunFolder":
        nearest = next(each for each in (self.path, *self.path.parents) if os.path.lexists(each))
        if not nearest.is_dir():
            raise ConfigError(f"out={self.path} can't be a folder, because {nearest} is a file. Choose another out.")
        if nearest == self.path:
            self._open()
        elif not os.access(nearest, os.W_OK):
            raise ConfigError(f"out={self.path} can't be created: {nearest} is not writable. Choose another out.")
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def check_settings(self, config: Config) -> None:
        """Refuse `config` unless it continues the run that is here."""
        if self.record is None:
            return
        if self.record["command"] != self.command:
            held = "an evaluation" if self.command == "train" else "a training run"
            other = f", or score its checkpoints with `raypipe eval {self.path}`" * (self.command == "eval")
            raise ConfigError(f"out={self.path} holds {held}. Choose another out{other}.")
        stored = flatten(Config.model_validate(self.record["config"]).model_dump(mode="json"))
        for key, value in flatten(config.model_dump(mode="json")).items():
            if key not in _MAY_CHANGE and value != stored[key] and not (value is None and key in _KEPT_IF_UNSET):
                was, now = (json.dumps(each).strip('"') for each in (stored[key], value))
                raise ConfigError(
                    f"out={self.path} holds another run: its {key} is {was}, not {now}. "
                    "Set that back to resume it, or choose another out."
                )

    def check_work(self, contents: dict[str, str], steps: int) -> None:
        for name, content in contents.items():
            if self.record is not None and self.record["contents"].get(name) != content:
                raise ConfigError(f"out={self.path} holds another run: the {name} has changed since. {_ELSEWHERE}")
        if self.record is not None and steps < self.record["steps"]:
            raise ConfigError(
                f"out={self.path} holds another run: it has {self.record['steps']} steps, not {steps}. {_ELSEWHERE}"
            )

    def is_finished(self, steps: int) -> bool:
        return self.record is not None and self.record["finished"] == steps and self.model.is_dir()

    def start(
        self, config: Config, plan: Plan, contents: dict[str, str], steps: int, labels: list[str] | None = None
    ) -> None:
        try:
            if self._lock is None:
                self.path.mkdir(parents=True, exist_ok=True)
                self._open()
                if self.record is not None:
                    raise ConfigError(f"out={self.path} was just taken by another run. Choose another out.")
            settings = config.model_dump(mode="json")
            facts: dict[str, Any] = {
                "config": settings,
                "contents": contents,
                "labels": labels,
                "steps": steps,
                "finished": None,
            }
            facts["sets"] = self.record["sets"] if self.record else {}
            self._write_record({"format": RUN_FORMAT, "command": self.command} | facts)
        except OSError as error:
            raise ConfigError(f"out={self.path} can't be written: {error.strerror}. Choose another out.") from None
        write_text(self.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
        write_json(self.path / "plan.json", plan.to_json())
        self.logs.mkdir(exist_ok=True)

    def name_sets(self, identities: dict[str, str]) -> dict[str, str]:
        """The name under which each evaluation set is recorded: its own, unless that stands for other scores."""
        assert self.record is not None
        known = self.record["sets"]
        names = {name: name + f"-{each[:6]}" * (known.get(name, each) != each) for name, each in identities.items()}
        if (sets := known | {names[name]: each for name, each in identities.items()}) != known:
            self._write_record(self.record | {"sets": sets})
        return names

    def abandon(self) -> None:
        """Undo the `start` of a new run."""
        shutil.rmtree(self.logs)
        for name in ("config.yaml", "plan.json", "run.json"):
            (self.path / name).unlink()
        self.record = None
        if self._created:
            self.path.rmdir()

    def finish(self) -> None:
        assert self.record is not None
        self._write_record(self.record | {"finished": self.record["steps"]})

    def _write_record(self, record: dict[str, Any]) -> None:
        write_json(self.path / "run.json", record)
        self.record = record

    def _open(self) -> None:
        try:
            self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.record = self._read_record()
        except BaseException as error:
            self.__exit__()
            if isinstance(error, BlockingIOError):
                raise ConfigError(
                    f"out={self.path} holds a run that is still going. Wait for it, or choose another out."
                ) from None
            if isinstance(error, OSError):
                raise ConfigError(f"out={self.path} can't be opened: {error.strerror}. Choose another out.") from None
            raise

    def _read_record(self) -> dict[str, Any] | None:
        return None if all(entry.name.endswith(PARTIAL) for entry in self.path.iterdir()) else read_record(self.path)


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads((folder / "run.json").read_bytes())
        newer = record["format"] > RUN_FORMAT
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise ConfigError(f"out={folder} holds files that are not a raypipe run. Name a new or empty folder.") from None
    if newer:
        raise ConfigError(f"out={folder} was written by a newer raypipe. Upgrade raypipe, or choose another out.")
    return {"command": "train", "labels": None, "sets": {}} | record
