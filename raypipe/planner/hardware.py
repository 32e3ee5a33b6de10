"""The devices that a plan is for: those of a running pipeline, which are measured, or those that a config describes."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol

import torch

from raypipe.config import ResolvedConfig
from raypipe.data.batching import BatchShape
from raypipe.engine.devices import LinkSpeed
from raypipe.engine.job import Job
from raypipe.engine.memory import memory_in_use
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import ConfigError
from raypipe.io.cache import cached_json
from raypipe.models.weight_specs import has_narrow_weights
from raypipe.planner.costs import NOMINAL_SPEEDS, DeviceTimings, UnitCounts
from raypipe.planner.measure import measure_counts
from raypipe.planner.profiler import SamplePadding
from raypipe.planner.timing import measure_matrix_speed, measure_timings
from raypipe.schedules.plan import PassCosts

_MEASUREMENT_VERSION = 3  # raise it when a change of the code changes the counts or the timings that are cached
_UNLIMITED_BYTES = 1 << 60
_MAX_MEASURED_TOKENS = 4096  # larger micro-batches are extrapolated, so that measuring fits wherever training does
_BASELINE_ROUNDING_BYTES = 16 << 20
# What training adds to an idle process besides the model: the kernels' code and scratch space, and messages in transit.
_TRAINING_OVERHEAD_BYTES = {"cpu": 176 << 20, "cuda": 64 << 20}
_CPU_CONVERSION_BYTES = 64 << 20  # peft and bitsandbytes, and the tiles in which weights are converted
_NCCL_BYTES_PER_LINK = 96 << 20  # an allowance: a communicator has about 10 MiB of buffers for each of its channels
_DESCRIBED_LATENCY_SECONDS = 5e-5
_DEFAULT_LINK_BYTES_PER_SECOND = 10e9
_FAST_LINK_BYTES_PER_SECOND = 3e8


class Hardware(Protocol):
    """What the planner needs to know about the devices of a replica."""

    memory: list[int]
    """The bytes that each stage may use."""
    baseline_bytes: list[int]
    """The bytes that each stage uses before any weight is loaded."""
    bytes_per_link: int
    """The bytes of a stage's `memory` that each of its links takes."""

    def limit_rows(self, shape: BatchShape) -> BatchShape:
        """Return `shape` with no more rows than `count_units` and `time_units` can take."""

    def count_units(self, shape: BatchShape) -> list[UnitCounts]:
        """Return the work and the memory of each unit on a micro-batch of this shape."""

    def time_units(self, shape: BatchShape) -> list[DeviceTimings]:
        """Return the timings of a micro-batch of this shape on each stage's device."""

    def link_speed(self, first: int, second: int) -> LinkSpeed:
        """Return the speed of the link between two workers."""

    def matrix_speeds(self) -> list[float]:
        """Return the floating-point operations a second of each worker's device, in the job's precision."""


class MeasuredHardware:
    """The `Hardware` of a running pipeline. Each type of device and of link is measured once, and then cached."""

    def __init__(self, job: Job, pipeline: Pipeline) -> None:
        config = job.config
        stages = config.pipeline_stages
        self.job = job
        self.pipeline = pipeline
        self.devices = pipeline.devices[: config.workers]
        self._workers_by_stage = [range(stage, config.workers, stages) for stage in range(stages)]
        self._links: dict[bool, LinkSpeed] = {}  # by whether both ends are on one node

        self.memory = _expand_per_stage("memory", config.memory, config) or self._find_device_memory()
        self.bytes_per_link = 0
        if config.transport == "nccl" and config.memory is None:  # that setting is a limit on tensors alone
            self.bytes_per_link = _NCCL_BYTES_PER_LINK
        self.baseline_bytes = []
        for workers in self._workers_by_stage:
            baseline_bytes = self._measure(workers[0], ("baseline", _TRAINING_OVERHEAD_BYTES), _measure_baseline)
            if config.device == "cpu" and (config.lora or has_narrow_weights(job.graph.weights)):
                baseline_bytes += _CPU_CONVERSION_BYTES
            self.baseline_bytes.append(baseline_bytes)

    def limit_rows(self, shape: BatchShape) -> BatchShape:
        """Return `shape` with few enough rows to measure on the device."""
        max_rows = _MAX_MEASURED_TOKENS // shape.length
        return shape._replace(rows=max(1, min(shape.rows, max_rows)))

    def count_units(self, shape: BatchShape) -> list[UnitCounts]:
        """Count each unit's work and memory on the first worker's device."""
        key = ("counts", _make_job_key(self.job), shape)
        units = self._measure(0, key, partial(measure_counts, self.job, shape))
        return [UnitCounts.from_json(fields) for fields in units]

    def time_units(self, shape: BatchShape) -> list[DeviceTimings]:
        """Time each unit for each stage. Of a stage's replicas, the one with the slowest device counts."""
        key = ("timings", _make_job_key(self.job), shape)
        timings_by_stage = []
        for workers in self._workers_by_stage:
            replica_timings = []
            for worker in workers:
                units, update_seconds = self._measure(worker, key, partial(measure_timings, self.job, shape))
                replica_timings.append(DeviceTimings([PassCosts._make(unit) for unit in units], update_seconds))
            timings_by_stage.append(max(replica_timings, key=lambda timings: sum(map(sum, timings.units))))
        return timings_by_stage

    def link_speed(self, first: int, second: int) -> LinkSpeed:
        """Return the speed between two workers. One measurement serves within a node, and one between nodes."""
        same_node = self.devices[first].node == self.devices[second].node
        if same_node not in self._links:
            transport = self.job.config.transport
            key = ("link", transport, same_node, self.devices[first].description)
            measure = cache(partial(self.pipeline.time_link, transport, first, second))
            # A network may differ from run to run. The cache only keeps its noise from changing the plan.
            speed_class = None if same_node and transport == "nccl" else _classify_link(measure(), same_node)
            self._links[same_node] = LinkSpeed._make(cached_json((*key, speed_class), measure))
        return self._links[same_node]

    def matrix_speeds(self) -> list[float]:
        """Time large products on each worker's device."""
        key = ("matrix speed", _MEASUREMENT_VERSION, self.job.dtype)
        measure = partial(measure_matrix_speed, self.job.dtype)
        return [self._measure(worker, key, measure) for worker in range(len(self.devices))]

    def _find_device_memory(self) -> list[int]:
        """Return, for each stage, the memory of the smallest device among its replicas."""
        memory = []
        for workers in self._workers_by_stage:
            memory.append(min(self.devices[worker].memory for worker in workers))
        return memory

    def _measure(self, worker: int, key: Any, measure: Callable[[torch.device], Any]) -> Any:
        """Return `measure(device)` as JSON values. It runs on `worker`, unless it is cached for that type of device."""
        return cached_json((key, self.devices[worker].description), partial(self.pipeline.on_device, worker, measure))


