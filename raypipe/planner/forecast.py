"""Predicts what a plan will cost, by simulating it: its step time, and each stage's memory and idle time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from raypipe.engine.replicas import BUCKET_BYTES
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.planner.costs import FP32_BYTES, PASS_OVERHEAD_SECONDS, SKIPPED_UNIT_SECONDS, CostModel, sum_pass_costs
from raypipe.planner.staleness import StalenessCosts, SteadyStateWindow
from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.build import build_training_timeline
from raypipe.schedules.plan import PassCosts, Plan, Segment, StageForecast
from raypipe.schedules.program import Instruction, MessageKey, MessageKind, Op, repeat_round
from raypipe.schedules.simulate import Simulation, simulate


def forecast_plan(plan: Plan, costs: CostModel) -> tuple[Plan, Simulation]:
    """Return `plan` with its `forecast` and `step_seconds` filled in, and the simulation that they come from."""
    forecaster_class = _AsyncForecaster if plan.schedule == ASYNC_SCHEDULE else _Forecaster
    forecaster = forecaster_class(plan, costs)
    simulation, step_seconds = forecaster.simulate_step()

    weights = costs.job.graph.weights
    stage_forecasts = []
    for stage, names in enumerate(forecaster.stage_weights):
        stage_forecasts.append(
            StageForecast(
                parameters=sum(weights[name].numel for name in names),
                memory=round(forecaster.compute_fixed_bytes(stage) + simulation.peak_bytes[stage]),
                idle=simulation.idle[stage],
                link_memory=forecaster.compute_link_bytes(stage),
            )
        )
    return replace(plan, forecast=tuple(stage_forecasts), step_seconds=step_seconds), simulation


def compute_excess_bytes(plan: Plan, memory: Sequence[int]) -> list[int]:
    """Return the bytes by which each stage's forecast exceeds its `memory`, or 0 for a stage that fits."""
    return [
        max(0, stage.memory + stage.link_memory - limit) for stage, limit in zip(plan.forecast, memory, strict=True)
    ]


class _SegmentCost(NamedTuple):
    """The time and the memory of one segment on one micro-batch. The sizes are totals of those in `UnitCounts`."""

    seconds: PassCosts
    recompute: bool
    is_last: bool
    input_bytes: float
    saved_bytes: float
    split_saved_bytes: float
    deferred_bytes: float
    scratch_bytes: float
    split_scratch_bytes: float

    def compute_seconds(self, instruction: Instruction) -> float:
        """Return the duration of one of the segment's passes."""
        if instruction.op is Op.FORWARD:
            if self.recompute and self.is_last:  # no stage waits for its output, so it only runs with the backward pass
                return 0.0
            return self.seconds.forward
        if instruction.op is Op.BACKWARD:
            seconds = self.seconds.input_grads
            if not instruction.defers_weight_grads:
                seconds += self.seconds.weight_grads
            if self.recompute:
                seconds += self.seconds.forward
            return seconds
        return self.seconds.weight_grads

    def compute_memory(self, instruction: Instruction) -> tuple[float, float]:
        """Return the bytes that one of the segment's passes adds at its peak, and those it has added when it ends."""
        if instruction.defers_weight_grads:
            saved_bytes = self.split_saved_bytes
            deferred_bytes = self.deferred_bytes
            scratch_bytes = self.split_scratch_bytes
        else:
            saved_bytes = self.saved_bytes
            deferred_bytes = 0.0
            scratch_bytes = self.scratch_bytes
        held_between_passes = self.input_bytes
        if not self.recompute:
            held_between_passes += saved_bytes

        if instruction.op is Op.FORWARD:
            return held_between_passes + scratch_bytes, held_between_passes
        if instruction.op is Op.BACKWARD:
            held_during_backward = self.input_bytes + max(saved_bytes, deferred_bytes)
            return held_during_backward - held_between_passes + scratch_bytes, deferred_bytes - held_between_passes
        return 0.0, -self.deferred_bytes


