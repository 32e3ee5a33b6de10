"""A run as a Tune trial.

Each trial's driver is an actor on the node where the sweep was started. So it finds the same files and the same cache,
and outlives the loss of a stage's node.
"""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import ray
from ray import tune

from raypipe.config import Config, flatten, load_config
from raypipe.config.loading import merge_settings
from raypipe.errors import ConfigError, RunError
from raypipe.imports import quick_imports
from raypipe.io.atomic import write_json
from raypipe.io.digests import fingerprint
from raypipe.io.storage import Location, cache_folder, locate, locate_in
from raypipe.results.sweep_tables import SweepTables
from raypipe.results.trial_rows import Status, trial_rows
from raypipe.runtime.autoscaler import HEAD
from raypipe.runtime.cluster import Cluster, connect
from raypipe.runtime.reservation import check_room
from raypipe.runtime.resources import for_trial
from raypipe.sweep.space import plain
from raypipe.trainer.validation import validate_config

if TYPE_CHECKING:
    from raypipe.sweep.launcher import TrialLauncher
    from raypipe.sweep.trial import RunningTrial

_DRIVER_SHARE = 0.001
"""Of the resource that names its node."""

# No secret is among these: Tune writes a trainable to the disk.
_INHERITED = ("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_DATASETS_CACHE", "AWS_ENDPOINT_URL", "AWS_REGION")


def _environment() -> dict[str, str]:
    cache = {"RAYPIPE_CACHE": str(cache_folder("rows").parent)}
    return cache | {name: os.environ[name] for name in _INHERITED if name in os.environ}


@dataclass(frozen=True)
class Recipe:
    """How the parameters that Tune gives a trial become a run."""

    base: Mapping[str, Any]
    out: str | None
    """Default: the folder of Tune's experiment."""
    directory: str = field(default_factory=os.getcwd)
    environment: Mapping[str, str] = field(default_factory=_environment)

    records_stops: ClassVar[bool] = True
    """Whether a trial that is ended from outside writes its own row."""

    def name(self, parameters: Mapping[str, Any], trial_id: str) -> str:
        return f"trial-{trial_id}"

    def swept(self, parameters: Mapping[str, Any]) -> list[str]:
        return list(flatten(parameters))

    def settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return merge_settings(self.base, {key: plain(each) for key, each in flatten(parameters).items()})

    def config(self, parameters: Mapping[str, Any]) -> Config:
        with chdir(self.directory):
            return validate_config(load_config(self.settings(parameters)))

    def warn(self, text: str) -> str:
        """Returns what should go into the trial's next result."""
        print(f"Warning: {text}", file=sys.stderr)
        return ""


