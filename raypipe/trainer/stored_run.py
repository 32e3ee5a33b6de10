"""Going back to a run: its settings as they apply to its checkpoints, and which of those can be read."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config, flatten, load_config
from raypipe.config.loading import read_overrides
from raypipe.console.display import Display
from raypipe.data.files import suggest_similar_file
from raypipe.data.sources import hub_id
from raypipe.errors import ConfigError
from raypipe.io.job_paths import output_location
from raypipe.io.storage import Remote
from raypipe.results.run_folder import RunFolder
from raypipe.trainer.python_objects import CUSTOM_TASK
from raypipe.trainer.validation import validate_config

_LAYOUT = ("cuts", "placement", "segments", "recompute", "schedule", "transport", "memory")
_DEVICES = ("device", "stages", "replicas", "gpus_per_stage", "cpus_per_stage")
_SPEED = (*_LAYOUT, *_DEVICES, "eval_batch", "agg", "data.workers", "out")
_DECODING = ("generate", "doc_stride", "max_query_length", "n_best", "max_answer_length", "null_threshold")
SCORING = ("data.eval_max_length", "data.columns", "data.header", "data.subset", "precision", *_DECODING)
"""The settings that change what an evaluation finds, besides its data."""


class StoredRun:
    def __init__(self, folder: "str | os.PathLike[str] | Remote") -> None:
        self.path = output_location(folder)
        if not (self.path / "run.json").is_file():
            parents = self.path.parents if isinstance(self.path, Path) else [self.path.parent, self.path.parent.parent]
            above = next((each for each in parents if (each / "run.json").is_file()), None)
            problem = (
                "has no run.json." if self.path.exists() else f"does not exist.{suggest_similar_file(str(folder))}"
            )
            fix = f"Name {above}, with --step for a checkpoint" if above else "Name the out of a training run"
            raise ConfigError(f"{folder} is not a run folder: it {problem} {fix}.")
        self.record: dict[str, Any] = RunFolder.read_record(self.path)
        self.checkpoints = CheckpointStore(self.path / "checkpoints")
        self._own = Config.model_validate(self.record["config"])
        if self._own.task == CUSTOM_TASK:
            raise ConfigError(
                f"{folder} was trained on a task or a model from Python, which its folder does not hold. Its final "
                f"weights are in {self.path / 'model'}; name that as model in raypipe.evaluate."
            )

    def steps(self, step: int | None, every: bool, display: Display) -> list[int]:
        """That step, all steps, or the latest."""
        whole, damaged = self.checkpoints.complete_steps(), self.checkpoints.damaged_steps()
        if step is not None and every:
            raise ConfigError("--all and --step exclude each other. Give one of them.")
        for each in whole[::-1] if step is None else {step} & {*whole}:
            if self.checkpoints.corrupt_files(each):
                whole.remove(each)
                damaged.append(each)
            elif not every:
                break
        listed = f"Choose from: {', '.join(map(str, whole))}." if whole else "It has none that is whole."
        if step is not None and step not in whole:
            problem = "is damaged" if step in damaged else "does not exist"
            raise ConfigError(f"The checkpoint of step {step} in {self.path} {problem}. {listed}")
        if not whole:
            raise ConfigError(f"{self.path} has no checkpoint that is whole. Train it first.")
        for each in sorted(damaged) if step is None else ():
            display.warn(f"{self.checkpoints.folder(each)} is damaged, and is skipped.")
        if every and (keep := self._own.checkpoint.keep) != "all" and len(whole) == keep:
            display.warn(
                f"The run kept only its last {keep} checkpoints. To keep them all, train with checkpoint.keep=all."
            )
        return whole if every else [whole[-1] if step is None else step]

    def config(self, overrides: Iterable[str] = (), to_evaluate: bool = True) -> Config:
        """With no training data: the classes are those that the run recorded."""
        changes, settings = read_overrides(overrides), flatten(self._own.model_dump(mode="json"))
        for key in changes:
            if not any(f"{key}.".startswith(f"{each}.") for each in (*_SPEED, *SCORING, "data.eval")):
                raise ConfigError(
                    f"{key} can't be changed for a run's checkpoints. What can is: data.eval, "
                    f"{', '.join((*SCORING, *_SPEED))}."
                )
        if changes.keys() & _DEVICES:
            settings |= dict.fromkeys([*_LAYOUT, *(("stages", "precision") if "device" in changes else ())])
        is_other_data = any(key.startswith("data.eval.") or key == "data.eval" for key in changes)
        settings |= {"data.train": None, "out": None}
        settings |= {"eval_every": None, "eval_at_start": False}
        settings |= {"data.eval": None} if is_other_data or not to_evaluate else {}
        config = validate_config(load_config(settings | changes, needs="data.eval" if to_evaluate else None))
        data: dict[str, Any] = {"labels": self.record["labels"]}  # unchecked: ImageNet has two classes called crane
        if is_other_data and isinstance(location := config.data.eval, str) and location != self._own.data.eval:
            stem = (hub_id(location) or ("", None))[1] or Path(location).stem
            data["eval"] = {"".join(each if each.isalnum() else "_" for each in stem): location}
        return config.with_changes(data=config.data.model_copy(update=data))

    def check_model(self, contents: dict[str, str]) -> None:
        """A checkpoint leaves out the frozen weights."""
        if contents["model"] != self.record["contents"]["model"]:
            raise ConfigError(f"model={self._own.model} has changed since {self.path} was trained. Restore it.")
