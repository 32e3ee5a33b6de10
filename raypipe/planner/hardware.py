"""The devices that a plan is for: those of a pipeline, which are measured, or ones that the config describes."""

from functools import partial
from typing import Any, Protocol

import torch

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.engine.job import Job
from raypipe.engine.memory import memory_in_use
from raypipe.engine.pipeline import LinkSpeed, Pipeline
from raypipe.errors import ConfigError
from raypipe.io.cache import cached_json
from raypipe.planner.costs import NOMINAL, Timings, UnitCount, as_counts
from raypipe.planner.counting import count
from raypipe.planner.timing import time_units
from raypipe.schedules.plan import PassCosts

UNLIMITED = 1 << 60
_MEASURED_TOKENS = 4096  # more rows than this are extrapolated, so that measuring fits where training does
_BASELINE_STEP = 16 << 20
# What training adds to an idle process besides the model: kernels' code and scratch space, and messages on their way.
_OVERHEAD = {"cpu": 176 << 20, "cuda": 64 << 20}


class Hardware(Protocol):
    """Each list has an entry for each stage of a replica."""

    memory: list[int]
    baseline: list[int]
    """The bytes in use before any weight is loaded."""

    def bounded(self, shape: BatchShape) -> BatchShape:
        """`shape` with no more rows than `counts` and `timings` can take."""

    def counts(self, shape: BatchShape) -> list[UnitCount]: ...

    def timings(self, shape: BatchShape) -> list[Timings]: ...

    def link(self, first: int, second: int) -> LinkSpeed:
        """Between two workers."""


class MeasuredHardware:
    """Each kind of device and of link is measured once, and the results are cached."""

    def __init__(self, job: Job, pipeline: Pipeline) -> None:
        config, stages = job.config, job.config.pipeline_stages
        self.job, self.pipeline, self.devices = job, pipeline, pipeline.devices[: config.workers]
        self._teams = [range(stage, config.workers, stages) for stage in range(stages)]
        self.memory = _caps(config) or [min(self.devices[worker].memory for worker in team) for team in self._teams]
        self.baseline = [self._on(team[0], ("baseline", _OVERHEAD), _baseline) for team in self._teams]
        self._links: dict[bool, LinkSpeed] = {}

    def bounded(self, shape: BatchShape) -> BatchShape:
        return shape._replace(rows=max(1, min(shape.rows, _MEASURED_TOKENS // shape.length)))

    def counts(self, shape: BatchShape) -> list[UnitCount]:
        return as_counts(self._on(0, ("counts", _recipe(self.job), shape), partial(count, self.job, shape)))

    def timings(self, shape: BatchShape) -> list[Timings]:
        key, measure = ("timings", _recipe(self.job), shape), partial(time_units, self.job, shape)
        by_team = ([self._on(worker, key, measure) for worker in team] for team in self._teams)
        slowest = (max(team, key=lambda timings: sum(map(sum, timings[0]))) for team in by_team)
        return [Timings([PassCosts(*unit) for unit in units], update) for units, update in slowest]

    def link(self, first: int, second: int) -> LinkSpeed:
        """One figure serves within a node, and one between nodes."""
        near, transport = self.devices[first].node == self.devices[second].node, self.job.config.transport
        assert transport is not None
        if near not in self._links:
            key = "link", transport, near, self.devices[first].kind
            self._links[near] = LinkSpeed(*cached_json(key, partial(self.pipeline.time_link, transport, first, second)))
        return self._links[near]

    def _on(self, worker: int, key: Any, function: Any) -> Any:
        return cached_json((key, self.devices[worker].kind), partial(self.pipeline.on_device, worker, function))


class DescribedHardware:
    """Times come from counted arithmetic and traffic, at the speeds in the config's `hardware`."""

    def __init__(self, job: Job) -> None:
        config, stages = job.config, job.config.pipeline_stages
        self.job, nominal = job, NOMINAL[config.device or "cuda"]
        tflops = _by_stage("hardware.tflops", config.hardware.tflops, config) or [nominal.flops / 1e12] * stages
        self.speeds = [nominal._replace(flops=each * 1e12) for each in tflops]
        self.memory, self.baseline = _caps(config) or [UNLIMITED] * stages, [0] * stages

    def bounded(self, shape: BatchShape) -> BatchShape:
        return shape

    def counts(self, shape: BatchShape) -> list[UnitCount]:
        key = "described", self.job.config.device, _recipe(self.job), shape, torch.__version__
        return as_counts(cached_json(key, partial(count, self.job, shape, torch.device("cpu"))))

    def timings(self, shape: BatchShape) -> list[Timings]:
        counts = self.counts(shape)
        return [speed.timings(counts) for speed in self.speeds]

    def link(self, first: int, second: int) -> LinkSpeed:
        return LinkSpeed(5e-5, self.job.config.hardware.link or 10e9)


def _caps(config: Config) -> list[int] | None:
    return _by_stage("memory", config.memory, config)


def _by_stage(key: str, value: Any, config: Config) -> list[Any] | None:
    if not isinstance(value, list):
        return None if value is None else [value] * config.pipeline_stages
    if len(value) != config.stages:
        raise ConfigError(f"{key} has {len(value)} entries, but there are {config.stages} stages. Give one for each.")
    return [min(value)] if config.alg == "ddp" else value


def _baseline(device: torch.device) -> int:
    return -(-memory_in_use(device) // _BASELINE_STEP) * _BASELINE_STEP + _OVERHEAD[device.type]


def _recipe(job: Job) -> Any:
    """All that costs depend on, besides the device and the shape."""
    config, sample = job.config, job.task.dummy_batch(BatchShape(1, 2, 1), padded=False)
    forms = [getattr(each, "shape", None) for each in sample.inputs.values()]
    return (
        job.model.identity,
        list(job.graph.weights.items()),
        [unit.name for unit in job.graph.units],
        config.task,
        config.data.pack,
        config.optimizer.name,
        job.dtype,
        job.train.is_ragged,
        forms,
    )
