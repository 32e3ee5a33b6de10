"""The calls to each tracker's own client. Its usual environment variables say where the numbers go."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import PurePath
from typing import Any, Protocol
from urllib.parse import urlparse

from raypipe.errors import ConfigError
from raypipe.io.digests import fingerprint
from raypipe.io.locks import cache_lock
from raypipe.messages import format_json_value
from raypipe.trackers.protocol import WITHHELD_URI_VARIABLE, Ending, Entry, TrackedRun

_DEFAULT_PROJECT = "raypipe"
_MLFLOW_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MLFLOW_MAX_VALUE_CHARACTERS = 500
_MLFLOW_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",  # MLflow refuses a store in a folder without it
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # its own retries take minutes, in which nobody would be warned
}


class Client(Protocol):
    """One run in one tracker. Making one opens that run, or opens it again."""

    def log(self, entries: Sequence[Entry]) -> None:
        """Send the entries, except for the steps that the tracker has already."""

    def finish(self, ending: Ending) -> None:
        """Close the run."""


class WandbClient:
    """A run in Weights & Biases."""

    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT),
            dir=os.environ.get("WANDB_DIR", run.scratch_folder),
            id=run.id,
            name=os.environ.get("WANDB_NAME", run.name) if run.group is None else run.name,
            group=run.group and PurePath(run.group).name,
            config=run.settings,
            resume="allow",
            allow_val_change=True,
            settings=wandb.Settings(console="off", disable_code=True, disable_git=True),
        )

    def log(self, entries: Sequence[Entry]) -> None:
        for step, scalars, is_history in entries:
            # Offline, there is no asking what the run has, and its earlier steps are in earlier files.
            if step >= self._run.step and not (is_history and self._run.offline):
                self._run.log(scalars, step=step)

    def finish(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "failed"))


class MlflowClient:
    """A run in MLflow. The trials of a sweep are the children of one run."""

    def __init__(self, run: TrackedRun) -> None:
        if WITHHELD_URI_VARIABLE in os.environ and "MLFLOW_TRACKING_URI" not in os.environ:
            raise ConfigError("MLFLOW_TRACKING_URI may hold a password, so set it where this node's Ray is started")
        os.environ.update(_MLFLOW_DEFAULTS | dict(os.environ))
        import mlflow

        self._entities = mlflow.entities
        with cache_lock("mlflow"):  # Of several trials that start together, one makes the store and the parent.
            self._client = mlflow.MlflowClient()
            self._experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._open_experiment()
            tags = {}
            if run.group is not None:
                parent = self._open_run(fingerprint(run.group), PurePath(run.group).name, {})
                self._client.set_terminated(parent.info.run_id)
                tags["mlflow.parentRunId"] = parent.info.run_id
        with self._lock_folder():
            opened = self._open_run(run.id, run.name, tags)
            self._id = opened.info.run_id
            self._client.update_run(self._id, status="RUNNING")

            params = []
            for key, value in run.settings.items():
                if key not in opened.data.params:  # a parameter can't be changed
                    text = value if isinstance(value, str) else format_json_value(value)
                    params.append(self._entities.Param(key, text[:_MLFLOW_MAX_VALUE_CHARACTERS]))
            self._client.log_batch(self._id, params=params)
        self._last_steps = {}
        for key in opened.data.metrics:
            self._last_steps[key] = max(metric.step for metric in self._client.get_metric_history(self._id, key))

    def log(self, entries: Sequence[Entry]) -> None:
        last_steps = dict(self._last_steps)
        milliseconds = int(time.time() * 1000)
        metrics = []
        for step, key, value in chain.from_iterable(
            ((step, *item) for item in scalars.items()) for step, scalars, _ in entries
        ):
            if step > last_steps.get(key, -1):
                last_steps[key] = step
                metrics.append(self._entities.Metric(key, value, milliseconds, step))
        with self._lock_folder():
            self._client.log_batch(self._id, metrics=metrics)
        self._last_steps = last_steps

    def finish(self, ending: Ending) -> None:
        with self._lock_folder():
            self._client.set_terminated(self._id, _MLFLOW_STATUSES[ending])

    def _lock_folder(self) -> AbstractContextManager[None]:
        """Take turns at a store in a folder. A search reads every run there, and raises at a half-written file."""
        is_folder = urlparse(self._client.tracking_uri).scheme in ("", "file")
        return cache_lock("mlflow") if is_folder else nullcontext()

    def _open_experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_PROJECT)
        experiment = self._client.get_experiment_by_name(name)
        return str(self._client.create_experiment(name) if experiment is None else experiment.experiment_id)

    def _open_run(self, own_id: str, name: str, tags: dict[str, str]) -> Any:
        """Return the run that is tagged with raypipe's id, or a new one. MLflow chooses its own ids."""
        found = self._client.search_runs([self._experiment], f"tags.raypipe_id = '{own_id}'", max_results=1)
        return (
            found[0]
            if found
            else self._client.create_run(self._experiment, run_name=name, tags=tags | {"raypipe_id": own_id})
        )


CLIENTS: dict[str, Callable[[TrackedRun], Client]] = {"wandb": WandbClient, "mlflow": MlflowClient}
