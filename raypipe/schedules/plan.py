"""The plan of a run: the segments of the model, the stage that holds each, and the schedule.

A plan is saved as plan.json, whose keys are the field names of the dataclasses in this file.
"""

from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

PLAN_FORMAT = 1


class PassCosts(NamedTuple):
    """The cost of a forward pass, and of the two halves of its backward pass."""

    forward: float = 1.0
    input_grads: float = 1.0
    """The half of the backward pass that computes the gradients of the inputs."""
    weight_grads: float = 1.0
    """The half of the backward pass that computes the gradients of the weights."""


EQUAL_COSTS = PassCosts()


@dataclass(frozen=True)
class Segment:
    """The units `first` to `end - 1` of the model, on one stage."""

    first: int
    end: int
    begins_at: str
    """The name of its first unit, as it would appear in the `cuts` setting."""
    stage: int
    sources: tuple[int, ...]
    """The earlier segments that send to this one: the one before it, and any whose activations skip ahead."""
    work: PassCosts = EQUAL_COSTS
    """The relative cost of its passes. It decides their order, so it is counted if that order could change a bit."""
    recompute: bool = False
    """Whether all of its blocks are recomputed."""
    recomputed_blocks: tuple[str, ...] = ()
    """The blocks that keep only their inputs, and run again in the backward pass."""
    nested: bool = False
    """Whether it keeps not even those, but only its own inputs, and repeats its whole forward pass to get them."""


@dataclass(frozen=True)
class Tie:
    """Tied parameters of which several stages hold a copy."""

    stages: tuple[int, ...]
    parameters: tuple[str, ...]

    @property
    def owner(self) -> int:
        """The stage that sums the gradients, counts them in the norm, and saves the weights."""
        return self.stages[0]

    @property
    def other_stages(self) -> tuple[int, ...]:
        """The stages that hold a copy without owning it."""
        return self.stages[1:]


@dataclass(frozen=True)
class StageForecast:
    """What the planner predicts for one stage."""

    parameters: int
    """The number of elements in the weights that the stage holds."""
    memory: int
    """The peak in bytes, counted as `peak_memory` in stages.parquet is."""
    idle: float
    """The fraction of a step that the stage spends waiting."""
    link_memory: int = 0
    """The bytes that are set aside for NCCL's buffers, which `memory` does not count."""
    weight_memory: int = 0
    """The part of `memory` that is weights, with any copies that an asynchronous algorithm holds."""
    gradient_memory: int = 0
    optimizer_memory: int = 0
    activation_memory: int = 0
    """The part of `memory` that comes and goes within a step. What is left is the process or the GPU's libraries."""


@dataclass(frozen=True)
class Plan:
    """How a model is cut, placed and scheduled, and what a step is then predicted to cost."""

    segments: tuple[Segment, ...]
    """The segments, in the order in which the model runs them."""
    schedule: str
    """A key of `SCHEDULES`, or `ASYNC_SCHEDULE`."""
    agg: int
    """The number of micro-batches that each replica runs in a step."""
    ties: tuple[Tie, ...] = ()
    replicas: int = 1
    forecast: tuple[StageForecast, ...] = ()
    """The predictions for each stage."""
    step_seconds: float = 0.0
    """The predicted duration of a step."""
    chart: tuple[str, ...] = ()
    """The predicted step, drawn with a line of text for each stage."""
    host_weights: tuple[str, ...] = ()
    """The frozen embeddings that stay in host memory."""
    flops_per_token: float = 0.0
    """The operations of the matrix products for one token of a typical row, without any that are recomputed."""
    matrix_flops_per_second: float = 0.0
    """The speed of large matrix products in the run's precision, summed over all workers' devices."""

    @property
    def stages(self) -> int:
        """The number of stages in one replica."""
        return max(self.placement) + 1

    @property
    def placement(self) -> list[int]:
        """The stage of each segment."""
        return [segment.stage for segment in self.segments]

    @property
    def cuts(self) -> list[str]:
        """The names of the units at which segments 1, 2, ... begin."""
        return [segment.begins_at for segment in self.segments[1:]]

    @property
    def workers(self) -> int:
        """The number of workers. Worker i runs stage `i % stages` of replica `i // stages`."""
        return self.stages * self.replicas

    @property
    def recomputed(self) -> list[int]:
        """The indices of the segments that recompute all of their blocks."""
        return [index for index, segment in enumerate(self.segments) if segment.recompute]

    @property
    def recompute_setting(self) -> bool | Literal["nested"] | list[int | str]:
        """The value of `recompute` that asks for this plan's recomputation."""
        if len(self.recomputed) == len(self.segments):
            is_nested = all(segment.nested for segment in self.segments[:-1] or self.segments)
            return "nested" if is_nested else True
        entries: list[int | str] = []
        for index, segment in enumerate(self.segments):
            entries += [index] if segment.recompute else segment.recomputed_blocks
        return list(dict.fromkeys(entries)) or False

    def depth(self, segment: int) -> int:
        """Return the number of segments after `segment`."""
        return len(self.segments) - 1 - segment

    def segments_on(self, stage: int) -> list[int]:
        """Return the indices of the segments that `stage` holds."""
        return [index for index, segment in enumerate(self.segments) if segment.stage == stage]

    def targets(self, source: int) -> list[int]:
        """Return the indices of the later segments to which segment `source` sends activations."""
        return [index for index, segment in enumerate(self.segments) if source in segment.sources]

    def to_json(self) -> dict[str, Any]:
        """Return the content of plan.json."""
        summary = {"format": PLAN_FORMAT, "stages": self.stages, "cuts": self.cuts, "placement": self.placement}
        return summary | asdict(self)
