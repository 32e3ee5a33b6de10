"""Predicts what a plan will cost, by simulating it: its step time, and each stage's memory and idle time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean

from raypipe.engine.replicas import BUCKET_BYTES
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.planner.costs import CostModel, WeightBytes
from raypipe.planner.segment_costs import SegmentCost, compute_segment_cost
from raypipe.planner.staleness import StalenessCosts, SteadyStateWindow
from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.build import build_training_timeline
from raypipe.schedules.plan import Plan, Segment, StageForecast
from raypipe.schedules.program import Instruction, MessageKey, MessageKind, Op, repeat_round
from raypipe.schedules.simulate import Simulation, simulate

_AVERAGED_MICRO_BATCHES = 128

SegmentCosts = Callable[[Segment], SegmentCost]
"""`compute_segment_cost` for one cost model. A search gives one that remembers its results."""


def make_forecaster(plan: Plan, costs: CostModel, segment_costs: SegmentCosts | None = None) -> "Forecaster":
    """Return a forecaster for `plan`, and for any plan that differs from it only in what it recomputes."""
    forecaster_class = _AsyncForecaster if plan.schedule == ASYNC_SCHEDULE else Forecaster
    return forecaster_class(plan, costs, segment_costs or partial(compute_segment_cost, costs=costs))


def average_over_steps(plan: Plan, costs: CostModel, segment_costs: SegmentCosts) -> Plan:
    """Return `plan` with the mean time of several real steps. They wait longer than a step of mean sizes would."""
    if len(set(costs.sampled_step_sizes)) <= 1 or plan.schedule == ASYNC_SCHEDULE:
        return plan
    step_sizes = costs.sampled_step_sizes[: max(1, _AVERAGED_MICRO_BATCHES // plan.agg)]
    # The total work stays that of the mean step, however few steps are simulated.
    scale = sum(costs.micro_batch_sizes) / fmean(map(sum, step_sizes))
    forecaster = make_forecaster(plan, costs, segment_costs)
    seconds = []
    for sizes in step_sizes:
        forecaster.micro_batch_sizes = tuple(size * scale for size in sizes)
        seconds.append(forecaster.forecast(plan)[0].step_seconds)
    busy_ratio = plan.step_seconds / fmean(seconds)
    forecast = tuple(replace(stage, idle=max(0.0, 1 - (1 - stage.idle) * busy_ratio)) for stage in plan.forecast)
    return replace(plan, step_seconds=fmean(seconds), forecast=forecast)


def compute_excess_bytes(plan: Plan, memory: Sequence[int]) -> list[int]:
    """Return the bytes by which each stage's forecast exceeds its `memory`, or 0 for a stage that fits."""
    return [
        max(0, stage.memory + stage.link_memory - limit) for stage, limit in zip(plan.forecast, memory, strict=True)
    ]