class PipelineTrainable(tune.Trainable):
    recipe: ClassVar[Recipe]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        try:
            stages = _stage_bundles(load_config(cls.recipe.settings(config)))
        except ConfigError:
            stages = []  # the trial will find the same fault, and report it
        return tune.PlacementGroupFactory([{_this_node(_session()): _DRIVER_SHARE}, *stages], strategy="PACK")

    def setup(self, config: dict[str, Any]) -> None:
        os.environ.update(self.recipe.environment)
        self._site: TrialLauncher | None = None
        self._trial: RunningTrial | None = None
        self._warnings: list[str] = []
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._end("stopped")
        storage = self._storage
        has_out = self.recipe.out is not None
        self._root = (
            locate(self.recipe.out or "")
            if has_out
            else locate_in(storage.storage_filesystem, storage.experiment_fs_path)
        )
        self._parameters, self._name = dict(new_config), self.recipe.name(new_config, self.trial_id)
        self._origin: tuple[Location, int] | None = None
        self._saved = 0
        return True

    def step(self) -> dict[str, Any]:
        try:
            self._trial = self._trial or self._begin()
            result = self._trial.advance()
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError | RunError) else f"{type(error).__name__}: {error}"
            self._record("skipped" if isinstance(error, ConfigError) else "failed", reason)
            self._end(None)
            raise
        self._saved = result["step"]
        if result["done"]:
            self._end("done")
        warnings, self._warnings = "\n".join(filter(None, self._warnings)), []
        return result | {"warnings": warnings}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Tune's checkpoint only points to the run's own. Tune may put a later one into the same folder."""
        if self._trial is not None:
            self._trial.save()
        pointer = {"owner": self._owner, "name": self._name, "step": self._saved}
        write_json(Path(checkpoint_dir, f"{self.iteration}.json"), pointer)

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        """That of another trial, or with other settings, as in population-based training, begins a new run."""
        self._end("stopped")
        path = min(Path(checkpoint_dir).glob("*.json"), key=lambda each: abs(int(each.stem) - self.iteration))
        pointer = json.loads(path.read_bytes())
        self._saved = pointer["step"]
        if pointer["owner"] == self._owner:
            self._name = pointer["name"]
        else:
            own = self.recipe.name(self._parameters, self.trial_id)
            self._name = f"{own}-from-{fingerprint(pointer, self._owner)[:6]}"
            self._origin = self._root / pointer["name"], pointer["step"]

    @property
    def _owner(self) -> str:
        return fingerprint(self.trial_id, self._parameters)

    def cleanup(self) -> None:
        try:
            self._end("stopped")
        finally:
            if self._site is not None:
                self._site.close()

    def _begin(self) -> "RunningTrial":
        config = self.recipe.config(self._parameters)
        with quick_imports():
            from raypipe.checkpoint.manager import SourceCheckpoint
            from raypipe.sweep.launcher import TrialLauncher
            from raypipe.sweep.trial import RunningTrial

        self._site = self._site or TrialLauncher()
        if not self._site.bundles:
            _stage_bundles(config)
            raise RunError("The cluster had no room for this trial when it was listed. Run it again.")
        origin = SourceCheckpoint(*self._origin) if self._origin else None
        return RunningTrial(config, self._root / self._name, self._site, origin, self._warn)

    def _warn(self, text: str) -> None:
        self._warnings.append(self.recipe.warn(text))

    def _end(self, status: Status | None) -> None:
        trial, self._trial = self._trial, None
        if trial is not None:
            try:
                if status == "done" or (status == "stopped" and self.recipe.records_stops):
                    self._record(status)
            finally:
                trial.close()

    def _record(self, status: Status, error: str | None = None) -> None:
        settings = self.recipe.settings(self._parameters) | {"out": str(self._root / self._name)}
        rows = trial_rows(self._name, self._root / self._name, settings, status, error)
        SweepTables(self._root).record([rows], self.recipe.swept(self._parameters))


def trainable_for(recipe: Recipe) -> type:
    return type("raypipe", (PipelineTrainable,), {"recipe": recipe})


def trial_groups() -> dict[str, str]:
    """The state of each placement group of this job's trials, by its id."""
    job, groups = ray.get_runtime_context().get_job_id(), ray.util.placement_group_table().items()
    return {
        key: each["state"] for key, each in groups if key.endswith(job) and _DRIVER_SHARE in each["bundles"][0].values()
    }


def _session() -> str:
    context = ray.get_runtime_context()
    return f"{context.get_node_id()} {context.get_job_id()}"


@cache
def _cluster(session: str) -> Cluster:
    """As it was at first, so that a trial's share does not depend on who else is running."""
    with connect() as cluster:
        return cluster


@cache
def _this_node(session: str) -> str:
    (resources,) = (each["Resources"] for each in ray.nodes() if each["NodeID"] == session.split()[0])
    return HEAD if HEAD in resources else str(next(each for each in resources if each.startswith("node:")))


@cache
def _check_room(session: str, resources: tuple[tuple[str, float], ...], stages: int) -> None:
    check_room(dict(resources), stages, _cluster(session), print)


def _stage_bundles(config: Config) -> list[dict[str, float]]:
    devices, resources = for_trial(config, _cluster(_session()))
    _check_room(_session(), tuple(resources.items()), devices.workers)
    return [dict(resources) for _ in range(devices.workers)]
