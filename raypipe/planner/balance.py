"""Balances cuts by each stage's total load. This is quick but blind to bubbles, so a simulation has the last word."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from raypipe.planner.costs import PASS_OVERHEAD_SECONDS, SKIPPED_UNIT_SECONDS, CostModel, DeviceTimings
from raypipe.planner.layout import (
    Layout,
    find_tied_units,
    gather_tied_units,
    separates_tied_units,
    uses_delayed_weights,
)

_CUT_SHIFTS = (-1, 1, -2, 2)  # in cut points. Moving by two at once gets past a unit that costs nothing.


class Load(NamedTuple):
    """How well a layout is balanced. Loads compare as tuples, and the lower one is better."""

    excess_bytes: int
    """The Euclidean norm of the bytes by which the stages exceed their memory."""
    seconds: tuple[float, ...]
    """The time that each stage spends on one micro-batch, the busiest stage first."""


class _TiedWeightCost(NamedTuple):
    """Weights that several units use. A stage pays for them once, however many of those units it holds."""

    units: tuple[int, ...]
    resident_bytes: int
    trained_numel: int


class Balancer:
    """Proposes layouts and improves their cuts, from running totals of the units' costs.

    It takes all blocks to be recomputed, or none, or all segments to be nested, as `recompute` says.
    """

    def __init__(self, costs: CostModel, recompute: bool | Literal["nested"]) -> None:
        graph = costs.job.graph
        self.costs = costs
        self.recompute = recompute
        self.cut_points = graph.cut_points
        self.unit_count = len(graph.units)
        self.tied_groups = find_tied_units(graph) if costs.job.config.is_asynchronous else []
        """The groups of units that must share a stage."""

        private_weights, self._shared_weights = _separate_tied_weights(costs)
        # Entry i of a running total is the sum over the units before unit i. The seconds have one for each stage.
        self._total_seconds = [self._accumulate_seconds(timings, private_weights) for timings in costs.timings]
        self._total_resident_bytes = _accumulate(map(costs.sum_resident_bytes, private_weights))
        saved_bytes, self._scratch_bytes = _list_activation_bytes(costs, bool(recompute))
        self._total_saved_bytes = _accumulate(saved_bytes)

    def cut_evenly(self, placement: Sequence[int], head_alone: bool = False) -> Layout:
        """Return cuts for `placement` that give each stage an equal time, divided equally among its segments.

        With `head_alone`, the last segment begins at the last cut point, and its stage's other segments get the time
        that is left.
        """
        total_seconds = self._total_seconds[0]
        stage_shares = self._compute_stage_shares()
        if not head_alone:
            cuts = self._cut_by_shares(placement, stage_shares, self.cut_points, end=self.unit_count)
            return Layout(tuple(cuts), tuple(placement))

        head_cut = self.cut_points[-1]
        head_stage = placement[-1]
        share_before_head = total_seconds[head_cut] / total_seconds[-1]
        stage_shares[head_stage] = max(0.0, stage_shares[head_stage] - 1 + share_before_head)
        cuts = self._cut_by_shares(placement[:-1], stage_shares, self.cut_points[:-1], end=head_cut)
        return Layout((*cuts, head_cut), tuple(placement))

    def place_heaviest_first(self, segment_count: int) -> Layout:
        """Cut equal segments and give each to the stage that it leaves least loaded (mixed-pipe, Eliad et al. 2021)."""
        stages = self.costs.stages
        cuts = self.cut_evenly([index % stages for index in range(segment_count)]).cuts
        spans = list(pairwise([0, *cuts, self.unit_count]))
        heaviest_first = sorted(
            range(segment_count), key=lambda index: -_sum_span(self._total_seconds[0], spans[index])
        )

        stage_seconds = [0.0] * stages
        free_bytes = list(map(float, self.costs.memory))
        placement = [0] * segment_count
        for turn, index in enumerate(heaviest_first):
            segment_bytes = _sum_span(self._total_resident_bytes, spans[index])
            segment_seconds = [_sum_span(totals, spans[index]) for totals in self._total_seconds]
            drawbacks = []
            for stage in range(stages):
                # Every stage gets one segment before any stage gets a second.
                has_had_its_turn = turn < stages and stage_seconds[stage] > 0
                lacks_room = segment_bytes > free_bytes[stage]
                drawbacks.append((has_had_its_turn, lacks_room, stage_seconds[stage] + segment_seconds[stage]))
            best_stage = drawbacks.index(min(drawbacks))
            placement[index] = best_stage
            free_bytes[best_stage] -= segment_bytes
            stage_seconds[best_stage] += segment_seconds[best_stage] + PASS_OVERHEAD_SECONDS
        return Layout(cuts, tuple(placement))

    def fit_to_algorithm(self, layout: Layout) -> Layout | None:
        """Return the nearest layout that the job's algorithm can run, or None if there is none."""
        job = self.costs.job
        layout = gather_tied_units(job.graph, layout, self.tied_groups)
        if uses_delayed_weights(job.config) and len(layout.cuts) > self.costs.agg:
            return None
        if len(set(layout.placement)) < self.costs.stages:
            return None
        return layout

    def balance(self, layout: Layout) -> Layout:
        """Move work off the most loaded stage for as long as that lowers the load, and return the last layout."""
        load, worst_stage = self.compute_load(layout)
        while True:
            candidates = []
            for neighbor in self.iter_neighbors(layout, _list_cut_ranges(layout, worst_stage)):
                neighbor_load, neighbor_worst_stage = self.compute_load(neighbor)
                if neighbor_load < load:
                    candidates.append((neighbor_load, neighbor_worst_stage, neighbor))
            if not candidates:
                return layout
            load, worst_stage, layout = min(candidates)

    def iter_neighbors(self, layout: Layout, cut_ranges: Sequence[tuple[int, int]]) -> Iterator[Layout]:
        """Yield the layouts in which, for one (first, end) of `cut_ranges`, `cuts[first:end]` have moved together."""
        # A position is an index into `cut_points`. The two extra entries bound the first cut and the last.
        positions = [bisect_left(self.cut_points, cut) for cut in layout.cuts]
        bounds = [-1, *positions, len(self.cut_points)]
        for first, end in cut_ranges:
            moving = positions[first:end]
            for shift in _CUT_SHIFTS:
                if moving[0] + shift <= bounds[first] or moving[-1] + shift >= bounds[end + 1]:
                    continue
                moved_cuts = [self.cut_points[position + shift] for position in moving]
                neighbor = Layout((*layout.cuts[:first], *moved_cuts, *layout.cuts[end:]), layout.placement)
                if not separates_tied_units(neighbor, self.tied_groups):
                    yield neighbor

    def compute_load(self, layout: Layout) -> tuple[Load, int]:
        """Return the load of a layout, and the stage that is furthest over its memory, or else the busiest."""
        costs = self.costs
        seconds = [0.0] * costs.stages
        held_bytes = list(map(float, costs.baseline_bytes))
        transient_bytes = [0.0] * costs.stages

        segment_count = len(layout.placement)
        for index, span in enumerate(pairwise([0, *layout.cuts, self.unit_count])):
            first, end = span
            stage = layout.placement[index]
            unit_seconds = _sum_span(self._total_seconds[stage], span)
            # Counting the units before `first` would draw the cuts forward, and shrink the middle segments to nothing.
            skipped_units = self.unit_count * index / segment_count
            seconds[stage] += unit_seconds + PASS_OVERHEAD_SECONDS + SKIPPED_UNIT_SECONDS * skipped_units

            segment_held = _sum_span(self._total_resident_bytes, span)
            segment_transient = float(max(self._scratch_bytes[first:end]))
            saved_bytes = _sum_span(self._total_saved_bytes, span)
            if self.recompute == "nested":
                segment_transient += saved_bytes
            else:
                micro_batches_in_flight = min(costs.agg, segment_count - index)
                segment_held += saved_bytes * micro_batches_in_flight
            held_bytes[stage] += segment_held
            transient_bytes[stage] = max(transient_bytes[stage], segment_transient)
        self._add_tied_weights(layout, seconds, held_bytes)

        excess_bytes = []
        for held, transient, memory in zip(held_bytes, transient_bytes, costs.memory, strict=True):
            excess_bytes.append(max(0.0, held + transient - memory))
        worst_stage = max(range(costs.stages), key=lambda stage: (excess_bytes[stage], seconds[stage]))
        # Rounding makes loads equal that differ only in the order of their sums.
        excess_norm = round(sum(excess**2 for excess in excess_bytes) ** 0.5)
        busiest_first = sorted([round(stage_seconds, 9) for stage_seconds in seconds], reverse=True)
        return Load(excess_norm, tuple(busiest_first)), worst_stage

    def _add_tied_weights(self, layout: Layout, seconds: list[float], held_bytes: list[float]) -> None:
        """Add to each stage's totals what it costs to hold, synchronize and update its copies of shared weights."""
        costs = self.costs
        for shared in self._shared_weights:
            stages = sorted({layout.stage_of(unit) for unit in shared.units})
            sync_seconds = 0.0
            if len(stages) > 1 and shared.trained_numel:  # the gradients go one way, and their sum comes back
                sync_bytes = costs.bytes_per_gradient * shared.trained_numel
                sync_seconds = 2 * costs.link_speed(stages[0], stages[1]).seconds(sync_bytes)
            for stage in stages:
                update_seconds = shared.trained_numel * costs.timings[stage].update_seconds
                seconds[stage] += (sync_seconds + update_seconds) / costs.agg
                held_bytes[stage] += shared.resident_bytes

    def _accumulate_seconds(self, timings: DeviceTimings, private_weights: list[list[str]]) -> list[float]:
        """Return the running total of the units' seconds per micro-batch, with their part of the optimizer step."""
        costs = self.costs
        unit_seconds = []
        for passes, names in zip(timings.units, private_weights, strict=True):
            update_seconds = costs.count_trained(names) * timings.update_seconds / costs.agg
            unit_seconds.append(sum(passes) * costs.typical_scale + update_seconds)
        return _accumulate(unit_seconds)

    def _compute_stage_shares(self) -> list[float]:
        """Return the fraction of the model that each stage should get, which is in proportion to its speed."""
        speeds = [1 / total_seconds[-1] for total_seconds in self._total_seconds]
        total_speed = sum(speeds)
        return [speed / total_speed for speed in speeds]

    def _cut_by_shares(
        self, placement: Sequence[int], stage_shares: list[float], cut_points: list[int], end: int
    ) -> list[int]:
        """Return cuts that divide the units before `end` into segments, as near to their stages' shares as can be."""
        total_seconds = self._total_seconds[0]
        segment_shares = [stage_shares[stage] / placement.count(stage) for stage in placement]
        cut_count = len(placement) - 1
        cuts: list[int] = []
        seconds_so_far = 0.0
        first_position = 0
        for index in range(cut_count):
            seconds_left = total_seconds[end] - seconds_so_far
            shares_left = sum(segment_shares[index:]) or 1
            target_seconds = seconds_so_far + seconds_left * segment_shares[index] / shares_left

            later_cuts = cut_count - 1 - index  # each of them needs a cut point of its own
            choices = cut_points[first_position : len(cut_points) - later_cuts]
            distances = [abs(total_seconds[cut] - target_seconds) for cut in choices]
            nearest = distances.index(min(distances))
            cuts.append(choices[nearest])
            seconds_so_far = total_seconds[choices[nearest]]
            first_position += nearest + 1
        return cuts