class Forecaster:
    """Gives the simulator the cost of each instruction and message of a synchronous plan."""

    def __init__(self, plan: Plan, costs: CostModel, segment_costs: SegmentCosts) -> None:
        self.plan = plan
        self.costs = costs
        self.micro_batch_sizes = costs.micro_batch_sizes
        self._compute_segment_cost = segment_costs
        self._segment_costs: list[SegmentCost] = []
        self._activation_bytes = _compute_activation_bytes(plan, costs)
        self._one_round = [timed.instruction for timed in build_training_timeline(plan)]

        self._numel = []
        self._trained_numel = []
        self._weight_bytes = []
        self._update_scratch_bytes = []
        config = costs.job.config
        for stage in range(plan.stages):
            names = costs.job.graph.parameter_names(segment for segment in plan.segments if segment.stage == stage)
            weights = [costs.job.graph.weights[name] for name in names]
            self._numel.append(sum(weight.numel for weight in weights))
            self._trained_numel.append(costs.count_trained(names))
            sizes = [WeightBytes(0, 0, 0), *(costs.weight_bytes[name] for name in names)]
            self._weight_bytes.append(WeightBytes._make(map(sum, zip(*sizes, strict=True))))
            scratch_bytes = 0
            for numel, dtype in {(weight.numel, weight.dtype) for weight in weights if weight.trained}:
                optimizer = OPTIMIZERS[config.optimizer.name]
                scratch_bytes = max(scratch_bytes, optimizer.count_scratch_bytes(numel, dtype, config.device))
            self._update_scratch_bytes.append(scratch_bytes)

    def forecast(self, plan: Plan) -> tuple[Plan, Simulation]:
        """Return `plan` with its `forecast` and `step_seconds` filled in, and the simulation that they come from."""
        self._segment_costs = list(map(self._compute_segment_cost, plan.segments))
        simulation, step_seconds = self._simulate_step()
        stage_forecasts = []
        for stage, sizes in enumerate(self._weight_bytes):
            copy_bytes = self._compute_copy_bytes(stage)
            activation_bytes = round(simulation.peak_bytes[stage])
            cache_bytes = self.costs.cache_sizes.count_stage_bytes(plan, stage)
            if self.costs.job.graph.units_needing_grad:  # the caches take the room of what training saves
                activation_bytes = max(activation_bytes, cache_bytes)
            else:
                activation_bytes += cache_bytes
            stage_forecasts.append(
                StageForecast(
                    parameters=self._numel[stage],
                    memory=self.costs.baseline_bytes[stage] + sum(sizes) + copy_bytes + activation_bytes,
                    idle=simulation.idle[stage],
                    link_memory=self.compute_link_bytes(stage),
                    weight_memory=sizes.weights + copy_bytes,
                    gradient_memory=sizes.gradients,
                    optimizer_memory=sizes.optimizer_state,
                    activation_memory=activation_bytes,
                )
            )
        return replace(plan, forecast=tuple(stage_forecasts), step_seconds=step_seconds), simulation

    def _simulate_step(self) -> tuple[Simulation, float]:
        """Return the simulation of the plan, and the seconds of one step."""
        simulation = self._simulate(self._one_round)
        return simulation, simulation.seconds

    def _compute_copy_bytes(self, stage: int) -> int:
        """Return the memory that a stage holds beyond one set of weights, their gradients and the optimizer state."""
        return 0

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
            transfer_seconds=self.compute_transfer_seconds,
            memory=self._compute_memory,
        )

    def _get_segment_cost(self, instruction: Instruction) -> SegmentCost:
        return self._segment_costs[instruction.segment or 0]

    def _get_size(self, micro: int | None) -> float:
        return 1.0 if micro is None else self.micro_batch_sizes[micro]

    def _compute_seconds(self, instruction: Instruction) -> float:
        if instruction.micro is not None:
            return self._get_segment_cost(instruction).compute_seconds(instruction) * self._get_size(instruction.micro)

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
        sent_bytes = 2 * self.costs.bytes_per_gradient * parameters * (1 - 1 / self.plan.replicas)
        next_replica = stage + self.plan.stages
        return self.costs.link_speed(stage, next_replica).seconds(sent_bytes)

    def compute_transfer_seconds(self, key: MessageKey, sender: int, receiver: int) -> float:
        """Return the time that a message spends on its link."""
        if key.kind is MessageKind.ACTIVATIONS:
            size = self._activation_bytes.get((key.source, key.target), 0.0)
        elif key.kind is MessageKind.GRADIENTS:
            size = self._activation_bytes.get((key.target, key.source), 0.0)
        elif key.kind in (MessageKind.TIED_PART, MessageKind.TIED_SUM):
            size = self.costs.bytes_per_gradient * self._count_tied_parameters({sender, receiver})
        else:
            size = 0
        return self.costs.link_speed(sender, receiver).seconds(size * self._get_size(key.micro))

    def _compute_memory(self, instruction: Instruction) -> tuple[float, float]:
        if instruction.micro is not None:
            return self._get_segment_cost(instruction).compute_memory(instruction)

        stage = instruction.stage
        if instruction.op is Op.STEP:
            tied_bytes = self.costs.bytes_per_gradient * self._count_tied_parameters({stage})
            return self._update_scratch_bytes[stage] + tied_bytes, 0
        if instruction.op is Op.START_ALL_REDUCE:
            return min(BUCKET_BYTES, self.costs.bytes_per_gradient * self._trained_numel[stage]), 0
        return 0, 0

    def _count_tied_parameters(self, stages: set[int]) -> int:
        """Return the number of trained tied parameters of which all of `stages` hold a copy."""
        return sum(self.costs.count_trained(tie.parameters) for tie in self.plan.ties if stages.issubset(tie.stages))


class _AsyncForecaster(Forecaster):
    """Adds what an asynchronous algorithm costs, and measures a step while the pipeline is full."""

    def __init__(self, plan: Plan, costs: CostModel, segment_costs: SegmentCosts) -> None:
        super().__init__(plan, costs, segment_costs)
        self._staleness = StalenessCosts(costs.job, plan)
        self._nested_costs: list[SegmentCost] = []

    def _simulate_step(self) -> tuple[Simulation, float]:
        self._nested_costs = [cost._replace(nested=True) for cost in self._segment_costs]
        window = SteadyStateWindow(self.plan)
        simulation = window.crop(self._simulate(repeat_round(self._one_round, window.simulated_steps)))
        return simulation, simulation.seconds / len(window.steps)

    def _compute_copy_bytes(self, stage: int) -> int:
        return self._staleness.compute_extra_bytes(stage)

    def _compute_memory(self, instruction: Instruction) -> tuple[float, float]:
        added_at_peak, added_at_end = super()._compute_memory(instruction)
        # A prediction comes before its pass allocates anything, and a penalty after the activations are freed.
        return max(added_at_peak, self._staleness.get_transient_bytes(instruction)), added_at_end

    def _get_segment_cost(self, instruction: Instruction) -> SegmentCost:
        if self._staleness.repeats_forward(instruction):
            return self._nested_costs[instruction.segment or 0]
        return self._segment_costs[instruction.segment or 0]

    def _compute_seconds(self, instruction: Instruction) -> float:
        stage = instruction.stage
        if instruction.op is Op.WAIT_ALL_REDUCE:
            return self._compute_all_reduce_seconds(stage, self._staleness.owned_numel[instruction.segment or 0])
        seconds = self._staleness.count_parameter_updates(instruction) * self.costs.timings[stage].update_seconds
        if instruction.micro is not None:
            pass_seconds = self._get_segment_cost(instruction).compute_seconds(instruction)
            seconds += pass_seconds * self._get_size(instruction.micro)
        return seconds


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
