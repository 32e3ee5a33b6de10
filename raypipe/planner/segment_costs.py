"""The time and the memory of one segment on one micro-batch, given which of its blocks are recomputed."""

from typing import NamedTuple

from raypipe.partition.graph import ActivationKey
from raypipe.planner.costs import PASS_OVERHEAD_SECONDS, SKIPPED_UNIT_SECONDS, CostModel
from raypipe.schedules.plan import PassCosts, Segment
from raypipe.schedules.program import Instruction, Op


class _Activations(NamedTuple):
    """The bytes of a segment's own activations, with a whole backward pass or with a split one."""

    saved: float
    """From the forward pass to the backward pass."""
    forward_peak: float
    backward_peak: float
    deferred: float
    """From a split backward pass until its weight gradients are computed."""


class SegmentCost(NamedTuple):
    """What the simulation needs to know of one segment."""

    seconds: PassCosts
    """With the time of the recomputed blocks, and of their weight gradients, in `input_grads`."""
    nested: bool
    is_last: bool
    input_bytes: float
    output_bytes: float
    unit_peak_bytes: float
    """The most that any one unit takes while it runs."""
    whole: _Activations
    split: _Activations

    def compute_seconds(self, instruction: Instruction) -> float:
        """Return the duration of one of the segment's passes."""
        if instruction.op is Op.FORWARD:
            if self.nested and self.is_last:  # no stage waits for its output, so it only runs with the backward pass
                return 0.0
            return self.seconds.forward
        if instruction.op is Op.BACKWARD:
            seconds = self.seconds.input_grads
            if not instruction.defers_weight_grads:
                seconds += self.seconds.weight_grads
            if self.nested:
                seconds += self.seconds.forward
            return seconds
        return self.seconds.weight_grads

    def compute_memory(self, instruction: Instruction) -> tuple[float, float]:
        """Return the bytes that one of the segment's passes adds at its peak, and those it has added when it ends."""
        activations = self.split if instruction.defers_weight_grads else self.whole
        held_between_passes = self.input_bytes
        forward_peak = self.unit_peak_bytes
        if not self.nested:
            held_between_passes += activations.saved + self.output_bytes
            forward_peak = activations.forward_peak

        if instruction.op is Op.FORWARD:
            return self.input_bytes + forward_peak + self.output_bytes, held_between_passes
        if instruction.op is Op.BACKWARD:
            # Beside the inputs and the outputs there are their gradients, which also stand for messages in transit.
            peak = 2 * (self.input_bytes + self.output_bytes) + activations.backward_peak
            return peak - held_between_passes, activations.deferred - held_between_passes
        return 0.0, -self.split.deferred


def compute_segment_cost(segment: Segment, costs: CostModel) -> SegmentCost:
    """Return the cost of a segment of a plan."""
    graph = costs.job.graph
    recomputed = frozenset(segment.recomputed_blocks)
    indices = range(segment.first, segment.end)
    sent = graph.activations_needed(segment.end, len(graph.units))
    counts = costs.largest_counts
    return SegmentCost(
        seconds=_compute_seconds(segment, recomputed, costs),
        nested=segment.nested,
        is_last=segment.end == len(graph.units),
        input_bytes=costs.sum_activation_bytes(graph.activations_needed(segment.first, segment.end)),
        output_bytes=costs.sum_activation_bytes(key for key in sent if key.unit >= segment.first),
        unit_peak_bytes=max(counts[index].saved_bytes + counts[index].scratch_bytes for index in indices),
        whole=_compute_activations(indices, recomputed, costs, is_split=False),
        split=_compute_activations(indices, recomputed, costs, is_split=True),
    )


def _compute_seconds(segment: Segment, recomputed: frozenset[str], costs: CostModel) -> PassCosts:
    forward = input_grads = weight_grads = 0.0
    for index in range(segment.first, segment.end):
        seconds = costs.timings[segment.stage].units[index]
        forward += seconds.forward
        if costs.block_names[index] in recomputed:
            input_grads += sum(seconds)
        else:
            input_grads += seconds.input_grads
            weight_grads += seconds.weight_grads
    overhead = PASS_OVERHEAD_SECONDS + SKIPPED_UNIT_SECONDS * segment.first
    scale = costs.typical_scale
    return PassCosts(forward * scale + overhead, input_grads * scale, weight_grads * scale)


def _compute_activations(indices: range, recomputed: frozenset[str], costs: CostModel, is_split: bool) -> _Activations:
    """Follow a segment's memory from unit to unit. In both passes, a unit runs on top of what earlier ones hold."""
    units = costs.job.graph.units
    held = 0.0
    kept_inputs: set[ActivationKey] = set()
    held_by_first_half = 0.0  # of a recomputed block, while its second half runs
    peaks = []
    deferred = []
    for index in indices:
        counts = costs.largest_counts[index]
        if costs.block_names[index] in recomputed:
            is_second_half = index > indices.start and units[index - 1].ends_with is not None
            if not is_second_half:
                held += costs.sum_activation_bytes(units[index].reads - kept_inputs)
                kept_inputs |= units[index].reads
                held_by_first_half = 0.0
            peaks.append(held + held_by_first_half + counts.saved_bytes + counts.scratch_bytes)
            held_by_first_half = counts.saved_bytes
            deferred.append(0.0)
        elif is_split:
            held += counts.split_saved_bytes
            peaks.append(held + counts.split_scratch_bytes)
            deferred.append(counts.deferred_bytes)
        else:
            held += counts.saved_bytes
            peaks.append(held + counts.scratch_bytes)
            deferred.append(0.0)

    backward_peak = 0.0
    deferred_by_later_units = 0.0
    for peak, unit_deferred in zip(reversed(peaks), reversed(deferred), strict=True):
        backward_peak = max(backward_peak, peak + deferred_by_later_units)
        deferred_by_later_units += unit_deferred
    return _Activations(held, max(peaks), backward_peak, deferred_by_later_units)
