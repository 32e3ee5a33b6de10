"""A run folder as `raypipe eval`, `predict` and `export` see it: its checkpoints, and the config that loads them."""

import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config, Trait, json_settings, keys_with, load_config
from raypipe.config.fields import StoredLabels
from raypipe.config.keys import is_within
from raypipe.config.loading import read_overrides
from raypipe.config.schema import WITHOUT_EVALUATION
from raypipe.console.display import Display
from raypipe.data.files import suggest_similar_file
from raypipe.data.sources import parse_hub_id
from raypipe.errors import ConfigError
from raypipe.io.ray_job_paths import locate_output
from raypipe.io.storage import LocationName, is_local
from raypipe.results.best_step import rank_steps
from raypipe.results.changes import describe_change
from raypipe.results.output_folder import DAMAGE_KEY
from raypipe.results.run_folder import RunFolder, config_of_record, is_run_folder
from raypipe.results.tables import RunTables
from raypipe.trainer.python_objects import CUSTOM_TASK, HubObjects
from raypipe.trainer.validation import validate_config, validate_for_prediction

_TASKS_WITH_CLASSES = ("classification", "multi_label", "token_classification", "image_classification")


class StoredRun:
    """A read-only view of the folder of an earlier run."""

    def __init__(self, folder: LocationName) -> None:
        self.path = locate_output(folder)
        if not is_run_folder(self.path):
            raise self._not_a_run_error(str(folder))
        self.record: dict[str, Any] = RunFolder.read_record(self.path)
        self.checkpoints = CheckpointStore.of_run(self.path)
        self._config = config_of_record(self.record)
        if self._config.task == CUSTOM_TASK:
            raise ConfigError(
                f"{folder} was trained on a task or a model from Python, which its folder does not hold. Its final "
                f"weights are in {self.path / 'model'}; name that as model in raypipe.evaluate."
            )
        if self._config.task in _TASKS_WITH_CLASSES and self.record["labels"] is None and not self.record["contents"]:
            raise ConfigError(
                f"The names of the classes were lost when {self.path / 'run.json'} was damaged. "
                f"`raypipe train {self.path / 'config.yaml'}` finds them in the training data and repairs that file."
            )

    def choose_steps(self, step: int | None, all_steps: bool, display: Display) -> list[int]:
        """Return the checkpoints to use: that of `step`, all of them, or by default the best or latest sound one."""
        if step is not None and all_steps:
            raise ConfigError("--all and --step exclude each other. Give one of them.")
        if DAMAGE_KEY in self.record:
            display.warn(self.record[DAMAGE_KEY])
        if step is not None:
            self._check_step(step)
            return [step]

        damaged = self.checkpoints.damaged_steps()
        chosen = []
        for candidate in self._list_by_preference():
            if self.checkpoints.corrupt_files(candidate):
                damaged.append(candidate)
                continue
            chosen.append(candidate)
            if not all_steps:
                break
        if not chosen:
            raise ConfigError(f"{self.path} has no checkpoint that is whole. Train it first.")

        for damaged_step in sorted(damaged):
            display.warn(f"{self.checkpoints.folder(damaged_step)} is damaged, and is skipped.")
        keep = self._config.checkpoint.keep
        if all_steps and len(chosen) == keep:
            display.warn(
                f"The run kept only its last {keep} checkpoints. To keep them all, train with checkpoint.keep=all."
            )
        return sorted(chosen)

    def config_for_evaluation(self, overrides: Iterable[str] = ()) -> Config:
        """Return the run's config without its training data, and with `overrides`."""
        changes = read_overrides(overrides)
        _check_may_change(changes, ["data.eval"])
        settings = self._settings_for(changes)
        changes_data = any(is_within(key, "data.eval") for key in changes)
        if changes_data:
            settings["data.eval"] = None
        elif self._config.data.eval_split:
            settings |= {"data.train": self._config.data.train, "data.eval_split": self._config.data.eval_split}
        config = self._load(settings | changes, required_data="data.eval")

        location = config.data.eval
        if changes_data and isinstance(location, str) and location != self._config.data.eval:
            # Under a name of its own, so that its scores don't replace those of the run's evaluation set.
            config = config.with_changes(data=config.data.with_changes(eval={_set_name(location): location}))
        return config

    def config_for_prediction(self, changes: Mapping[str, Any], objects: HubObjects) -> Config:
        """Return the run's config for `raypipe predict`, with `changes`. Its batch is not that of training."""
        _check_may_change(changes, ["data.predict", "data.as_chat", "seed", "batch", "retries"])
        settings = self._settings_for(changes) | {"data.eval": None, "agg": None}
        del settings["batch"]
        if "batch" in changes:
            settings["eval_batch"] = None
        config = load_config(settings | dict(changes), required_data="data.predict")
        return self._with_classes(validate_for_prediction(config, objects))

    def config_for_export(self) -> Config:
        """Return the run's config without any data."""
        return self._load(self._settings_without_training() | {"data.eval": None}, required_data=None)

    def check_model(self, fingerprints: dict[str, str]) -> None:
        """Refuse a pretrained model that has changed, since a checkpoint leaves the frozen weights out."""
        all_but_data = {name: value for name, value in fingerprints.items() if name != "data"}
        change = describe_change(self.record["contents"], all_but_data)
        if change is not None:
            raise ConfigError(f"{self.path} was trained on model={self._config.model}, and {change}. Restore it.")

    def _settings_without_training(self) -> dict[str, Any]:
        unset: dict[str, Any] = {"data.train": None, "data.eval_split": None, "out": None}
        unset["report_to"] = [name for name in self._config.report_to if name == "tensorboard"]  # the others only train
        return json_settings(self._config) | unset | WITHOUT_EVALUATION

    def _settings_for(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings without training, and without the choices that `changes` to the devices outdate."""
        settings = self._settings_without_training()
        if changes.keys() & keys_with(Trait.DEVICES):
            settings |= dict.fromkeys(keys_with(Trait.LAYOUT))
        if "device" in changes:
            settings |= {"stages": None, "precision": None}
        return settings

    def _load(self, settings: dict[str, Any], required_data: str | None) -> Config:
        return self._with_classes(validate_config(load_config(settings, required_data=required_data)))

    def _with_classes(self, config: Config) -> Config:
        """With no training data to take the classes from, they are those that the run recorded."""
        labels = None if self.record["labels"] is None else StoredLabels(self.record["labels"])
        return config.with_changes(data=config.data.with_changes(labels=labels))

    def _list_by_preference(self) -> list[int]:
        """Return the steps that have a checkpoint: with `best` from the best to the worst, or else the latest first."""
        saved = self.checkpoints.complete_steps()[::-1]
        if self._config.best_metric is None:
            return saved
        preferred = [self.record.get("best_step")]
        with suppress(ConfigError):  # with a damaged table, the record still says what was exported
            preferred += rank_steps(RunTables.read(self.path, ["evals"]), self._config)
        return [step for step in dict.fromkeys([*preferred, *saved]) if step is not None and step in saved]

    @property
    def seed(self) -> int:
        """The seed of the run, from which any new weights that it left frozen are made again."""
        return self._config.seed

    def _check_step(self, step: int) -> None:
        complete = self.checkpoints.complete_steps()
        if step in complete and not self.checkpoints.corrupt_files(step):
            return
        is_damaged = step in complete or step in self.checkpoints.damaged_steps()
        problem = "is damaged" if is_damaged else "does not exist"
        others = [str(other) for other in complete if other != step]
        fix = f"Choose from: {', '.join(others)}." if others else "It has none that is whole."
        raise ConfigError(f"The checkpoint of step {step} in {self.path} {problem}. {fix}")

    def _not_a_run_error(self, name: str) -> ConfigError:
        problem = "has no run.json." if self.path.exists() else f"does not exist.{suggest_similar_file(name)}"
        fix = "Name the out of a training run"
        if (self.path / "sweep.json").exists():
            fix = "It holds a sweep. Name the folder of one of its trials"
        elif any((self.path / file).exists() for file in ("config.json", "adapter_config.json")):
            fix = f"To evaluate or predict with the weights in it, write model={name}, and set task"
        # In an object store each look is a request, so only the two levels above a checkpoint are tried.
        parents = self.path.parents if is_local(self.path) else [self.path.parent, self.path.parent.parent]
        for parent in parents:
            if is_run_folder(parent):
                fix = f"Name {parent}, with --step for a checkpoint"
                break
        return ConfigError(f"{name} is not a run folder: it {problem} {fix}.")


def _check_may_change(changes: Mapping[str, Any], own_keys: list[str]) -> None:
    allowed = [*own_keys, *keys_with(Trait.CHANGES_SCORES, Trait.LAYOUT, Trait.DEVICES, Trait.EVAL_MAY_CHANGE)]
    for key in changes:
        if not any(is_within(key, parent) for parent in allowed):
            raise ConfigError(f"{key} can't be changed for a run's checkpoints. What can is: {', '.join(allowed)}.")


def _set_name(location: str) -> str:
    """Return a name for an evaluation set: that of its split on the hub, or of its file."""
    name = Path(location).stem
    hub_name = parse_hub_id(location)
    if hub_name is not None:
        _, split = hub_name
        name = split or name
    return "".join(character if _fits_in_set_name(character) else "_" for character in name)


def _fits_in_set_name(character: str) -> bool:
    """The schema takes letters and digits of any script, but no other numerals, such as superscripts and fractions."""
    return character.isalnum() and unicodedata.category(character) != "No"
