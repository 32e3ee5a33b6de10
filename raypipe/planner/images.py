"""What images change in the costs. A vision tower's work follows their tokens, and not those of the rows."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from raypipe.data.batching import BatchShape
from raypipe.engine.job import Job
from raypipe.planner.costs import DeviceTimings, OpCounts, UnitCounts
from raypipe.schedules.plan import PassCosts
from raypipe.tasks.builtin.image_text_to_text import ImageTextTask

Cost = TypeVar("Cost")


def make_measurable(job: Job, shape: BatchShape) -> BatchShape:
    """Return the shape of the dummy micro-batch that stands for `shape`. It runs the tower, if there is one."""
    return job.task.dummies.complete_shape(shape) if isinstance(job.task, ImageTextTask) else shape


def compute_tower_factor(image_tokens: float, measured: BatchShape) -> float:
    """Return the factor that takes the tower's costs on the `measured` shape to those of `image_tokens`."""
    return image_tokens / measured.image_tokens if measured.images else 1.0


def scale_tower_work(job: Job, counts: Sequence[UnitCounts], factor: float) -> list[UnitCounts]:
    """Return `counts` with the work and the outputs of the tower multiplied by `factor`."""

    def scale(unit: UnitCounts) -> UnitCounts:
        passes = [OpCounts._make(round(count * factor) for count in work) for work in unit.passes]
        return unit.scale_memory(factor, factor)._replace(passes=passes)

    return _map_tower(job, counts, scale)


def scale_tower_timings(job: Job, timings: DeviceTimings, factor: float) -> DeviceTimings:
    """Return `timings` with those of the tower multiplied by `factor`."""
    units = _map_tower(job, timings.units, lambda unit: PassCosts._make(seconds * factor for seconds in unit))
    return timings._replace(units=units)


def take_tower(job: Job, counts: Sequence[UnitCounts], tower_counts: Sequence[UnitCounts]) -> list[UnitCounts]:
    """Return `counts` with the tower's entries from `tower_counts`."""
    entries = zip(job.graph.units, counts, tower_counts, strict=True)
    return [tower if unit.needs_images else other for unit, other, tower in entries]


def _map_tower(job: Job, costs: Sequence[Cost], change: Callable[[Cost], Cost]) -> list[Cost]:
    return [change(cost) if unit.needs_images else cost for unit, cost in zip(job.graph.units, costs, strict=True)]
