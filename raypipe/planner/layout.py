"""Layouts, which are cuts with a placement, and the rules that a layout must keep.

`check_layout` holds the user's settings to those rules. One rule takes most of this file: an asynchronous algorithm
needs all uses of a trained tied weight on one stage, because it has no moment at which copies could agree.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean, format_list_setting, plural
from raypipe.partition.graph import ModelGraph
from raypipe.partition.units import is_block_name
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS
from raypipe.schedules.plan import Plan


class Layout(NamedTuple):
    """Where a model is cut, and which stage holds each segment."""

    cuts: tuple[int, ...]
    """The indices of the units at which segments 1, 2, ... begin."""
    placement: tuple[int, ...]
    """The stage of each segment."""

    @staticmethod
    def of(plan: Plan) -> "Layout":
        """Return the layout of a plan."""
        return Layout(tuple(segment.first for segment in plan.segments[1:]), tuple(plan.placement))

    def stage_of(self, unit: int) -> int:
        """Return the stage that holds the unit with this index."""
        return self.placement[bisect_right(self.cuts, unit)]

    def merge_neighbors(self) -> "Layout":
        """Return the same layout without the cuts that have the same stage on both sides."""
        cuts = []
        placement = [self.placement[0]]
        for cut, stage in zip(self.cuts, self.placement[1:], strict=True):
            if stage != placement[-1]:
                cuts.append(cut)
                placement.append(stage)
        return Layout(tuple(cuts), tuple(placement))


def check_layout(config: Config, graph: ModelGraph, stages: int) -> Layout | None:
    """Check the layout settings against the model, and raise ConfigError if they cannot work.

    Return the layout that the user fixed, or None if the planner is to choose it.
    """
    if config.alg == "ddp":
        return Layout(cuts=(), placement=(0,))
    _check_segment_count(config, graph, stages)
    _check_recompute(config, graph)
    if config.cuts is None:
        _check_agg_covers_delay(config, config.segments or stages)
        return None

    layout = _read_layout(config, graph, stages)
    _check_agg_covers_delay(config, len(layout.placement))
    if config.is_asynchronous:
        _check_ties(config, graph, layout, stages)
    return layout


def uses_delayed_weights(config: Config) -> bool:
    """Return whether the algorithm is 2bw, which needs `agg` to be at least the number of cuts."""
    return config.is_asynchronous and ASYNC_ALGORITHMS[config.alg].delayed


def _check_segment_count(config: Config, graph: ModelGraph, stages: int) -> None:
    max_segments = len(graph.cut_points) + 1
    for key, count in (("stages", stages), ("segments", config.segments or 1)):
        if count <= max_segments:
            continue
        reason = ""
        first_forbidden = min(graph.forbidden_cuts, default=None)
        if first_forbidden:
            reason = f", since {graph.units[first_forbidden].name} shares hidden state with earlier layers"
        raise ConfigError(
            f"{key}={count} is more than the {max_segments} pieces that this model can be cut into{reason}. "
            f"Set {key} to {max_segments} or less."
        )
    if config.segments and config.segments < stages:
        raise ConfigError(f"segments={config.segments} is too few for stages={stages}. Set it to {stages} or more.")


def _check_recompute(config: Config, graph: ModelGraph) -> None:
    if not isinstance(config.recompute, list):
        return
    blocks = [unit.block_name for unit in graph.units if is_block_name(unit.module)]
    for entry in config.recompute:
        if isinstance(entry, int) and entry > len(config.cuts or ()):
            raise ConfigError(
                f"recompute={config.recompute} names a segment that cuts does not make. "
                "Give the cuts, or set recompute=auto."
            )
        if isinstance(entry, str) and entry not in blocks:
            known = f"Its blocks are {blocks[0]} to {blocks[-1]}" if blocks else "Set recompute=true"
            raise ConfigError(f"recompute: the model has no block {entry}.{did_you_mean(entry, blocks)} {known}.")


def _read_layout(config: Config, graph: ModelGraph, stages: int) -> Layout:
    """Return the layout that `cuts` and `placement` describe. By default, the segments go round the stages."""
    cuts = graph.find_cuts(config.cuts or ())
    segments = len(cuts) + 1
    if segments < stages:
        raise ConfigError(
            f"cuts makes {plural(segments, 'segment')}, too few for stages={stages}. "
            f"Give at least {stages - 1} cuts, or set cuts=auto."
        )
    placement = config.placement or [index % stages for index in range(segments)]
    if len(placement) != segments:
        raise ConfigError(
            f"placement has {len(placement)} entries, but cuts makes {segments} segments. Give one stage for each."
        )
    if set(placement) != set(range(stages)):
        raise ConfigError(
            f"placement={list(placement)} does not match stages={stages}: it should use each stage from 0 to "
            f"{stages - 1}, and no other. Correct it, or set cuts=auto placement=auto."
        )
    return Layout(tuple(cuts), tuple(placement))


def _check_agg_covers_delay(config: Config, segments: int) -> None:
    if uses_delayed_weights(config) and config.agg is not None and config.agg < segments - 1:
        raise ConfigError(
            f"alg={config.alg} keeps two versions of the weights, which for {segments} segments needs "
            f"agg={segments - 1} or more, not {config.agg}. Raise agg (and batch with it), or use fewer segments."
        )


def _check_ties(config: Config, graph: ModelGraph, layout: Layout, stages: int) -> None:
    """Refuse a layout that puts a trained tied weight on several stages, and suggest one that does not."""
    tied_groups = find_tied_units(graph)
    if not separates_tied_units(layout, tied_groups):
        return
    separated_names: list[str] = []
    for tie in graph.find_ties(graph.build_segments(layout.cuts, layout.placement)):
        separated_names += tie.parameters
    name = next(name for name in separated_names if graph.weights[name].trained)
    raise ConfigError(
        f"These cuts put the tied weight {name} on several stages, and alg={config.alg} has no moment at which copies "
        f"could agree. {_suggest_tied_layout(graph, layout, tied_groups, stages)}."
    )


def _suggest_tied_layout(graph: ModelGraph, layout: Layout, tied_groups: list[set[int]], stages: int) -> str:
    """Return advice that keeps tied units together: another placement if that is enough, or else other cuts too."""
    segment_groups = _group_tied_segments(layout.cuts, tied_groups)
    if len(segment_groups) >= stages:
        placement = list(layout.placement)
        for index, segments in enumerate(segment_groups):
            for segment in segments:
                placement[segment] = index % stages
        return f"Set placement={format_list_setting(placement)}, or cuts=auto"

    gathered = gather_tied_units(graph, layout, tied_groups)
    if len(set(gathered.placement)) == stages:
        cut_names = [graph.units[cut].name for cut in gathered.cuts]
        return f"Set cuts={format_list_setting(cut_names)} placement={format_list_setting(gathered.placement)}"
    return "Set cuts=auto"


def find_tied_units(graph: ModelGraph) -> list[set[int]]:
    """Return the groups of units that are linked by trained tied weights."""
    users: dict[str, set[int]] = {}
    for index, unit in enumerate(graph.units):
        for name in unit.parameters:
            if graph.weights[name].trained:
                users.setdefault(name, set()).add(index)
    return _merge_overlapping([units for units in users.values() if len(units) > 1])


def separates_tied_units(layout: Layout, tied_groups: list[set[int]]) -> bool:
    """Return whether `layout` puts any of the groups of tied units on more than one stage."""
    for units in tied_groups:
        stages = {layout.stage_of(unit) for unit in units}
        if len(stages) > 1:
            return True
    return False


def gather_tied_units(graph: ModelGraph, layout: Layout, tied_groups: list[set[int]]) -> Layout:
    """Return `layout` with each tied unit cut out and moved to the stage of its weight's first use."""
    if not separates_tied_units(layout, tied_groups):
        return layout
    # Cut wherever a cut is possible, move the tied segments, and then drop the cuts that are not needed.
    all_cuts = tuple(graph.cut_points)
    placement = [layout.stage_of(first_unit) for first_unit in (0, *all_cuts)]
    for segments in _group_tied_segments(all_cuts, tied_groups):
        for segment in segments:
            placement[segment] = placement[min(segments)]
    return Layout(all_cuts, tuple(placement)).merge_neighbors()


