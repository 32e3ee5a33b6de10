"""What each unit costs, and the `CostModel` that holds all costs of a job on its hardware."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from raypipe.data.batching import BatchShape
from raypipe.engine.devices import LinkSpeed
from raypipe.engine.job import Job
from raypipe.models.weight_specs import DTYPES, with_host_weights
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.partition.graph import ActivationKey, WeightSpec
from raypipe.planner.kv_cache import CacheSizes
from raypipe.planner.layout import Layout
from raypipe.schedules.plan import PassCosts, Plan, Segment

FP32_BYTES = 4
PASS_OVERHEAD_SECONDS = 5e-4
"""The time that Python takes to enter the model, once for each forward pass of a segment."""
SKIPPED_UNIT_SECONDS = 5e-5
"""The time that Python takes to skip one of the units before a segment."""

_UPDATE_BYTES_PER_PARAMETER = 32  # the memory traffic of an optimizer step


class OpCounts(NamedTuple):
    """The work of one pass, summed over the operators that it runs."""

    flops: int
    bytes_accessed: int
    """The bytes that are read and written."""
    operators: int
    """The number of operator calls."""


class UnitCounts(NamedTuple):
    """The work and the memory of one unit on one micro-batch. They are counted, so they are the same every time.

    The cache stores this as a JSON list, so the order of the fields is part of its format.
    """

    passes: list[OpCounts]
    """The work of the forward pass, and of the two halves of the backward pass."""
    saved_bytes: int
    """The bytes held from the forward pass until a backward pass that is not split."""
    split_saved_bytes: int
    """The bytes held from the forward pass until a split backward pass."""
    deferred_bytes: int
    """The bytes held from a split backward pass until its weight gradients are computed."""
    scratch_bytes: int
    """The bytes held only while the unit runs, beyond `saved_bytes`."""
    split_scratch_bytes: int
    """The same with a split backward pass, beyond `split_saved_bytes`."""
    output_bytes: list[int]
    """The size of each leaf of the unit's output."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> "UnitCounts":
        """Rebuild the counts from the nested lists that the cache returns."""
        counts = cls._make(fields)
        return counts._replace(passes=[OpCounts._make(values) for values in counts.passes])

    def scale_memory(self, factor: float, scratch_factor: float) -> "UnitCounts":
        """Return these counts with the scratch multiplied by `scratch_factor`, and all other bytes by `factor`."""
        return self._replace(
            saved_bytes=round(self.saved_bytes * factor),
            split_saved_bytes=round(self.split_saved_bytes * factor),
            deferred_bytes=round(self.deferred_bytes * factor),
            scratch_bytes=round(self.scratch_bytes * scratch_factor),
            split_scratch_bytes=round(self.split_scratch_bytes * scratch_factor),
            output_bytes=[round(size * factor) for size in self.output_bytes],
        )

    def output_bytes_at(self, position: int) -> int:
        """Return the size of one leaf of the output, or 0 if the output has no leaf at `position`."""
        if position >= len(self.output_bytes):
            return 0
        return self.output_bytes[position]


class WeightBytes(NamedTuple):
    """The memory that weights take on their device throughout a run."""

    weights: int
    gradients: int
    optimizer_state: int


def count_weight_bytes(job: Job, weight: WeightSpec) -> WeightBytes:
    """Return the memory of one of a job's weights."""
    if not weight.trained:
        return WeightBytes(weight.nbytes, 0, 0)
    optimizer = job.config.optimizer
    state_bytes = OPTIMIZERS[optimizer.name].count_state_bytes(optimizer, weight.shape)
    return WeightBytes(weight.nbytes, weight.nbytes, state_bytes)


class DeviceTimings(NamedTuple):
    """How long a model's work takes on one device."""

    units: list[PassCosts]
    """The seconds of each unit's passes."""
    update_seconds: float
    """The seconds that the gradient norm and the optimizer step take for each trained parameter."""


class DeviceSpeed(NamedTuple):
    """A description of a device, from which timings can be estimated without the device."""

    flops_per_second: float
    bytes_per_second: float
    seconds_per_operator: float

    def estimate_timings(self, counts: list[UnitCounts]) -> DeviceTimings:
        """Return how long units with these counts would take on the device."""
        units = [PassCosts._make(map(self._estimate_seconds, unit.passes)) for unit in counts]
        return DeviceTimings(units, update_seconds=_UPDATE_BYTES_PER_PARAMETER / self.bytes_per_second)

    def _estimate_seconds(self, work: OpCounts) -> float:
        busy_seconds = work.flops / self.flops_per_second + work.bytes_accessed / self.bytes_per_second
        return busy_seconds + work.operators * self.seconds_per_operator


NOMINAL_SPEEDS = {
    "cpu": DeviceSpeed(flops_per_second=1.2e11, bytes_per_second=1.5e10, seconds_per_operator=5e-6),
    "cuda": DeviceSpeed(flops_per_second=13e12, bytes_per_second=6e11, seconds_per_operator=4e-6),
}
"""The speeds that are assumed where nothing is timed: one CPU core, and an 11 GiB card of 2018."""


