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
from raypipe.io.job_paths import without_job_folder
from raypipe.planner.layout import check_layout
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.reservation import check_room
from raypipe.runtime.resources import for_trial
from raypipe.sweep.listing import Trial
from raypipe.trainer.preparation import check_optimizer_and_transport, prepare

T = TypeVar("T")
_NO_LAYOUT = dict.fromkeys(("cuts", "placement", "segments", "recompute")) | {"alg": "sync", "stages": 1}


class TrialChecker:
    def __init__(self, trials: list[Trial], display: Display) -> None:
        self._trials, self._display = trials, display
        self._outcomes: dict[str, Any] = {}
        self._graphs: dict[str, Any] = {}
        self.contents: dict[str, dict[str, str]] = {}

    def against_models(self) -> None:
        self._each(self._check_model)

    def against_cluster(self, cluster: Cluster) -> None:
        """This also decides each trial's devices."""
        self._each(partial(self._check_devices, cluster))

    def _each(self, check: Callable[[Trial, Config], None]) -> None:
        for trial in self._trials:
            try:
                if trial.config is not None and trial.problem is None:
                    check(trial, trial.config)
            except ConfigError as error:
                trial.problem = str(error)

    def _check_model(self, trial: Trial, config: Config) -> None:
        check_optimizer_and_transport(config, self._display)
        later = [key for key in trial.settings if key in keys_with(Trait.TRAINING_ONLY, Trait.OPERATIONAL)]
        needs = trial.settings | dict.fromkeys(later)
        self._graphs[trial.name], contents = self._once(needs, partial(self._prepare, config))
        sources = config.model, config.data.train, config.data.eval, config.data.subset, config.task
        self.contents[fingerprint(without_job_folder(sources))] = contents
        if config.stages is not None:
            check_layout(config, self._graphs[trial.name], config.stages)

    def _prepare(self, config: Config) -> tuple[Any, dict[str, str]]:
        prepared = prepare(config.with_changes(**_NO_LAYOUT), self._display)
        return prepared.workload.graph, prepared.contents

    def _check_devices(self, cluster: Cluster, trial: Trial, config: Config) -> None:
        devices, resources = for_trial(config, cluster)
        check_layout(config, self._graphs[trial.name], devices.stages)
        self._once(
            [resources, devices.workers], partial(check_room, resources, devices.workers, cluster, self._display.say)
        )
        trial.config = config.with_changes(**asdict(devices))

    def _once(self, needs: Any, work: Callable[[], T]) -> T:
        """The result of `work`, or its refusal, for all trials with the same `needs`."""
        if (key := json.dumps(needs)) not in self._outcomes:
            try:
                self._outcomes[key] = work()
            except ConfigError as error:
                self._outcomes[key] = error
        outcome: T = self._outcomes[key]
        if isinstance(outcome, ConfigError):
            raise ConfigError(str(outcome))
        return outcome
