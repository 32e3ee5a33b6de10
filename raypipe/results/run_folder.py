"""A run's folder, and whether a config continues the run that it holds."""

import os
import time
import uuid

import yaml

from raypipe.config import Config, Trait, json_settings, keys_with
from raypipe.errors import ConfigError
from raypipe.io.atomic import write_json, write_text
from raypipe.io.log_files import LogFiles
from raypipe.io.ray_job_paths import strip_ray_job_folder
from raypipe.io.storage import Location, is_local, remove_tree
from raypipe.messages import format_json_value
from raypipe.results.output_folder import OutputFolder
from raypipe.schedules.plan import Plan

RUN_FORMAT = 1
RECORD_FILE = "run.json"

_GUESSED_ENCODINGS = ("cp1252", "utf-16-le", "utf-16-be")
"""A run stored without `data.encoding` may have read a file in one of these that is now refused until it is named."""


def new_folder_name() -> str:
    """Return the default value of `out`: a new folder under runs/."""
    return os.path.join("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")


def is_run_folder(path: Location) -> bool:
    """Return whether `path` holds the record of a run."""
    return (path / RECORD_FILE).is_file()


class RunFolder(OutputFolder):
    """The output of `raypipe train` or `raypipe eval`. Its record is run.json, which docs/run-folder.md describes."""

    kind = "run"
    format = RUN_FORMAT

    def __init__(self, path: Location, command: str = "train") -> None:
        """`command` is "train" or "eval"."""
        super().__init__(path)
        self.command = command
        self.logs = LogFiles(path)
        self.model = path / "model"
        self.adapter = path / "adapter"
        self._existed_before = not is_local(path) or os.path.lexists(path)
        self._is_new_run = False

    def __exit__(self, *_: object) -> None:
        if self.record is not None:
            self.logs.upload()
        super().__exit__()

    @property
    def stored_config(self) -> Config | None:
        """The config of the run that the folder holds, with the choices that were made for it."""
        if self.record is None:
            return None
        return Config.model_validate(self.record["config"])

    def check_settings(self, config: Config) -> None:
        """Raise `ConfigError` unless the folder is new, or `config` continues the run that it holds."""
        if self.record is None:
            return
        if self.command == "train" and self.record["command"] != "train":
            raise ConfigError(f"out={self.path} holds an evaluation. Choose another out.")
        if self.command == "eval" and self.record["command"] != "eval":
            raise ConfigError(
                f"out={self.path} holds a training run. Choose another out, or score its checkpoints with "
                f"`raypipe eval {self.path}`."
            )

        assert self.stored_config is not None
        stored = json_settings(self.stored_config)
        if "encoding" not in self.record["config"]["data"] and config.data.encoding in _GUESSED_ENCODINGS:
            stored["data.encoding"] = config.data.encoding
        if "target_lang" not in self.record["config"]["data"]:  # it began before its languages had to be named
            stored |= {key: config.get(key) for key in ("data.source_lang", "data.target_lang")}
        for key, value in json_settings(config).items():
            if key in keys_with(Trait.OPERATIONAL, Trait.RUN_LENGTH):
                continue
            if value is None and key in keys_with(Trait.KEPT_ON_RESUME):
                continue
            if strip_ray_job_folder(value) != strip_ray_job_folder(stored[key]):
                old_text = format_json_value(stored[key])
                new_text = format_json_value(value)
                raise ConfigError(
                    f"out={self.path} holds another run: its {key} is {old_text}, not {new_text}. "
                    "Set that back to resume it, or choose another out."
                )

    def check_fingerprints(self, fingerprints: dict[str, str], steps: int) -> None:
        """Raise `ConfigError` if the model or the data differ from the stored run's, or if that run is longer."""
        if self.record is None:
            return
        for name, content in fingerprints.items():
            if self.record["contents"].get(name) != content:
                raise ConfigError(
                    f"out={self.path} holds another run: the {name} has changed since. Choose another out."
                )
        if steps < self.record["steps"]:
            raise ConfigError(
                f"out={self.path} holds another run: it has {self.record['steps']} steps, not {steps}. "
                "Choose another out."
            )

    def is_finished(self, steps: int) -> bool:
        """Return whether the folder holds a run of `steps` steps, with its exported model."""
        return self.record is not None and self.record["finished"] == steps and self.model.is_dir()

    def start(
        self, config: Config, plan: Plan, fingerprints: dict[str, str], steps: int, class_names: list[str] | None = None
    ) -> None:
        """Claim the folder, and write run.json, config.yaml and plan.json."""
        self._is_new_run = self.record is None
        settings = config.model_dump(mode="json")
        record = {
            "command": self.command,
            "steps": steps,
            "finished": None,
            "config": settings,
            "contents": fingerprints,
            "labels": class_names,
            "sets": {} if self.record is None else self.record["sets"],
        }
        self.claim(record)
        write_text(self.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
        write_json(self.path / "plan.json", plan.to_json())

    def register_eval_sets(self, fingerprints: dict[str, str]) -> dict[str, str]:
        """Return the name under which each evaluation set is recorded.

        That is its own name, unless the folder has scores of other data or settings under it: then it gets a suffix.
        """
        assert self.record is not None
        known = self.record["sets"]
        registered = dict(known)
        recorded_names = {}
        for name, fingerprint in fingerprints.items():
            recorded_name = name
            if name in known and known[name] != fingerprint:
                recorded_name = f"{name}-{fingerprint[:6]}"
            recorded_names[name] = recorded_name
            registered[recorded_name] = fingerprint
        if registered != known:
            self.write_record(self.record | {"sets": registered})
        return recorded_names

    def abandon_if_new(self) -> None:
        """Undo `start` if that began a new run, so that a corrected command finds the folder free."""
        if not self._is_new_run:
            return
        remove_tree(self.path / "logs")
        for name in ("config.yaml", "plan.json", RECORD_FILE):
            (self.path / name).unlink()
        self.record = None
        if not self._existed_before:
            remove_tree(self.path)

    def mark_finished(self) -> None:
        """Record that the run has trained its last step and exported its model."""
        assert self.record is not None
        self.write_record(self.record | {"finished": self.record["steps"]})
