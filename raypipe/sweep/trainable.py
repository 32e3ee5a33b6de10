"""A run as a Tune trial.

Each trial's driver is an actor on the node where the sweep was started. So it finds the same files and the same cache,
and outlives the loss of a stage's node. This file uses one private name of Tune, `Trainable._storage`.
"""

import gc
import json
import os
import threading
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import ray
from ray import tune

from raypipe.config import Config, load_config
from raypipe.errors import ConfigError, RunError, Terminated
from raypipe.imports import gc_disabled
from raypipe.io.atomic import write_json
from raypipe.io.digests import fingerprint
from raypipe.io.storage import Location, locate, locate_on_filesystem
from raypipe.results.sweep_tables import SweepTables, TrialStatus, make_trial_rows
from raypipe.runtime.autoscaler import HEAD_NODE_RESOURCE
from raypipe.runtime.cluster import Cluster, connect
from raypipe.runtime.reservation import check_capacity
from raypipe.runtime.resources import choose_trial_resources
from raypipe.sweep.stop_request import StopRequest
from raypipe.sweep.templates import TrialTemplate
from raypipe.trackers.sender import TrackerGroup

if TYPE_CHECKING:
    from raypipe.sweep.trial_run import TrialLauncher

_DRIVER_RESOURCE_SHARE = 0.001
"""A trial's driver reserves this much of the resource that names its node, which pins it there."""


class _Run(Protocol):
    """What a trainable needs of a `TrialRun`."""

    def advance(self) -> dict[str, Any]: ...

    def request_stop(self) -> bool: ...

    def save(self) -> None: ...

    def close(self) -> None: ...


class PipelineTrainable(tune.Trainable):
    """A Tune trainable whose `step` trains up to the next evaluation. `make_trainable` gives it its template."""

    template: ClassVar[TrialTemplate]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """Reserve a bundle for the driver, and one for each stage."""
        driver_bundle = {_node_resource(_current_session()): _DRIVER_RESOURCE_SHARE}
        return tune.PlacementGroupFactory([driver_bundle, *cls.request_stage_bundles(config)], strategy="PACK")

    @classmethod
    def request_stage_bundles(cls, config: dict[str, Any]) -> list[dict[str, float]]:
        """Return the resources of each stage that a trial with these parameters reserves."""
        try:
            return _stage_bundles(load_config(cls.template.settings(config)))
        except ConfigError:
            return []  # the trial will find the same fault, and report it

    def setup(self, config: dict[str, Any]) -> None:
        os.environ.update(self.template.environment)
        self._launcher: TrialLauncher | None = None
        self._run: _Run | None = None
        self._warnings: list[str] = []
        self.reset_config(config)
        if self.template.stop_request is not None:
            threading.Thread(target=self._stop_on_request, args=[self.template.stop_request], daemon=True).start()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Take on another trial, in the same process and with the same stage actors."""
        self._end_run("stopped")
        if self.template.out is None:
            self._root = locate_on_filesystem(self._storage.storage_filesystem, self._storage.experiment_fs_path)
        else:
            self._root = locate(self.template.out)
        self._parameters = dict(new_config)
        self._name = self.template.name(new_config, self.trial_id)
        self._start_from: tuple[Location, int] | None = None
        self._reported_step = 0
        return True

    def step(self) -> dict[str, Any]:
        try:
            if self._run is None:
                self._run = self._start_run()
                self._halt_if_requested([])  # if the request came when there was no run to pass it to
            result = self._run.advance()
        except Terminated as stop:
            self._halt_if_requested(getattr(stop, "__notes__", []))
            raise
        except Exception as error:
            self._record_error(error)
            self._end_run(None)
            raise
        self._take_result(result)
        result["warnings"] = "\n".join(self._warnings)
        self._warnings = []
        return result

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Save the run, and give Tune a pointer to that checkpoint. Tune may put a later one into the same folder."""
        if self._run is not None:
            self._run.save()
        pointer = {"owner": self._owner_id, "name": self._name, "step": self._reported_step}
        write_json(Path(checkpoint_dir, f"{self.iteration}.json"), pointer)

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        """Go on from a pointer. One from another trial or other settings, as in PBT, starts a new run from there."""
        self._end_run("stopped")
        pointer_files = Path(checkpoint_dir).glob("*.json")
        nearest = min(pointer_files, key=lambda path: abs(int(path.stem) - self.iteration))
        pointer = json.loads(nearest.read_bytes())
        self._reported_step = pointer["step"]
        if pointer["owner"] == self._owner_id:
            self._name = pointer["name"]
        else:
            name = self.template.name(self._parameters, self.trial_id)
            self._name = f"{name}-from-{fingerprint(pointer, self._owner_id)[:6]}"
            self._start_from = (self._root / pointer["name"], pointer["step"])

    def cleanup(self) -> None:
        try:
            self._end_run("stopped")
        finally:
            if self._launcher is not None:
                self._launcher.close()

    @property
    def _owner_id(self) -> str:
        """Identifies this trial with its current parameters."""
        return fingerprint(self.trial_id, self._parameters)

    def _take_result(self, result: dict[str, Any]) -> None:
        self._reported_step = result["step"]
        if result["done"]:
            self._end_run("done")

    def _stop_on_request(self, request: StopRequest) -> None:
        """Wait for the request, and pass it to the run. A trial that has no steps to save answers at once."""
        request.wait()
        run = self._run
        if run is None or not run.request_stop():
            request.answer(self._name, [])

    def _halt_if_requested(self, notes: list[str]) -> None:
        """If the sweep is stopping, answer it, and wait to be ended. On any reply Tune would start the next trial."""
        request = self.template.stop_request
        if request is not None and request.is_made:
            request.answer(self._name, notes)
            threading.Event().wait()

    def _start_run(self) -> _Run:
        config = self.template.config(self._parameters)
        with gc_disabled():
            from raypipe.checkpoint.manager import SourceCheckpoint
            from raypipe.sweep.trial_run import TrialLauncher, TrialRun
            from raypipe.trainer.trainer import Trainer
        if self._launcher is None:
            gc.freeze()  # the imports' objects, which every full collection would otherwise go through
            self._launcher = TrialLauncher()
        if not self._launcher.stage_bundles:
            _stage_bundles(config)  # raises the fault that `default_resource_request` met, if it still holds
            raise RunError("The cluster had no room for this trial when it was listed. Run it again.")
        start_from = None if self._start_from is None else SourceCheckpoint(*self._start_from)
        group = TrackerGroup(str(self._root), self.template.working_directory)
        make_trainer = partial(Trainer, config, launcher=self._launcher, start_from=start_from, group=group)
        return TrialRun(self._root / self._name, make_trainer, self._on_warning)

    def _on_warning(self, text: str) -> None:
        unshown = self.template.handle_warning(text)
        if unshown:
            self._warnings.append(unshown)

    def _end_run(self, status: TrialStatus | None) -> None:
        """Close the current run, if there is one, and record its `status`."""
        run = self._run
        if run is None:
            return
        self._run = None
        try:
            if status == "done" or (status == "stopped" and self.template.records_stops):
                self._record(status)
        finally:
            run.close()

    def _record_error(self, error: Exception) -> None:
        if isinstance(error, ConfigError):
            self._record("skipped", str(error))
        elif isinstance(error, RunError):
            self._record("failed", str(error))
        else:
            self._record("failed", f"{type(error).__name__}: {error}")

    def _record(self, status: TrialStatus, error: str | None = None) -> None:
        """Write this trial's row of results.parquet."""
        folder = self._root / self._name
        settings = self.template.settings(self._parameters) | {"out": str(folder)}
        rows = make_trial_rows(self._name, folder, settings, status, error)
        SweepTables(self._root).record_trials([rows], self.template.swept_keys(self._parameters))


