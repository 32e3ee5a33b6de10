"""A plan: the segments of a model, the stage that holds each, and the schedule. Saved as plan.json."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

PLAN_FORMAT = 1


class PassCosts(NamedTuple):
    """The cost of a forward pass, and of the two halves of its backward pass."""

    forward: float = 1.0
    inputs: float = 1.0
    weights: float = 1.0


EQUAL_COSTS = PassCosts()


@dataclass(frozen=True)
class Segment:
    """The units `first` to `end - 1` of the model, on one stage."""

    first: int
    end: int
    begins_at: str
    stage: int
    sources: tuple[int, ...]
    """The earlier segments that send to this one: the one before it, and any whose values skip ahead."""
    work: PassCosts = EQUAL_COSTS
    """Relative. It is counted, not timed, because it decides the order in which gradients add up."""
    recompute: bool = False


@dataclass(frozen=True)
class Tie:
    """Parameters of which several stages hold a copy. The first of the stages sums their gradients."""

    stages: tuple[int, ...]
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class StageForecast:
    parameters: int
    memory: int
    """Peak bytes, counted as `peak_memory` in stages.parquet is."""
    idle: float
    """The share of a step spent waiting."""


@dataclass(frozen=True)
class Plan:
    segments: tuple[Segment, ...]
    schedule: str
    agg: int
    ties: tuple[Tie, ...] = ()
    replicas: int = 1
    forecast: tuple[StageForecast, ...] = ()
    step_seconds: float = 0.0
    chart: tuple[str, ...] = ()
    """The predicted step, drawn with a line for each stage."""

    @property
    def stages(self) -> int:
        return max(self.placement) + 1

    @property
    def placement(self) -> list[int]:
        return [segment.stage for segment in self.segments]

    @property
    def cuts(self) -> list[str]:
        return [segment.begins_at for segment in self.segments[1:]]

    @property
    def workers(self) -> int:
        """Worker i runs stage i mod `stages` of replica i // `stages`."""
        return self.stages * self.replicas

    @property
    def recomputed(self) -> list[int]:
        return [index for index, segment in enumerate(self.segments) if segment.recompute]

    def depth(self, segment: int) -> int:
        """The number of segments after it."""
        return len(self.segments) - 1 - segment

    def segments_on(self, stage: int) -> list[int]:
        return [index for index, segment in enumerate(self.segments) if segment.stage == stage]

    def targets(self, source: int) -> list[int]:
        """The later segments that `source` sends to."""
        return [index for index, segment in enumerate(self.segments) if source in segment.sources]

    def to_json(self) -> dict[str, Any]:
        summary = {"format": PLAN_FORMAT, "stages": self.stages, "cuts": self.cuts, "placement": self.placement}
        return summary | asdict(self)
