"""Turning the parameters that Tune gives a trial into a run. A template travels to each trial's actor."""

import os
import sys
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass, field
from typing import Any, ClassVar

from raypipe.config import Config, flatten, json_settings, load_config
from raypipe.config.loading import merge_settings
from raypipe.io.storage import cache_folder
from raypipe.sweep.space import to_python_value
from raypipe.sweep.stop_request import StopRequest
from raypipe.sweep.trials import Trial
from raypipe.trackers.protocol import WITHHELD_URI_VARIABLE
from raypipe.trainer.validation import validate_config

# No secret may be among these: Tune writes a trainable to the disk.
_INHERITED_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "HF_DATASETS_CACHE",
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "MLFLOW_TRACKING_URI",
    "MLFLOW_EXPERIMENT_ID",
    "MLFLOW_EXPERIMENT_NAME",
    "WANDB_BASE_URL",
    "WANDB_DIR",
    "WANDB_ENTITY",
    "WANDB_MODE",
    "WANDB_PROJECT",
)


def _inherited_environment() -> dict[str, str]:
    environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    if {"@", "?"} & set(environment.get("MLFLOW_TRACKING_URI", "")):  # it may hold a password
        del environment["MLFLOW_TRACKING_URI"]
        environment[WITHHELD_URI_VARIABLE] = "1"
    environment["RAYPIPE_CACHE"] = str(cache_folder("rows").parent)
    return environment


@dataclass(frozen=True)
class TrialTemplate:
    """Turns the parameters that Tune gives a trial into a run."""

    base: Mapping[str, Any]
    """The settings that the parameters override."""
    out: str | None
    """The folder above the trials' run folders. None stands for the folder of Tune's experiment."""
    working_directory: str = field(default_factory=os.getcwd)
    environment: Mapping[str, str] = field(default_factory=_inherited_environment)
    stop_request: StopRequest | None = None
    """How the sweep tells its trials to save and stop, if it is raypipe's own."""
    records_stops: ClassVar[bool] = True
    """Whether a trial that is ended from outside writes its own row."""

    def name(self, parameters: Mapping[str, Any], trial_id: str) -> str:
        """Return the name of the trial's run folder."""
        return f"trial-{trial_id}"

    def swept_keys(self, parameters: Mapping[str, Any]) -> list[str]:
        """Return the keys that vary between trials."""
        return list(flatten(parameters))

    def settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Return the trial's settings by dotted key, not yet validated."""
        changes = {key: to_python_value(value) for key, value in flatten(parameters).items()}
        return merge_settings(self.base, changes)

    def config(self, parameters: Mapping[str, Any]) -> Config:
        """Return the trial's validated config."""
        with chdir(self.working_directory):
            return validate_config(load_config(self.settings(parameters)))

    def handle_warning(self, text: str) -> str:
        """Show a warning of the run, or else return it, for the trial's next result to carry."""
        print(f"Warning: {text}", file=sys.stderr)
        return ""


@dataclass(frozen=True)
class ListedTrials(TrialTemplate):
    """The trials of a sweep file. Tune gets only each one's index: it would run a value like `{eval: ...}` as code."""

    records_stops = False  # only the scheduler's stops are final, and `SweepProgress` records those
    trials: list[Trial] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    def name(self, parameters: Mapping[str, Any], trial_id: str) -> str:
        return self.trials[parameters["trial"]].name

    def swept_keys(self, parameters: Mapping[str, Any]) -> list[str]:
        return self.keys

    def settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return json_settings(self.config(parameters))

    def config(self, parameters: Mapping[str, Any]) -> Config:
        config = self.trials[parameters["trial"]].config
        assert config is not None
        return config

    def handle_warning(self, text: str) -> str:
        return text  # `SweepProgress` shows it
