"""The memory of stages that trials share: the frozen weights once, each adapter, and the micro-batches of all."""

from collections.abc import Collection, Hashable, Sequence

from raypipe.engine.stage_weights import find_sharable_weights
from raypipe.planner.costs import CostModel
from raypipe.planner.segment_costs import compute_segment_cost
from raypipe.schedules.combined import SegmentLimit, TrialPlan
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op


def count_own_bytes(costs: CostModel, names: Collection[str]) -> int:
    """Return the bytes of those of the named weights that a trial does not share, with their optimizer state."""
    shared = find_sharable_weights(costs.job.graph, costs.host_weights)
    return costs.sum_resident_bytes(name for name in names if name not in shared)


def count_resident_bytes(all_costs: Sequence[CostModel], plan: Plan, stage: int, count: int) -> int:
    """Return the most that the weights of any `count` trials take on a stage, with their gradients and optimizers."""
    frozen_bytes: dict[Hashable, int] = {}
    own_bytes = 0
    for costs in all_costs:
        names = costs.job.graph.parameter_names(segment for segment in plan.segments if segment.stage == stage)
        for name, key in find_sharable_weights(costs.job.graph, costs.host_weights).items():
            if name in names:
                frozen_bytes[key] = costs.resident_bytes[name]
        own_bytes = max(own_bytes, count_own_bytes(costs, names))
    return sum(frozen_bytes.values()) + count * own_bytes


def measure_passes(plan: Plan, costs: CostModel, index: int) -> tuple[float, float]:
    """Return the bytes that the largest micro-batch holds in a segment between its passes, and the most they add."""
    cost = compute_segment_cost(plan.segments[index], costs)
    forward_peak, held = cost.compute_memory(Instruction(Op.FORWARD, 0))
    backward_peak, _ = cost.compute_memory(Instruction(Op.BACKWARD, 0))
    return held, max(forward_peak - held, backward_peak)


def divide_memory(
    trials: Sequence[TrialPlan], all_costs: Sequence[CostModel], resident: Sequence[int]
) -> tuple[tuple[SegmentLimit, ...], tuple[int, ...]]:
    """Return the limit of each segment, within the room that its stage has, and the peak of each stage."""
    layout = trials[0].plan
    hardware = all_costs[0]
    limits: dict[int, SegmentLimit] = {}
    memory = []
    for stage in range(layout.stages):
        largest = {}
        added_by_pass = 0.0
        for index in layout.segments_on(stage):
            passes = [measure_passes(trial.plan, costs, index) for trial, costs in zip(trials, all_costs, strict=True)]
            largest[index] = max(held for held, _ in passes)
            added_by_pass = max(added_by_pass, *(peak for _, peak in passes))
            count = _count_in_flight(layout, index)
            limits[index] = SegmentLimit(count, count * largest[index])

        # One micro-batch may always enter, however large. What is wished for beyond that has to find room.
        least = hardware.baseline_bytes[stage] + resident[stage] + added_by_pass + sum(largest.values())
        room = max(0.0, hardware.memory[stage] - layout.forecast[stage].link_memory - least)
        wished = sum(limits[index].max_bytes - held for index, held in largest.items())
        granted = min(1.0, room / wished) if wished else 0.0
        for index, held in largest.items():
            limits[index] = limits[index]._replace(max_bytes=held + granted * (limits[index].max_bytes - held))
        memory.append(round(max(least + granted * wished, *(trial.plan.forecast[stage].memory for trial in trials))))
    return tuple(limits[index] for index in sorted(limits)), tuple(memory)


def _count_in_flight(layout: Plan, index: int) -> int:
    """Return the micro-batches that a segment would hold with ample memory.

    That is nearly twice as many as under 1F1B, which absorbs their uneven sizes.
    """
    if set(layout.placement[index:]) == {layout.placement[index]}:  # its backward pass waits for no other stage
        return 1
    return 2 * layout.depth(index) + 1
