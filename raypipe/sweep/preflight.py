"""Checking every trial against its model, its data and the cluster before any starts. That also prepares the data."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from raypipe.config import Config, Trait, keys_with
from raypipe.console.display import Display
from raypipe.errors import ConfigError
from raypipe.io.digests import fingerprint
from raypipe.io.ray_job_paths import strip_ray_job_folder
from raypipe.partition.graph import ModelGraph
from raypipe.planner.layout import check_layout
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.reservation import check_capacity
from raypipe.runtime.resources import choose_trial_resources
from raypipe.sweep.trials import Trial
from raypipe.trainer.preparation import check_optimizer_and_transport, prepare

T = TypeVar("T")


class TrialChecker:
    """Gives a `skip_reason` to each trial that can't run. Work that several trials share is done once."""

    def __init__(self, trials: list[Trial], display: Display) -> None:
        self._trials = trials
        self._display = display
        self._results: dict[str, Any] = {}
        self._graphs: dict[str, ModelGraph] = {}
        self.fingerprints: dict[str, dict[str, str]] = {}
        """The fingerprints of the model and the data, by a hash of the settings that name them."""

    def check_models_and_data(self) -> None:
        """Trace each trial's model, prepare its data, and check its cuts."""
        self._check_all(self._check_model)

    def check_devices(self, cluster: Cluster) -> None:
        """Check that the cluster can hold each trial, and write its devices into its config."""
        self._check_all(partial(self._check_devices, cluster))

    def _check_all(self, check: Callable[[Trial, Config], None]) -> None:
        for trial in self._trials:
            if trial.config is None or trial.skip_reason is not None:
                continue
            try:
                check(trial, trial.config)
            except ConfigError as error:
                trial.skip_reason = str(error)

    def _check_model(self, trial: Trial, config: Config) -> None:
        check_optimizer_and_transport(config, self._display)
        irrelevant = keys_with(Trait.TRAINING_ONLY, Trait.OPERATIONAL)
        relevant_settings = {key: value for key, value in trial.settings.items() if key not in irrelevant}
        if config.data.eval_split:  # the seed then chooses the rows
            relevant_settings["seed"] = config.seed
        graph, fingerprints = self._compute_once(relevant_settings, partial(self._prepare, config))
        self._graphs[trial.name] = graph

        inputs: list[Any] = [config.model, config.data.train, config.data.eval, config.data.subset, config.task]
        if config.data.eval_split:
            inputs += [config.data.eval_split, config.seed]
        if config.data.chat_template is not None:  # and only then, so that the keys of format 1 stay
            inputs.append(config.data.chat_template)
        self.fingerprints[fingerprint(strip_ray_job_folder(inputs))] = fingerprints
        if config.stages is not None:
            check_layout(config, graph, config.stages)

    def _prepare(self, config: Config) -> tuple[ModelGraph, dict[str, str]]:
        """Prepare the run without its layout, since trials with other layouts share the result."""
        config = config.with_changes(alg="sync", stages=1, cuts=None, placement=None, segments=None, recompute=None)
        prepared = prepare(config, self._display)
        return prepared.workload.graph, prepared.fingerprints

    def _check_devices(self, cluster: Cluster, trial: Trial, config: Config) -> None:
        devices, resources = choose_trial_resources(config, cluster)
        check_layout(config, self._graphs[trial.name], devices.stages)
        check = partial(check_capacity, resources, devices.workers, cluster, self._display.info)
        self._compute_once([resources, devices.workers], check)
        trial.config = config.with_changes(**asdict(devices))
        if devices.transport == "nccl":  # unless the user named it, the trial may fall back to gloo
            trial.config = trial.config.with_changes(transport=config.transport)

    def _compute_once(self, inputs: Any, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, or raise its `ConfigError`, calling it only once for the same `inputs`."""
        key = json.dumps(inputs)
        if key not in self._results:
            try:
                self._results[key] = compute()
            except ConfigError as error:
                self._results[key] = error
        result: T = self._results[key]
        if isinstance(result, ConfigError):
            raise ConfigError(str(result))
        return result
