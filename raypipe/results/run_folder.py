"""A run's folder, and whether a config continues the run that it holds."""

import os
import time
import uuid
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

import yaml
from pydantic import BaseModel

from raypipe.config import Config, Trait, json_settings, keys_with
from raypipe.errors import ConfigError
from raypipe.io.atomic import write_json, write_text
from raypipe.io.log_files import LogFiles
from raypipe.io.ray_job_paths import strip_ray_job_folder
from raypipe.io.storage import Location, is_local, remove_tree
from raypipe.messages import format_json_value
from raypipe.results.changes import describe_change
from raypipe.results.output_folder import DAMAGE_KEY, RECORD_ERRORS, OutputFolder, backup_name
from raypipe.results.tables import TABLE_NAMES, RunTables
from raypipe.schedules.plan import Plan

RUN_FORMAT = 2
"""Format 2 adds the fingerprints of the model's parts and `data.as_chat`, and counts steps by the corrected labels."""
RECORD_FILE = "run.json"
_BACKUP_FILE = backup_name("run")
_TRACKER_KEY = "tracker_id"
SHARED_KEY = "shared"
"""The record has this key, set to true, once the run has been on stages that it shared with other trials."""

_GUESSED_ENCODINGS = ("cp1252", "utf-16-le", "utf-16-be")
"""A run stored without `data.encoding` may have read a file in one of these that is now refused until it is named."""
_FINGERPRINT_BY_PATH_SETTING = {"model": "model/weights", "data.chat_template": "chat template"}


def new_folder_name() -> str:
    """Return the default value of `out`: a new folder under runs/."""
    return os.path.join("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")


def is_run_folder(path: Location) -> bool:
    """Return whether `path` holds the record of a run."""
    return (path / RECORD_FILE).is_file() or (path / _BACKUP_FILE).is_file()


def config_of_record(record: dict[str, Any]) -> Config:
    """Return the config in a run's record. A run from before `data.as_chat` turned no row into a chat."""
    settings = record["config"]
    return Config.model_validate(settings | {"data": {"as_chat": False} | settings["data"]})


class _RunRecord(BaseModel):
    command: Literal["train", "eval"]
    steps: int
    finished: int | None
    config: Config
    contents: dict[str, str]
    labels: list[str] | None
    sets: dict[str, str]
    best_step: int | None = None
    stopped: int | None = None