class DescribedHardware:
    """`Hardware` that is not at hand. Its timings are counted work, at the speeds in the `hardware` settings."""

    def __init__(self, job: Job) -> None:
        config = job.config
        stages = config.pipeline_stages
        self.job = job

        nominal = NOMINAL_SPEEDS[config.device]
        default_tflops = [nominal.flops_per_second / 1e12] * stages
        stage_tflops = _expand_per_stage("hardware.tflops", config.hardware.tflops, config) or default_tflops
        self.speeds = [nominal._replace(flops_per_second=tflops * 1e12) for tflops in stage_tflops]
        self.memory = _expand_per_stage("memory", config.memory, config) or [_UNLIMITED_BYTES] * stages
        self.baseline_bytes = [0] * stages
        self.bytes_per_link = 0

    @staticmethod
    def like(job: Job, other: Hardware) -> "DescribedHardware":
        """Return the devices of `other`, or if the job has another number of stages, that many like its smallest."""
        hardware = DescribedHardware(job)
        stages = job.config.pipeline_stages
        is_same = stages == len(other.memory)
        hardware.memory = other.memory if is_same else [min(other.memory)] * stages
        hardware.baseline_bytes = other.baseline_bytes if is_same else [max(other.baseline_bytes)] * stages
        hardware.bytes_per_link = other.bytes_per_link
        return hardware

    def limit_rows(self, shape: BatchShape) -> BatchShape:
        """Return `shape` as it is, since counting holds no large tensor."""
        return shape

    def count_units(self, shape: BatchShape) -> list[UnitCounts]:
        """Count each unit's work and memory in this process."""
        key = ("described", self.job.config.device, _make_job_key(self.job), shape, torch.__version__)
        units = cached_json(key, partial(measure_counts, self.job, shape, torch.device("cpu")))
        return [UnitCounts.from_json(fields) for fields in units]

    def time_units(self, shape: BatchShape) -> list[DeviceTimings]:
        """Estimate each stage's timings from the counts."""
        counts = self.count_units(shape)
        return [speed.estimate_timings(counts) for speed in self.speeds]

    def link_speed(self, first: int, second: int) -> LinkSpeed:
        """Return the speed in `hardware.link`, which holds between any two workers."""
        bytes_per_second = self.job.config.hardware.link or _DEFAULT_LINK_BYTES_PER_SECOND
        return LinkSpeed(_DESCRIBED_LATENCY_SECONDS, bytes_per_second)

    def matrix_speeds(self) -> list[float]:
        """Return the speeds in `hardware.tflops`."""
        return [speed.flops_per_second for speed in self.speeds] * (self.job.config.workers // len(self.speeds))


def _classify_link(speed: LinkSpeed, same_node: bool) -> int:
    """Return a number that is the same for links within about a factor of three, and for all fast ones in a node."""
    limit = _FAST_LINK_BYTES_PER_SECOND if same_node else math.inf
    return round(2 * math.log10(min(speed.bytes_per_second, limit)))


def _expand_per_stage(key: str, value: Any, config: ResolvedConfig) -> list[Any] | None:
    """Return a setting that is one value or a list as a list with a value for each stage, or None if it is not set."""
    if value is None:
        return None
    if not isinstance(value, list):
        return [value] * config.pipeline_stages
    if len(value) != config.stages:
        raise ConfigError(f"{key} has {len(value)} entries, but there are {config.stages} stages. Give one for each.")
    if config.alg == "ddp":  # every device holds the whole model, so the weakest one decides
        return [min(value)]
    return value


def _measure_baseline(device: torch.device) -> int:
    """Return the bytes that this process will use on `device` in training, besides the model."""
    idle_bytes = math.ceil(memory_in_use(device) / _BASELINE_ROUNDING_BYTES) * _BASELINE_ROUNDING_BYTES
    return idle_bytes + _TRAINING_OVERHEAD_BYTES[device.type]


def _make_job_key(job: Job) -> tuple[Any, ...]:
    """Return a cache key of everything that the costs depend on, besides the device and the micro-batch's shape."""
    config = job.config
    batch = job.task.dummy_batch(BatchShape(rows=1, length=2, targets=1), padded=False)
    input_shapes = [getattr(value, "shape", None) for value in batch.inputs.values()]
    return (
        _MEASUREMENT_VERSION,
        job.model.identity,
        list(job.graph.weights.items()),
        [unit.name for unit in job.graph.units],
        config.task,
        config.data.pack,
        config.optimizer.name,
        job.dtype,
        bool(job.auto_packed_width),
        SamplePadding.of(job),
        input_shapes,
        config.data.processor,
    )