class _Forecaster:
    """Gives the simulator the cost of each instruction and message of a synchronous plan."""

    def __init__(self, plan: Plan, costs: CostModel) -> None:
        self.plan = plan
        self.costs = costs
        self.stage_weights: list[set[str]] = []
        for stage in range(plan.stages):
            segments = [segment for segment in plan.segments if segment.stage == stage]
            self.stage_weights.append(costs.job.graph.parameter_names(segments))
        self._trained_numel = [costs.count_trained(names) for names in self.stage_weights]
        self._segment_costs = [_compute_segment_cost(segment, costs) for segment in plan.segments]
        self._activation_bytes = _compute_activation_bytes(plan, costs)
        self._one_round = [timed.instruction for timed in build_training_timeline(plan)]

    def simulate_step(self) -> tuple[Simulation, float]:
        """Return the simulation of the plan, and the seconds of one step."""
        simulation = self._simulate(self._one_round)
        return simulation, simulation.seconds

    def compute_fixed_bytes(self, stage: int) -> int:
        """Return the memory that a stage holds throughout a step."""
        return self.costs.baseline_bytes[stage] + self.costs.sum_resident_bytes(self.stage_weights[stage])

    def compute_link_bytes(self, stage: int) -> int:
        """Return the memory of a stage's communicators: one for each link, and one for its replicas."""
        if not self.costs.bytes_per_link:
            return 0
        communicators = sum(stage in link for link in self._links) + int(self.plan.replicas > 1)
        return communicators * self.costs.bytes_per_link

    @cached_property
    def _links(self) -> set[tuple[int, int]]:
        """The (sender, receiver) pairs of stages. Generating adds one from the last segment to the first."""
        senders = {}
        for instruction in self._one_round:
            senders.update(dict.fromkeys(instruction.outputs, instruction.stage))
        links = {(self.plan.placement[-1], self.plan.placement[0])}
        for instruction in self._one_round:
            links.update((senders[key], instruction.stage) for key in instruction.inputs if key in senders)
        return {(sender, receiver) for sender, receiver in links if sender != receiver}

    def _simulate(self, instructions: list[Instruction]) -> Simulation:
        return simulate(
            instructions,
            self.plan.stages,
            seconds=self._compute_seconds,
            transfer_seconds=self._compute_transfer_seconds,
            memory=self._compute_memory,
        )

    def _get_segment_cost(self, instruction: Instruction) -> _SegmentCost:
        return self._segment_costs[instruction.segment or 0]

    def _compute_seconds(self, instruction: Instruction) -> float:
        if instruction.micro is not None:
            return self._get_segment_cost(instruction).compute_seconds(instruction)

        stage = instruction.stage
        update_seconds = self.costs.timings[stage].update_seconds
        if instruction.op is Op.WAIT_ALL_REDUCE:
            # The all-reduce overlaps with the stage's last weight gradients, which are those of its first segment.
            first_segment = self.plan.segments_on(stage)[0]
            overlap_seconds = self._segment_costs[first_segment].seconds.weight_grads
            return max(0.0, self._compute_all_reduce_seconds(stage, self._trained_numel[stage]) - overlap_seconds)
        if instruction.op is Op.SUM_TIED_GRADS:
            # Adding another stage's gradients is taken to cost half as much as updating their weights.
            added_parameters = sum(self._count_tied_parameters({stage, key.source}) for key in instruction.inputs)
            return added_parameters * update_seconds / 2
        if instruction.op is Op.STEP:
            return self._trained_numel[stage] * update_seconds
        return 0.0

    def _compute_all_reduce_seconds(self, stage: int, parameters: int) -> float:
        """Return the time of a ring all-reduce, in which each replica sends nearly all of its gradients twice."""
        sent_bytes = 2 * FP32_BYTES * parameters * (1 - 1 / self.plan.replicas)
        next_replica = stage + self.plan.stages
        return self.costs.link_speed(stage, next_replica).seconds(sent_bytes)

    def _compute_transfer_seconds(self, key: MessageKey, sender: int, receiver: int) -> float:
        if key.kind is MessageKind.ACTIVATIONS:
            size = self._activation_bytes.get((key.source, key.target), 0.0)
        elif key.kind is MessageKind.GRADIENTS:
            size = self._activation_bytes.get((key.target, key.source), 0.0)
        elif key.kind in (MessageKind.TIED_PART, MessageKind.TIED_SUM):
            size = FP32_BYTES * self._count_tied_parameters({sender, receiver})
        else:
            size = 0
        return self.costs.link_speed(sender, receiver).seconds(size)

    def _compute_memory(self, instruction: Instruction) -> tuple[float, float]:
        if instruction.micro is not None:
            return self._get_segment_cost(instruction).compute_memory(instruction)

        stage = instruction.stage
        if instruction.op is Op.STEP:
            weights = self.costs.job.graph.weights
            trained_sizes = [weights[name].numel for name in self.stage_weights[stage] if weights[name].trained]
            scratch_copies = OPTIMIZERS[self.costs.job.config.optimizer.name].scratch_copies
            scratch_parameters = max(trained_sizes, default=0) * scratch_copies + self._count_tied_parameters({stage})
            return FP32_BYTES * scratch_parameters, 0
        if instruction.op is Op.START_ALL_REDUCE:
            return min(BUCKET_BYTES, FP32_BYTES * self._trained_numel[stage]), 0
        return 0, 0

    def _count_tied_parameters(self, stages: set[int]) -> int:
        """Return the number of trained tied parameters of which all of `stages` hold a copy."""
        return sum(self.costs.count_trained(tie.parameters) for tie in self.plan.ties if stages.issubset(tie.stages))


