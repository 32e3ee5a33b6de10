"""Checking every trial against its model, its data and the cluster before any starts. That also prepares the data."""

import copy
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from raypipe.config import Config, Devices, Trait, keys_with
from raypipe.console.display import Display
from raypipe.engine.devices import DeviceInfo
from raypipe.engine.job import Workload
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import ConfigError, RunError
from raypipe.io.digests import fingerprint
from raypipe.io.ray_job_paths import strip_ray_job_folder
from raypipe.planner.choose import can_fit
from raypipe.planner.hardware import MeasuredHardware
from raypipe.planner.layout import check_layout
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.launcher import start_actor_pipeline
from raypipe.runtime.reservation import check_capacity
from raypipe.runtime.resources import choose_trial_resources
from raypipe.sweep.sharing import describe_costs
from raypipe.sweep.trials import Trial
from raypipe.trainer.planning import plan_for_hardware
from raypipe.trainer.preparation import check_optimizer_and_transport, prepare
from raypipe.trainer.stages import send_workload

T = TypeVar("T")

_COPIES_OF_TRAINED = 4  # a weight, its gradient, and AdamW's state
_FORECAST_MARGIN = 1.2
_MEMORY_CHECK_ATTEMPTS = 3


class _Prepared(NamedTuple):
    """What preparing gives, for all trials that differ only in how they train."""

    workload: Workload
    filled_in: dict[str, Any]
    """The settings that the model and the data have decided."""
    fingerprints: dict[str, str]


class TrialChecker:
    """Gives a `skip_reason` to each trial that can't run. Work that several trials share is done once."""

    def __init__(self, trials: list[Trial], display: Display) -> None:
        self._trials = trials
        self._display = display
        self._results: dict[str, Any] = {}
        self._prepared: dict[str, _Prepared] = {}
        self._measured_devices: dict[str, list[DeviceInfo]] = {}
        self.fingerprints: dict[str, dict[str, str]] = {}
        """The fingerprints of the model and the data, by a hash of the settings that name them."""

    def check_models_and_data(self) -> None:
        """Trace each trial's model, prepare its data, and check its cuts."""
        self._check_all(self._check_model)

    def check_devices(self, cluster: Cluster) -> None:
        """Check that the cluster can hold each trial, and write its devices into its config."""
        self._check_all(partial(self._check_devices, cluster))

    def check_memory(self, cluster: Cluster) -> None:
        """Check that each trial's plan fits. Where that is in doubt, its stages are started and measured."""
        trials_by_devices: dict[Devices, list[Trial]] = {}
        for trial in self._trials:
            if trial.config is not None and trial.skip_reason is None and self._may_not_fit(trial, cluster):
                trials_by_devices.setdefault(choose_trial_resources(trial.config, cluster)[0], []).append(trial)
        for devices, trials in trials_by_devices.items():
            self._display.start_phase("Checking that the trials fit")
            for _ in range(_MEMORY_CHECK_ATTEMPTS):
                if trials:
                    self._check_on_stages(trials, devices, cluster)

    def get_workload(self, trial: Trial) -> Workload:
        """Return a checked trial's workload, for planning. Its task may be that of a trial with the same costs."""
        assert trial.config is not None
        workload, filled_in, _ = self._prepared[trial.name]
        return replace(workload, config=trial.config.with_changes(**filled_in))

    def get_measured_devices(self, trial: Trial) -> list[DeviceInfo]:
        """Return a trial's devices, if `check_memory` has measured them."""
        return self._measured_devices.get(trial.name, [])

    def _check_all(self, check: Callable[[Trial, Config], None], trials: list[Trial] | None = None) -> None:
        for trial in trials or self._trials:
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
        relevant_settings["packing"] = [config.data.auto_pack, config.batch == 1]
        prepared = self._compute_once(relevant_settings, partial(self._prepare, config))
        self._prepared[trial.name] = prepared

        inputs: list[Any] = [config.model, config.data.train, config.data.eval, config.data.subset, config.task]
        if config.data.eval_split:
            inputs += [config.data.eval_split, config.seed]
        # These count only if they are set, so that the keys of format 1 stay.
        inputs += filter(None, [config.data.chat_template, config.data.image_folder])
        self.fingerprints[fingerprint(strip_ray_job_folder(inputs))] = prepared.fingerprints
        if config.stages is not None:
            check_layout(config, prepared.workload.graph, config.stages)

    def _prepare(self, config: Config) -> _Prepared:
        """Prepare the run without its layout, since trials with other layouts share the result."""
        config = config.with_changes(alg="sync", stages=1, cuts=None, placement=None, segments=None, recompute=None)
        prepared = prepare(config, self._display)
        filled_in = {key: value for key, value in prepared.workload.config if value != getattr(config, key)}
        return _Prepared(prepared.workload, filled_in, prepared.fingerprints)

    def _check_devices(self, cluster: Cluster, trial: Trial, config: Config) -> None:
        devices, resources = choose_trial_resources(config, cluster)
        check_layout(config, self._prepared[trial.name].workload.graph, devices.stages)
        check = partial(check_capacity, resources, devices.workers, cluster, self._display.info)
        self._compute_once([resources, devices.workers], check)
        trial.config = config.with_changes(**asdict(devices))
        if devices.transport == "nccl":  # unless the user named it, the trial may fall back to gloo
            trial.config = trial.config.with_changes(transport=config.transport)

    def _may_not_fit(self, trial: Trial, cluster: Cluster) -> bool:
        """CPU stages that have no limit are in doubt only if the weights take much of the cluster's memory."""
        workload = self.get_workload(trial)
        if workload.config.memory is not None or workload.config.device == "cuda":
            return True
        weight_bytes = sum(
            weight.nbytes * (_COPIES_OF_TRAINED if weight.trained else 1) for weight in workload.graph.weights.values()
        )
        return weight_bytes * workload.config.replicas > cluster.memory / 2

    def _check_on_stages(self, trials: list[Trial], devices: Devices, cluster: Cluster) -> None:
        """Check trials and take them off the list, until the stages fail. A trial knows how to go on after that."""
        config = self.get_workload(trials[0]).config
        _, resources = choose_trial_resources(config, cluster)
        try:
            with start_actor_pipeline(config, devices, resources, self._display.info) as pipeline:
                while trials:
                    self._check_all(partial(self._check_memory, devices, pipeline), [trials.pop(0)])
        except RunError as error:
            self._display.warn(f"Not every trial's memory could be checked beforehand. {error}")

    def _check_memory(self, devices: Devices, pipeline: Pipeline, trial: Trial, config: Config) -> None:
        workload = self.get_workload(trial)
        self._measured_devices[trial.name] = pipeline.devices
        check = partial(self._check_plan, workload, devices, pipeline)
        self._compute_once(["memory", describe_costs(workload.config)], check)

    def _check_plan(self, workload: Workload, devices: Devices, pipeline: Pipeline) -> None:
        """Raise `MemoryShortageError` if no plan fits. Without `memory`, a trial that nearly fits is tried."""
        job = send_workload(workload, devices, pipeline, self._display)
        hardware = MeasuredHardware(job, pipeline)
        generous = copy.copy(hardware)
        if job.config.memory is None:
            generous.memory = [round(limit * _FORECAST_MARGIN) for limit in hardware.memory]
        if not can_fit(job, generous):
            plan_for_hardware(job, hardware, self._display, must_fit=True)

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
