"""What a plan will cost: its step time, and each stage's memory and idle time."""

from dataclasses import dataclass, replace

from raypipe.models.graph import ModelGraph
from raypipe.plan import Plan, StageForecast
from raypipe.planner.costs import Costs
from raypipe.program import Content, Instruction, Op, Parcel
from raypipe.schedules.build import training_program
from raypipe.schedules.simulate import simulate

_PASS_SECONDS = 5e-4  # the Python of entering the model and skipping to a segment
_LATENCY_SECONDS = 2e-4
_WEIGHT_BYTES = 4


@dataclass(frozen=True)
class Setting:
    """All that a forecast needs besides the plan."""

    graph: ModelGraph
    costs: Costs
    typical_tokens: int
    most_tokens: int
    """In a micro-batch. Costs are taken to grow in proportion."""
    state_copies: int
    bytes_per_second: float


def forecast(plan: Plan, setting: Setting) -> Plan:
    """`plan` with its predictions filled in."""
    graph, costs = setting.graph, setting.costs
    pace, bulk = setting.typical_tokens / costs.tokens, setting.most_tokens / costs.tokens
    units = [costs.units[segment.first : segment.end] for segment in plan.segments]
    forward = [sum(unit.forward for unit in each) * pace + _PASS_SECONDS for each in units]
    backward = [sum(unit.backward for unit in each) * pace for each in units]
    activations = [sum(unit.kept for unit in each) for each in units]
    inputs = [graph.inputs(segment.first, segment.end) for segment in plan.segments]
    held = [[plan.segments[index] for index in plan.segments_on(stage)] for stage in range(plan.stages)]
    parameters = [sum(graph.sizes[name] for name in graph.parameters(segments)) for segments in held]

    def crossing(source: int, target: int) -> int:
        span = range(plan.segments[source].first, plan.segments[source].end)
        return sum(costs.units[unit].outputs[position] for unit, position in inputs[target] if unit in span)

    def tied(*stages: int) -> int:
        ties = (tie for tie in plan.ties if set(stages) <= set(tie.stages))
        return _WEIGHT_BYTES * sum(graph.sizes[name] for tie in ties for name in tie.parameters)

    def size(parcel: Parcel) -> float:
        if parcel.content in (Content.ACTIVATIONS, Content.GRADIENTS):
            return crossing(*sorted((parcel.source, parcel.target))) * pace
        return tied(parcel.source, parcel.target) if parcel.content in (Content.TIED_PART, Content.TIED_SUM) else 0

    def seconds(instruction: Instruction) -> float:
        index = instruction.segment
        if instruction.op is Op.SEND:
            return _LATENCY_SECONDS + size(instruction.takes[0]) / setting.bytes_per_second
        if index is None:
            return parameters[instruction.stage] * costs.update if instruction.op is Op.STEP else 0.0
        recomputes = plan.segments[index].recompute
        if instruction.op is Op.FORWARD:
            return 0.0 if recomputes and index == len(plan.segments) - 1 else forward[index]
        return backward[index] + (forward[index] if recomputes else 0.0)

    def scratch(index: int) -> int:
        return max(unit.scratch for unit in units[index]) + (
            activations[index] if plan.segments[index].recompute else 0
        )

    kept = [
        sum(crossing(source, index) for source in segment.sources) + (0 if segment.recompute else activations[index])
        for index, segment in enumerate(plan.segments)
    ]
    simulation = simulate(training_program(plan), seconds, kept)
    stages = []
    for stage, count in enumerate(parameters):
        state = count * _WEIGHT_BYTES * (2 + setting.state_copies) + tied(stage)
        passing = simulation.peak_activations[stage] + max(scratch(index) for index in plan.segments_on(stage))
        stages.append(StageForecast(count, state + round(passing * bulk), simulation.idle[stage]))
    return replace(plan, forecast=tuple(stages), step_seconds=simulation.seconds)
