"""What each unit costs, and the `CostModel` that holds all costs of a job on its hardware."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from raypipe.engine.devices import LinkSpeed
from raypipe.engine.job import Job
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.planner.layout import Layout
from raypipe.schedules.plan import PassCosts, Plan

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
    """The bytes held only while the unit runs."""
    output_bytes: list[int]
    """The size of each leaf of the unit's output."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> "UnitCounts":
        """Rebuild the counts from the nested lists that the cache returns."""
        counts = cls._make(fields)
        return counts._replace(passes=[OpCounts._make(values) for values in counts.passes])

    @property
    def split_scratch_bytes(self) -> int:
        """`scratch_bytes` before a split backward pass, for which a head keeps the logits that it otherwise frees."""
        return max(0, self.scratch_bytes - max(0, self.split_saved_bytes - self.saved_bytes))

    def output_bytes_at(self, position: int) -> int:
        """Return the size of one leaf of the output, or 0 if the output has no leaf at `position`."""
        if position >= len(self.output_bytes):
            return 0
        return self.output_bytes[position]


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
    rows than they have, so each comes with a scale.
    """

    job: Job
    agg: int
    typical_counts: list[UnitCounts]
    """The counts of each unit on a typical micro-batch."""
    typical_scale: float
    """The factor for `typical_counts` and `timings` that makes up for the rows that were not measured."""
    largest_counts: list[UnitCounts]
    """The counts of each unit on the largest micro-batch."""
    largest_scale: float
    """The factor for `largest_counts` that makes up for the rows that were not measured, and for fragmentation."""
    unit_work: list[PassCosts]
    """The relative cost of each unit, for `Segment.work`. It is counted, never timed."""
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

    @property
    def stages(self) -> int:
        """The number of stages in one replica."""
        return len(self.memory)

    @property
    def replicas(self) -> int:
        """The number of copies of the pipeline. Under `alg=ddp`, every worker is one."""
        return self.job.config.workers // self.stages

    @cached_property
    def resident_bytes(self) -> dict[str, int]:
        """The bytes of each weight, together with its gradient and its optimizer state, by name."""
        optimizer = self.job.config.optimizer
        sizes = {}
        for name, weight in self.job.graph.weights.items():
            elements = weight.numel
            if weight.trained:
                elements += weight.numel + OPTIMIZERS[optimizer.name].state_size(optimizer, weight.shape)
            sizes[name] = elements * weight.dtype.itemsize
        return sizes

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

    def make_plan(self, schedule: str, layout: Layout, recomputed: Container[int]) -> Plan:
        """Return the plan, as yet without a forecast, in which the segments in `recomputed` recompute."""
        graph = self.job.graph
        segments = []
        for index, segment in enumerate(graph.build_segments(layout.cuts, layout.placement)):
            work = sum_pass_costs(self.unit_work[segment.first : segment.end])
            segments.append(replace(segment, work=work, recompute=index in recomputed))
        return Plan(tuple(segments), schedule, self.agg, graph.find_ties(segments), self.replicas)


def sum_pass_costs(costs: Sequence[PassCosts]) -> PassCosts:
    """Add up the costs of several units, pass by pass."""
    forward, inputs, weights = zip(*costs, strict=True)
    return PassCosts(sum(forward), sum(inputs), sum(weights))