def make_trainable(template: TrialTemplate) -> type:
    """Return a subclass of `PipelineTrainable` for `template`. Tune names its experiment after the class."""
    return type("raypipe", (PipelineTrainable,), {"template": template})


def trial_placement_groups() -> dict[str, str]:
    """Return the state of each placement group of this Ray job's trials, by the group's id."""
    job_id = ray.get_runtime_context().get_job_id()
    states = {}
    for group_id, group in ray.util.placement_group_table().items():
        if group_id.endswith(job_id) and _DRIVER_RESOURCE_SHARE in group["bundles"][0].values():
            states[group_id] = group["state"]
    return states


def _stage_bundles(config: Config) -> list[dict[str, float]]:
    """Return the resources of each stage of a trial. Raise `ConfigError` if the cluster can never hold them."""
    session = _current_session()
    devices, resources = choose_trial_resources(config, _initial_cluster(session))
    _check_room_once(session, tuple(resources.items()), devices.workers)
    return [dict(resources) for _ in range(devices.workers)]


class _RaySession(NamedTuple):
    """One connection to Ray. The answers below are cached for it, since Tune asks for every trial."""

    node_id: str
    job_id: str


def _current_session() -> _RaySession:
    context = ray.get_runtime_context()
    return _RaySession(context.get_node_id(), context.get_job_id())


@cache
def _initial_cluster(session: _RaySession) -> Cluster:
    """Return the cluster as it was at first, so that a trial's share does not depend on who else is running."""
    with connect() as cluster:
        return cluster


@cache
def _node_resource(session: _RaySession) -> str:
    """Return the name of a resource that only this node has."""
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == session.node_id)
    if HEAD_NODE_RESOURCE in resources:
        return HEAD_NODE_RESOURCE
    return str(next(name for name in resources if name.startswith("node:")))


@cache
def _check_room_once(session: _RaySession, resources: tuple[tuple[str, float], ...], workers: int) -> None:
    check_capacity(dict(resources), workers, _initial_cluster(session), print)