@dataclass(frozen=True)
class CostModel:
    """Everything that a forecast needs besides the layout and the schedule.

    Times are predicted for a typical micro-batch, and memory for the largest. Both may have been measured on fewer
    rows than they have, and scaled up.
    """

    job: Job
    agg: int
    typical_shape: BatchShape
    largest_shape: BatchShape
    typical_counts: list[UnitCounts]
    """The counts of each unit on a typical micro-batch."""
    typical_scale: float
    """The factor for `typical_counts` and `timings` that makes up for the rows that were not measured."""
    largest_counts: list[UnitCounts]
    """The counts of each unit on the largest micro-batch, with an allowance for fragmentation."""
    unit_work: list[PassCosts]
    """The relative cost of each unit, as it is counted. It is for `Segment.work` where no timing may have a say."""
    timings: list[DeviceTimings]
    """The timings on each stage's device."""
    memory: list[int]
    """The bytes that each stage may use."""
    baseline_bytes: list[int]
    """The bytes that each stage uses before any weight is loaded."""
    bytes_per_link: int
    """The bytes of a stage's `memory` that each of its links takes."""
    link_speed: Callable[[int, int], LinkSpeed]
    """Returns the speed of the link between two workers."""
    sampled_step_sizes: tuple[tuple[float, ...], ...]
    """For some real steps, the size of each micro-batch on one replica, relative to a typical one."""
    host_weights: tuple[str, ...] = ()
    """The weights that stay in host memory."""
    tower_scale: float = 1.0
    """The factor in a vision tower's `typical_counts` and `timings` that makes up for the images that were measured."""

    @cached_property
    def micro_batch_sizes(self) -> tuple[float, ...]:
        """The mean size of each of a step's micro-batches."""
        return tuple(map(fmean, zip(*self.sampled_step_sizes, strict=True)))

    @property
    def stages(self) -> int:
        """The number of stages in one replica."""
        return len(self.memory)

    @property
    def replicas(self) -> int:
        """The number of copies of the pipeline. Under `alg=ddp`, every worker is one."""
        return self.job.config.workers // self.stages

    @cached_property
    def block_names(self) -> list[str]:
        """The `block_name` of each unit."""
        return [unit.block_name for unit in self.job.graph.units]

    @property
    def bytes_per_gradient(self) -> int:
        """The size of one element of a trained matrix's gradient."""
        return DTYPES[self.job.config.weight_precision].itemsize

    @cached_property
    def cache_sizes(self) -> CacheSizes:
        """The memory of the key-value caches, if the job generates."""
        return CacheSizes(self.job, self.agg * self.replicas)

    @cached_property
    def weight_bytes(self) -> dict[str, WeightBytes]:
        """The memory of each weight, by name."""
        weights = with_host_weights(self.job.graph.weights, self.host_weights)
        return {name: count_weight_bytes(self.job, weight) for name, weight in weights.items()}

    @cached_property
    def resident_bytes(self) -> dict[str, int]:
        """The bytes of each weight, together with its gradient and its optimizer state, by name."""
        return {name: sum(sizes) for name, sizes in self.weight_bytes.items()}

    @property
    def weights_fit(self) -> bool:
        """Whether all stages together have room for the weights, their gradients and the optimizer state."""
        return sum(self.resident_bytes.values()) <= sum(self.memory)

    def sum_resident_bytes(self, names: Iterable[str]) -> int:
        """Return the bytes of the named weights, together with their gradients and their optimizer state."""
        return sum(self.resident_bytes[name] for name in names)

    def count_trained(self, names: Iterable[str]) -> int:
        """Return the number of trained parameters in the named weights."""
        weights = self.job.graph.weights
        return sum(weights[name].numel for name in names if weights[name].trained)

    def sum_activation_bytes(self, keys: Iterable[ActivationKey]) -> int:
        """Return the size of these activations in the largest micro-batch."""
        return sum(self.largest_counts[unit].output_bytes_at(position) for unit, position in keys)

    def is_order_sensitive(self, segments: Sequence[Segment]) -> bool:
        """Return whether two segments on a stage share a trained weight. Its sum then follows their passes' order."""
        uses: Counter[tuple[int, str]] = Counter()
        for segment in segments:
            shared = set().union(*self._shared_weights[segment.first : segment.end])
            uses.update((segment.stage, name) for name in shared)
        return any(count > 1 for count in uses.values())

    @cached_property
    def _shared_weights(self) -> list[set[str]]:
        """For each unit, the trained weights that it uses together with another unit, or that the glue uses."""
        graph = self.job.graph
        uses = Counter(name for unit in graph.units for name in unit.parameters)
        shared = {name for name, count in uses.items() if count > 1} | graph.glue_parameters
        shared = {name for name in shared if graph.weights[name].trained}
        return [shared & (unit.parameters | graph.glue_parameters) for unit in graph.units]

    def make_plan(self, schedule: str, layout: Layout) -> Plan:
        """Return the plan for a layout, as yet with no recomputation and no forecast."""
        graph = self.job.graph
        bare_segments = graph.build_segments(layout.cuts, layout.placement)
        is_counted = self.job.config.is_asynchronous or self.is_order_sensitive(bare_segments)
        segments = []
        for segment in bare_segments:
            unit_work = self.unit_work if is_counted else self.timings[segment.stage].units
            segments.append(replace(segment, work=sum_pass_costs(unit_work[segment.first : segment.end])))
        ties = graph.find_ties(segments)
        return Plan(tuple(segments), schedule, self.agg, ties, self.replicas, host_weights=self.host_weights)


def sum_pass_costs(costs: Sequence[PassCosts]) -> PassCosts:
    """Add up the costs of several units, pass by pass."""
    forward, inputs, weights = zip(*costs, strict=True)
    return PassCosts(sum(forward), sum(inputs), sum(weights))
