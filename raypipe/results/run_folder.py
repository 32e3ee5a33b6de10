"""A run's folder: who may write to it, and which run it holds."""

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

import yaml

from raypipe.config import Config, flatten
from raypipe.errors import ConfigError
from raypipe.io.atomic import write_json, write_text
from raypipe.io.job_paths import without_job_folder
from raypipe.io.log_files import LogFiles
from raypipe.io.storage import Location, remove_tree
from raypipe.results.output_folder import OutputFolder
from raypipe.schedules.plan import Plan

RUN_FORMAT = 1

OPERATIONAL = {
    *("stages", "replicas", "cuts", "placement", "segments", "schedule", "recompute", "transport", "memory"),
    *("gpus_per_stage", "cpus_per_stage", "hardware.tflops", "hardware.link"),
    *("retries", "freeze_timeout", "step_timeout", "checkpoint.minutes", "out", "trace", "log_gap", "data.workers"),
}
"""The settings that say where and how a run goes on, and not which run it is."""
_MAY_CHANGE = {*OPERATIONAL, "steps", "epochs"}
_KEPT_IF_UNSET = {"agg", "device", "precision", "data.max_length"}
_ELSEWHERE = "Choose another out."


def new_folder_name() -> str:
    return os.path.join("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")


class RunFolder(OutputFolder):
    kind, format = "run", RUN_FORMAT

    def __init__(self, path: Location, command: str = "train") -> None:
        super().__init__(path)
        self.command, self.logs = command, LogFiles(path)
        self.model, self.adapter = path / "model", path / "adapter"
        self._created = isinstance(path, Path) and not os.path.lexists(path)

    def __exit__(self, *_: object) -> None:
        if self.record is not None:
            self.logs.upload()
        super().__exit__()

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
            may_differ = key in _MAY_CHANGE or (value is None and key in _KEPT_IF_UNSET)
            if not may_differ and without_job_folder(value) != without_job_folder(stored[key]):
                was, now = (json.dumps(each).strip('"') for each in (stored[key], value))
                raise ConfigError(
                    f"out={self.path} holds another run: its {key} is {was}, not {now}. "
                    "Set that back to resume it, or choose another out."
                )

    def check_contents(self, contents: dict[str, str], steps: int) -> None:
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
        settings, sets = config.model_dump(mode="json"), self.record["sets"] if self.record else {}
        facts: dict[str, Any] = {"config": settings, "contents": contents, "labels": labels, "sets": sets}
        self.claim({"command": self.command, "steps": steps, "finished": None} | facts)
        write_text(self.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
        write_json(self.path / "plan.json", plan.to_json())

    def register_eval_sets(self, identities: dict[str, str]) -> dict[str, str]:
        """The name under which each evaluation set is recorded: its own, unless that stands for other scores."""
        assert self.record is not None
        known = self.record["sets"]
        names = {name: name + f"-{each[:6]}" * (known.get(name, each) != each) for name, each in identities.items()}
        if (sets := known | {names[name]: each for name, each in identities.items()}) != known:
            self.write_record(self.record | {"sets": sets})
        return names

    def abandon(self) -> None:
        """Undo the `start` of a new run."""
        remove_tree(self.path / "logs")
        for name in ("config.yaml", "plan.json", "run.json"):
            (self.path / name).unlink()
        self.record = None
        if self._created:
            remove_tree(self.path)

    def finish(self) -> None:
        assert self.record is not None
        self.write_record(self.record | {"finished": self.record["steps"]})
