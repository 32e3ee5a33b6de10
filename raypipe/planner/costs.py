"""What each unit costs."""

from typing import Any, NamedTuple

from raypipe.schedules.plan import PassCosts


class Effort(NamedTuple):
    flops: int
    traffic: int
    """Bytes read and written."""
    operations: int


class UnitCount(NamedTuple):
    """Counted, so it is the same every time. Sizes are in bytes."""

    efforts: list[Effort]
    """Of the forward pass, and of the two halves of the backward pass."""
    kept: int
    """From the forward pass to a whole backward pass."""
    kept_split: int
    """From the forward pass to a split backward pass."""
    deferred: int
    """From that to its weight gradients."""
    scratch: int
    """Held only while it runs."""
    outputs: list[int]
    """At each position of its output."""


class Timings(NamedTuple):
    """Seconds on one device."""

    units: list[PassCosts]
    update: float
    """For each trained number: the gradient norm and the optimizer's step."""


class Speed(NamedTuple):
    """A device in three figures."""

    flops: float
    bytes_per_second: float
    operation_seconds: float

    def timings(self, counts: list[UnitCount]) -> Timings:
        def seconds(effort: Effort) -> float:
            busy = effort.flops / self.flops + effort.traffic / self.bytes_per_second
            return busy + effort.operations * self.operation_seconds

        return Timings([PassCosts(*map(seconds, count.efforts)) for count in counts], 32 / self.bytes_per_second)


NOMINAL = {"cpu": Speed(1.2e11, 1.5e10, 5e-6), "cuda": Speed(13e12, 6e11, 4e-6)}
"""One core, and an 11 GiB card of 2018."""


def as_counts(plain: Any) -> list[UnitCount]:
    return [UnitCount([Effort(*each) for each in efforts], *sizes) for efforts, *sizes in plain]