def _list_activation_bytes(costs: CostModel, recompute: bool) -> tuple[list[int], list[int]]:
    """Return what each unit holds from the forward pass to the backward pass, and what it adds while it runs."""
    graph = costs.job.graph
    saved_bytes = []
    scratch_bytes = []
    for index, counts in enumerate(costs.largest_counts):
        if not recompute or index not in graph.recomputable_units:
            saved_bytes.append(counts.saved_bytes)
            scratch_bytes.append(counts.scratch_bytes)
        elif index > 0 and graph.units[index - 1].ends_with:
            saved_bytes.append(0)
            scratch_bytes.append(
                costs.largest_counts[index - 1].saved_bytes + counts.saved_bytes + counts.scratch_bytes
            )
        else:
            saved_bytes.append(costs.sum_activation_bytes(graph.units[index].reads))
            scratch_bytes.append(counts.saved_bytes + counts.scratch_bytes)
    return saved_bytes, scratch_bytes


def _separate_tied_weights(costs: CostModel) -> tuple[list[list[str]], list[_TiedWeightCost]]:
    """Return the names of the weights that each unit alone uses, and the other weights grouped by their users."""
    units = costs.job.graph.units
    users: dict[str, list[int]] = {}
    for index, unit in enumerate(units):
        for name in unit.parameters:
            users.setdefault(name, []).append(index)

    private_weights: list[list[str]] = [[] for _ in units]
    names_by_users: dict[tuple[int, ...], list[str]] = {}
    for name, indices in users.items():
        if len(indices) == 1:
            private_weights[indices[0]].append(name)
        else:
            names_by_users.setdefault(tuple(indices), []).append(name)

    shared_weights = []
    for user_indices, names in names_by_users.items():
        shared_weights.append(
            _TiedWeightCost(user_indices, costs.sum_resident_bytes(names), costs.count_trained(names))
        )
    return private_weights, shared_weights


def _list_cut_ranges(layout: Layout, stage: int) -> list[tuple[int, int]]:
    """Return the ranges of cuts that lie between a segment of `stage` and any other segment.

    Moving such a range passes work between those two segments, while the ones between them keep about their size.
    """
    cut_ranges = set()
    for segment, segment_stage in enumerate(layout.placement):
        if segment_stage != stage:
            continue
        for other in range(len(layout.placement)):
            if other != segment:
                cut_ranges.add((min(segment, other), max(segment, other)))
    return sorted(cut_ranges)


def _accumulate(values: Iterable[float]) -> list[float]:
    return list(accumulate(values, initial=0.0))


def _sum_span(running_totals: list[float], span: tuple[int, int]) -> float:
    """Return the sum over the units `first` to `end - 1`, where `span` is (first, end)."""
    first, end = span
    return running_totals[end] - running_totals[first]