class _AsyncForecaster(_Forecaster):
    """Adds what an asynchronous algorithm costs, and measures a step while the pipeline is full."""

    def __init__(self, plan: Plan, costs: CostModel) -> None:
        super().__init__(plan, costs)
        self._staleness = StalenessCosts(costs.job, plan)
        self._recomputing_costs = [cost._replace(recompute=True) for cost in self._segment_costs]

    def simulate_step(self) -> tuple[Simulation, float]:
        window = SteadyStateWindow(self.plan)
        simulation = window.crop(self._simulate(repeat_round(self._one_round, window.simulated_steps)))
        return simulation, simulation.seconds / len(window.steps)

    def compute_fixed_bytes(self, stage: int) -> int:
        return super().compute_fixed_bytes(stage) + self._staleness.compute_extra_bytes(stage)

    def _compute_memory(self, instruction: Instruction) -> tuple[float, float]:
        added_at_peak, added_at_end = super()._compute_memory(instruction)
        # A prediction comes before its pass allocates anything, and a penalty after the activations are freed.
        return max(added_at_peak, self._staleness.get_transient_bytes(instruction)), added_at_end

    def _get_segment_cost(self, instruction: Instruction) -> _SegmentCost:
        if self._staleness.repeats_forward(instruction):
            return self._recomputing_costs[instruction.segment or 0]
        return self._segment_costs[instruction.segment or 0]

    def _compute_seconds(self, instruction: Instruction) -> float:
        stage = instruction.stage
        if instruction.op is Op.WAIT_ALL_REDUCE:
            return self._compute_all_reduce_seconds(stage, self._staleness.owned_numel[instruction.segment or 0])
        seconds = self._staleness.count_parameter_updates(instruction) * self.costs.timings[stage].update_seconds
        if instruction.micro is not None:
            seconds += self._get_segment_cost(instruction).compute_seconds(instruction)
        return seconds


def _compute_segment_cost(segment: Segment, costs: CostModel) -> _SegmentCost:
    graph = costs.job.graph
    measured = sum_pass_costs(costs.timings[segment.stage].units[segment.first : segment.end])
    seconds = PassCosts(
        forward=measured.forward * costs.typical_scale + PASS_OVERHEAD_SECONDS + SKIPPED_UNIT_SECONDS * segment.first,
        input_grads=measured.input_grads * costs.typical_scale,
        weight_grads=measured.weight_grads * costs.typical_scale,
    )

    received_bytes = 0
    for unit, position in graph.activations_needed(segment.first, segment.end):
        received_bytes += costs.largest_counts[unit].output_bytes_at(position)
    counts = costs.largest_counts[segment.first : segment.end]
    scale = costs.largest_scale
    return _SegmentCost(
        seconds=seconds,
        recompute=segment.recompute,
        is_last=segment.end == len(graph.units),
        input_bytes=2 * received_bytes * scale,  # the model gets a copy of what is received
        saved_bytes=sum(unit.saved_bytes for unit in counts) * scale,
        split_saved_bytes=sum(unit.split_saved_bytes for unit in counts) * scale,
        deferred_bytes=sum(unit.deferred_bytes for unit in counts) * scale,
        scratch_bytes=max(unit.scratch_bytes for unit in counts) * scale,
        split_scratch_bytes=max(unit.split_scratch_bytes for unit in counts) * scale,
    )


def _compute_activation_bytes(plan: Plan, costs: CostModel) -> dict[tuple[int, int], float]:
    """Return the bytes of a typical micro-batch's activations that pass between segments, by (source, target)."""
    segment_of_unit = []
    for index, segment in enumerate(plan.segments):
        segment_of_unit += [index] * (segment.end - segment.first)

    sizes: dict[tuple[int, int], float] = {}
    for target, segment in enumerate(plan.segments):
        for unit, position in costs.job.graph.activations_needed(segment.first, segment.end):
            source = segment_of_unit[unit]
            size = costs.typical_counts[unit].output_bytes_at(position) * costs.typical_scale
            sizes[source, target] = sizes.get((source, target), 0.0) + size
    return sizes
