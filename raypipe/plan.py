"""A plan: the segments of a model, the stage that holds each, and the schedule. Saved as plan.json."""

from dataclasses import asdict, dataclass
from typing import Any

PLAN_FORMAT = 1


@dataclass(frozen=True)
class Segment:
    """The units `first` to `end - 1` of the model, on one stage."""

    first: int
    end: int
    begins_at: str
    stage: int
    sources: tuple[int, ...]
    """The earlier segments that send to this one: the one before it, and any whose values skip ahead."""
    work: float = 1.0
    """Relative arithmetic. It is counted, not timed, because it decides the order in which gradients add up."""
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
    """Peak bytes of tensors."""
    idle: float
    """The share of a step spent waiting."""


@dataclass(frozen=True)
class Plan:
    segments: tuple[Segment, ...]
    schedule: str
    agg: int
    ties: tuple[Tie, ...] = ()
    forecast: tuple[StageForecast, ...] = ()
    step_seconds: float = 0.0

    @property
    def stages(self) -> int:
        return max(self.placement) + 1

    @property
    def placement(self) -> list[int]:
        return [segment.stage for segment in self.segments]

    @property
    def cuts(self) -> list[str]:
        return [segment.begins_at for segment in self.segments[1:]]

    def segments_on(self, stage: int) -> list[int]:
        return [index for index, segment in enumerate(self.segments) if segment.stage == stage]

    def targets(self, source: int) -> list[int]:
        """The later segments that `source` sends to."""
        return [index for index, segment in enumerate(self.segments) if source in segment.sources]

    def to_json(self) -> dict[str, Any]:
        summary = {"format": PLAN_FORMAT, "stages": self.stages, "cuts": self.cuts, "placement": self.placement}
        return summary | asdict(self)