def spread_segments(graph: ModelGraph, cut_names: Sequence[str], stages: int) -> list[int] | None:
    """Return a placement for these cuts that keeps tied weights together, and shares the weights out evenly.

    Return None if there are too few segments for that many stages.
    """
    cuts = graph.find_cuts(cut_names)
    segments = graph.build_segments(cuts, [0] * (len(cuts) + 1))
    groups = _group_tied_segments(cuts, find_tied_units(graph))
    if len(groups) < stages:
        return None

    def count_weights(group: set[int]) -> int:
        names = graph.parameter_names(segments[index] for index in group)
        return 1 + sum(graph.weights[name].numel for name in names)

    placement = [0] * len(segments)
    weights_by_stage = [0] * stages
    for group in sorted(groups, key=count_weights, reverse=True):
        stage = weights_by_stage.index(min(weights_by_stage))
        weights_by_stage[stage] += count_weights(group)
        for index in group:
            placement[index] = stage
    stages_in_order = list(dict.fromkeys(placement))
    return [stages_in_order.index(stage) for stage in placement]


def _group_tied_segments(cuts: Sequence[int], tied_groups: list[set[int]]) -> list[set[int]]:
    """Divide all segments into groups that have to share a stage, and return the groups in running order."""
    groups = []
    for units in tied_groups:
        groups.append({bisect_right(cuts, unit) for unit in units})
    for segment in range(len(cuts) + 1):
        groups.append({segment})
    return sorted(_merge_overlapping(groups), key=min)


def _merge_overlapping(groups: list[set[int]]) -> list[set[int]]:
    """Return disjoint sets, by joining all of `groups` that have a member in common."""
    merged: list[set[int]] = []
    for group in groups:
        union = set(group)
        disjoint = []
        for earlier in merged:
            if earlier.isdisjoint(group):
                disjoint.append(earlier)
            else:
                union |= earlier
        merged = [*disjoint, union]
    return merged
