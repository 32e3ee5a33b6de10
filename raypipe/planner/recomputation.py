"""Choosing what a plan recomputes: what the `recompute` setting asks for, and then as little as memory allows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from raypipe.config.schema import Recompute
from raypipe.partition.graph import ModelGraph
from raypipe.planner.costs import CostModel
from raypipe.planner.forecast import compute_excess_bytes
from raypipe.planner.segment_costs import compute_segment_cost
from raypipe.schedules.plan import Plan, Segment


class _Saving(NamedTuple):
    """One more thing that a stage can do to save memory."""

    segment: int
    block: str | None
    """The block to recompute, or None to nest the segment."""


def choose_recomputation(
    plan: Plan, graph: ModelGraph, setting: Recompute | None, memory: Sequence[int], forecast: Callable[[Plan], Plan]
) -> list[Plan]:
    """Return `plan` with several choices of recomputation, each forecast. One is the least with which it fits, if any.

    A stage's memory depends on no other stage's choices, so all stages search their lists of savings at once.
    """
    blocks = [graph.find_blocks(segment.first, segment.end) for segment in plan.segments]
    segments = []
    for index, segment in enumerate(plan.segments):
        segments.append(_apply_setting(segment, index, blocks[index], setting))
    if setting == "nested" or not graph.recomputable_units:  # with no blocks, only whole segments can be recomputed
        for index, segment in enumerate(segments):
            segments[index] = replace(segment, nested=segment.recompute and _may_nest(plan, graph, index))
    plan = replace(plan, segments=tuple(segments))

    plans = [forecast(plan)]
    is_short = [excess > 0 for excess in compute_excess_bytes(plans[0], memory)]
    if not any(is_short):
        return plans
    savings = [_list_savings(plan, graph, blocks, stage, setting is None) for stage in range(plan.stages)]
    # The number of savings that each stage needs lies above `too_few`, and is at most `enough`.
    too_few = [0 if short else -1 for short in is_short]
    enough = [len(stage_savings) if short else 0 for stage_savings, short in zip(savings, is_short, strict=True)]
    counts = list(enough)
    tried = {(0,) * plan.stages}
    while tuple(counts) not in tried:
        tried.add(tuple(counts))
        chosen = [saving for stage, count in enumerate(counts) for saving in savings[stage][:count]]
        plans.append(forecast(_apply_savings(plan, blocks, chosen)))
        for stage, excess in enumerate(compute_excess_bytes(plans[-1], memory)):
            if excess:
                too_few[stage] = counts[stage]
            else:
                enough[stage] = counts[stage]
            counts[stage] = (too_few[stage] + enough[stage] + 1) // 2
    return plans


def count_recomputed_work(plan: Plan, costs: CostModel) -> Plan | None:
    """Return `plan` with its passes ordered by their times with recomputation, or None if that could change a bit."""
    if costs.is_order_sensitive(plan.segments):
        return None
    segments = []
    for segment in plan.segments:
        work = compute_segment_cost(segment, costs).seconds
        if segment.nested:
            work = work._replace(input_grads=work.input_grads + work.forward)
        segments.append(replace(segment, work=work))
    return replace(plan, segments=tuple(segments))


def _apply_setting(segment: Segment, index: int, blocks: list[str], setting: Recompute | None) -> Segment:
    entries = setting if isinstance(setting, list) else []
    if setting in (True, "nested") or index in entries:
        return replace(segment, recompute=True, recomputed_blocks=tuple(blocks))
    listed = tuple(block for block in blocks if block in entries)
    return replace(segment, recompute=bool(listed) and len(listed) == len(blocks), recomputed_blocks=listed)


def _list_savings(
    plan: Plan, graph: ModelGraph, blocks: list[list[str]], stage: int, may_add_blocks: bool
) -> list[_Saving]:
    """Return a stage's savings in the order in which to take them.

    The earliest segment has the most micro-batches in flight. Its earliest blocks are recomputed last in a backward
    pass, when the others have freed their memory.
    """
    savings = []
    if may_add_blocks:
        for index in plan.segments_on(stage):
            savings += [_Saving(index, block) for block in blocks[index]]
    for index in plan.segments_on(stage):
        segment = plan.segments[index]
        if (may_add_blocks or segment.recompute) and not segment.nested and _may_nest(plan, graph, index):
            savings.append(_Saving(index, None))
    return savings


def _may_nest(plan: Plan, graph: ModelGraph, index: int) -> bool:
    """The last segment takes its loss later if it is nested, which would reorder the sum of a tied head's gradient."""
    if plan.depth(index) > 0:
        return True
    earlier = [segment for segment in plan.segments[:index] if segment.stage == plan.segments[index].stage]
    shared = graph.units[-1].parameters & graph.parameter_names(earlier)
    return not any(graph.weights[name].trained for name in shared)


def _apply_savings(plan: Plan, blocks: list[list[str]], savings: list[_Saving]) -> Plan:
    segments = list(plan.segments)
    for index, segment in enumerate(plan.segments):
        chosen = [saving.block for saving in savings if saving.segment == index]
        if not chosen:
            continue
        recomputed = segment.recomputed_blocks + tuple(block for block in chosen if block is not None)
        is_whole = len(recomputed) == len(blocks[index])
        segments[index] = replace(segment, recompute=is_whole, recomputed_blocks=recomputed, nested=None in chosen)
    return replace(plan, segments=tuple(segments))
