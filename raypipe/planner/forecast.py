"""What a plan will cost: its step time, and each stage's memory and idle time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from raypipe.engine.job import Job
from raypipe.engine.pipeline import LinkSpeed
from raypipe.engine.replicas import BUCKET_BYTES
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.planner.costs import Timings, UnitCount
from raypipe.planner.staleness import Staleness
from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.build import training_timeline
from raypipe.schedules.plan import PassCosts, Plan, Segment, StageForecast
from raypipe.schedules.program import Instruction, MessageKey, MessageKind, Op
from raypipe.schedules.simulate import Simulation, simulate

# The Python of entering the model, and of skipping one unit.
PASS_SECONDS, SKIP_SECONDS = 5e-4, 5e-5


@dataclass(frozen=True)
class CostModel:
    """All that a forecast needs besides the cuts and the schedule."""

    job: Job
    agg: int
    typical: list[UnitCount]
    pace: float
    """From the micro-batch that was measured to a typical one."""
    largest: list[UnitCount]
    bulk: float
    """From the micro-batch that was counted to the largest."""
    work: list[PassCosts]
    """Counted, never timed."""
    timings: list[Timings]
    memory: list[int]
    baseline: list[int]
    """These three by stage."""
    link: Callable[[int, int], LinkSpeed]

    @property
    def stages(self) -> int:
        return len(self.memory)

    @property
    def replicas(self) -> int:
        return self.job.config.workers // self.stages

    @cached_property
    def resident(self) -> dict[str, int]:
        """The bytes of each weight, with its gradient and its optimizer state."""
        config = self.job.config.optimizer
        state = OPTIMIZERS[config.name].state_size
        return {
            name: each.dtype.itemsize * (each.numel + each.trained * (each.numel + state(config, each.shape)))
            for name, each in self.job.graph.weights.items()
        }

    def trained(self, names: Iterable[str]) -> int:
        weights = self.job.graph.weights
        return sum(weights[name].numel for name in names if weights[name].trained)

    def plan(self, schedule: str, cuts: Sequence[int], placement: Sequence[int], recompute: Iterable[int]) -> Plan:
        graph, recomputed = self.job.graph, set(recompute)
        segments = tuple(
            replace(each, work=_total(self.work[each.first : each.end]), recompute=index in recomputed)
            for index, each in enumerate(graph.segments(cuts, placement))
        )
        return Plan(segments, schedule, self.agg, graph.ties(segments), self.replicas)


def forecast(plan: Plan, setting: CostModel) -> tuple[Plan, Simulation]:
    """`plan` with its predictions filled in."""
    graph, stale = setting.job.graph, Staleness(setting.job, plan) if plan.schedule == ASYNC_SCHEDULE else None
    held = [graph.parameters(plan.segments[index] for index in plan.segments_on(stage)) for stage in range(plan.stages)]
    trained = [setting.trained(names) for names in held]
    costs = [_segment_cost(segment, setting) for segment in plan.segments]
    unit_of = [index for index, segment in enumerate(plan.segments) for _ in range(segment.first, segment.end)]
    crossing: dict[tuple[int, int], float] = {}
    for target, segment in enumerate(plan.segments):
        for unit, position in graph.inputs(segment.first, segment.end):
            size = sum(setting.typical[unit].outputs[position : position + 1]) * setting.pace
            crossing[unit_of[unit], target] = crossing.get((unit_of[unit], target), 0.0) + size

    def tied(*stages: int) -> int:
        return 4 * sum(setting.trained(tie.parameters) for tie in plan.ties if set(stages) <= set(tie.stages))

    def transit(parcel: MessageKey, sender: int, receiver: int) -> float:
        if parcel.micro is not None:
            size = crossing.get((min(parcel.source, parcel.target), max(parcel.source, parcel.target)), 0.0)
        else:
            size = tied(sender, receiver) if parcel.content in (MessageKind.TIED_PART, MessageKind.TIED_SUM) else 0
        return setting.link(sender, receiver).seconds(size)

    def cost(instruction: Instruction) -> _SegmentCost:
        planned = costs[instruction.segment or 0]
        return planned._replace(recompute=True) if stale and stale.recomputes(instruction) else planned

    def seconds(instruction: Instruction) -> float:
        stage = instruction.stage
        updates = stale.updates(instruction) * setting.timings[stage].update if stale else 0.0
        if instruction.micro is not None:
            return cost(instruction).seconds(instruction) + updates
        if stale and instruction.op is Op.WAIT_ALL_REDUCE:
            size = 8 * stale.led[instruction.segment or 0] * (1 - 1 / plan.replicas)
            return setting.link(stage, stage + plan.stages).seconds(size)
        if stale:
            return updates
        if instruction.op is Op.WAIT_ALL_REDUCE:  # a ring, less the part that runs behind the last weight pass
            ring = setting.link(stage, stage + plan.stages).seconds(8 * trained[stage] * (1 - 1 / plan.replicas))
            return max(0.0, ring - costs[plan.segments_on(stage)[0]].times.weights)
        if instruction.op is Op.SUM_TIED_GRADS:  # adding the other stages' parts to its own
            return (
                sum(tied(stage, parcel.source) for parcel in instruction.inputs) / 4 * setting.timings[stage].update / 2
            )
        return trained[stage] * setting.timings[stage].update if instruction.op is Op.STEP else 0.0

    def memory(instruction: Instruction) -> tuple[float, float]:
        if instruction.micro is not None:
            return cost(instruction).memory(instruction)
        if instruction.op is Op.STEP:
            largest = max((setting.trained([name]) for name in held[instruction.stage]), default=0)
            copies = OPTIMIZERS[setting.job.config.optimizer.name].scratch_copies
            return 4 * largest * copies + tied(instruction.stage), 0
        return min(BUCKET_BYTES, 4 * trained[instruction.stage]) if instruction.op is Op.START_ALL_REDUCE else 0, 0

    instructions = stale.instructions() if stale else [timed.instruction for timed in training_timeline(plan)]
    simulation = simulate(instructions, plan.stages, seconds, transit, memory)
    simulation, step_seconds = stale.steady(simulation) if stale else (simulation, simulation.seconds)
    fixed = [setting.baseline[stage] + (stale.extra_bytes(stage) if stale else 0) for stage in range(plan.stages)]
    stages = tuple(
        StageForecast(
            sum(graph.weights[name].numel for name in names),
            round(fixed[stage] + sum(setting.resident[name] for name in names) + simulation.peak_bytes[stage]),
            simulation.idle[stage],
        )
        for stage, names in enumerate(held)
    )
    return replace(plan, forecast=stages, step_seconds=step_seconds), simulation


class _SegmentCost(NamedTuple):
    times: PassCosts
    recompute: bool
    is_last: bool
    inputs: float
    kept: float
    kept_split: float
    deferred: float
    scratch: float
    """In bytes, as in `UnitCount`."""

    def seconds(self, instruction: Instruction) -> float:
        forward, inputs, weights = self.times
        if instruction.op is Op.FORWARD:
            return 0.0 if self.recompute and self.is_last else forward
        if instruction.op is Op.BACKWARD:
            return inputs + (0.0 if instruction.split else weights) + (forward if self.recompute else 0.0)
        return weights

    def memory(self, instruction: Instruction) -> tuple[float, float]:
        kept, deferred = (self.kept_split, self.deferred) if instruction.split else (self.kept, 0.0)
        held = self.inputs + (0.0 if self.recompute else kept)
        if instruction.op is Op.FORWARD:
            return held + self.scratch, held
        if instruction.op is Op.BACKWARD:
            return self.inputs + max(kept, deferred) - held + self.scratch, deferred - held
        return 0.0, -self.deferred


def _segment_cost(segment: Segment, setting: CostModel) -> _SegmentCost:
    graph, span = setting.job.graph, slice(segment.first, segment.end)
    forward, inputs, weights = (each * setting.pace for each in _total(setting.timings[segment.stage].units[span]))
    counts = setting.largest[span]
    received = sum(
        sum(setting.largest[unit].outputs[at : at + 1]) for unit, at in graph.inputs(segment.first, segment.end)
    )
    sizes = (
        2 * received,  # and the copy that the model gets
        sum(each.kept for each in counts),
        sum(each.kept_split for each in counts),
        sum(each.deferred for each in counts),
        max(each.scratch for each in counts),
    )
    times = PassCosts(forward + PASS_SECONDS + SKIP_SECONDS * segment.first, inputs, weights)
    return _SegmentCost(
        times, segment.recompute, segment.end == len(graph.units), *(each * setting.bulk for each in sizes)
    )


def _total(works: Sequence[PassCosts]) -> PassCosts:
    return PassCosts(*map(sum, zip(*works, strict=True)))