class RunFolder(OutputFolder):
    """The output of `raypipe train` or `raypipe eval`. Its record is run.json, which docs/run-folder.md describes."""

    kind = "run"
    format = RUN_FORMAT
    record_schema = _RunRecord

    def __init__(self, path: Location, command: str = "train") -> None:
        """`command` is "train" or "eval"."""
        super().__init__(path)
        self.command = command
        self.logs = LogFiles(path)
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.reference = path / "reference"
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
        return config_of_record(self.record)

    @property
    def has_first_format(self) -> bool:
        """Whether the run has so far been trained only by a raypipe that labelled chats in another way."""
        return self.record is not None and self.record["format"] == 1

    def keep_stored_choices(self, config: Config) -> Config:
        """Return `config`, with `data.as_chat=false` if it leaves that open and the folder's run has it."""
        stored = self.stored_config
        if stored is not None and stored.data.as_chat is False and config.data.as_chat is None:
            return config.with_changes(data=config.data.with_changes(as_chat=False))
        return config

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
        for key, value in json_settings(self.keep_stored_choices(config)).items():
            if key in keys_with(Trait.OPERATIONAL, Trait.RUN_LENGTH, Trait.STOPPING):
                continue
            if value is None and key in keys_with(Trait.KEPT_ON_RESUME):
                continue
            if self._has_moved(key, stored[key], value):
                continue
            if strip_ray_job_folder(value) != strip_ray_job_folder(stored[key]):
                old_text = format_json_value(stored[key])
                new_text = format_json_value(value)
                raise ConfigError(
                    f"out={self.path} holds another run: its {key} is {old_text}, not {new_text}. "
                    "Set that back to resume it, or choose another out."
                )

    def _has_moved(self, key: str, old: Any, new: Any) -> bool:
        """Return whether a setting names another path because the old one is gone. Fingerprints check the content."""
        assert self.record is not None
        if _FINGERPRINT_BY_PATH_SETTING.get(key) not in self.record["contents"] or new is None:
            return False
        return os.path.isabs(old) and not os.path.exists(old) and os.path.exists(new)

    def check_fingerprints(self, fingerprints: dict[str, str]) -> None:
        """Raise `ConfigError` if the model or the data differ from the stored run's."""
        if self.record is None:
            return
        change = describe_change(self.record["contents"], fingerprints)
        if change is not None:
            raise ConfigError(f"out={self.path} holds another run: {change}. Restore it, or choose another out.")

    def check_length(self, config: Config, steps: int) -> None:
        """Raise `ConfigError` if the stored run is longer than `config`, which comes to `steps` steps."""
        if self.record is None:
            return
        unit = "steps"
        stored, requested = self.record["steps"], steps
        epochs = self._epochs_to_compare(config)
        if epochs is not None:
            unit = "epochs"
            stored, requested = epochs
        if requested < stored:
            raise ConfigError(
                f"out={self.path} holds another run: it has {stored} {unit}, not {requested}. Choose another out."
            )

    def is_finished(self, config: Config, steps: int) -> bool:
        """Return whether the folder holds a run of this length, with its exported model."""
        if self.record is None or self.record["finished"] is None or not self.model.is_dir():
            return False
        before = config_of_record(self.record)
        was_stopped = self.record.get("stopped") is not None
        if before.best_metric != config.best_metric or (was_stopped and before.patience != config.patience):
            return False
        stored, requested = self._epochs_to_compare(config) or (self.record["finished"], steps)
        return bool(stored == requested)

    def _epochs_to_compare(self, config: Config) -> tuple[int, int] | None:
        """Return the stored and the requested epochs, if the stored steps say nothing of how long an epoch is now."""
        stored = self.stored_config
        assert self.record is not None and stored is not None
        steps_are_comparable = not self.has_first_format and self.record["steps"] > 0
        if steps_are_comparable or stored.steps is not None or config.steps is not None:
            return None
        return stored.epochs or 1, config.epochs or 1

    def start(
        self, config: Config, plan: Plan, fingerprints: dict[str, str], steps: int, class_names: list[str] | None = None
    ) -> None:
        """Claim the folder, and write run.json, config.yaml and plan.json."""
        self._is_new_run = self.record is None
        settings = config.model_dump(mode="json")
        if self.record is not None and self.record["contents"]:
            fingerprints = self.record["contents"]  # which were taken before its first step
        record = {
            "command": self.command,
            "steps": steps,
            "finished": None,
            "config": settings,
            "contents": fingerprints,
            "labels": class_names,
            "sets": {} if self.record is None else self.record["sets"],
        }
        for key in (_TRACKER_KEY, SHARED_KEY):
            if self.record is not None and key in self.record:
                record[key] = self.record[key]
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
        for name in ("config.yaml", "plan.json", _BACKUP_FILE, RECORD_FILE):
            (self.path / name).unlink()
        self.record = None
        if not self._existed_before:
            remove_tree(self.path)

    def mark_exported(self, step: int, best_step: int | None, is_finished: bool) -> None:
        """Record that the run has exported its model after `step`. If a callback stopped it, it isn't finished."""
        assert self.record is not None
        record = self.record | {"finished": self.record["steps"] if is_finished else None}
        if best_step is not None:
            record["best_step"] = best_step
        if step < self.record["steps"]:
            record["stopped"] = step
        self.write_record(record)

    def mark_shared(self) -> None:
        """Record that the run shares its stages, so that its times are not those of a run alone."""
        assert self.record is not None
        self.write_record(self.record | {SHARED_KEY: True})

    def tracker_id(self) -> str:
        """Return the id by which trackers know the run. The first call chooses it."""
        assert self.record is not None
        if _TRACKER_KEY not in self.record:
            self.write_record(self.record | {_TRACKER_KEY: uuid.uuid4().hex[:16]})
        return str(self.record[_TRACKER_KEY])

    @classmethod
    def read_tables(cls, folder: Location, names: Collection[str] = TABLE_NAMES) -> RunTables:
        """Return a run's tables, whose metrics are those of the step that it has exported."""
        return replace(RunTables.read(folder, names), best_step=cls.read_record(folder).get("best_step"))

    @classmethod
    def _rebuild_record(cls, folder: Location, damage: str) -> dict[str, Any]:
        """Return what config.yaml says of the run. Format 1 had no second copy of the record."""
        if not (folder / RECORD_FILE).exists() or not (folder / "plan.json").exists():
            return super()._rebuild_record(folder, damage)
        try:
            settings = yaml.safe_load((folder / "config.yaml").read_bytes())
            config = Config.model_validate(settings)
            # A file that is cut short may still parse, and would give the defaults of what it lacks.
            is_whole = "out" in settings
        except (*RECORD_ERRORS, yaml.YAMLError):
            is_whole = False
        if not is_whole:
            raise ConfigError(f"{damage}, and config.yaml beside it can't be read either. Restore one of the two.")
        return {
            "format": RUN_FORMAT if "as_chat" in settings["data"] else 1,
            "command": "eval" if config.data.train is None else "train",
            "steps": config.steps or 0,
            "finished": None,
            "config": settings,
            "contents": {},
            "labels": config.data.labels,
            "sets": {},
            DAMAGE_KEY: f"{damage}, so the settings are taken from config.yaml. "
            "Whether the model and the data have changed since can't be checked.",
        }
