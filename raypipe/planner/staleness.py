"""What an asynchronous algorithm adds to a forecast: copies of weights, predictions, and repeated forward passes."""

import math
from dataclasses import replace

from raypipe.engine.job import Job
from raypipe.optim.delay_compensation import PREDICTION_CHUNK_BYTES
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.partition.graph import WeightSpec
from raypipe.planner.costs import FP32_BYTES
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS, Predictor
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op, TimedInstruction
from raypipe.schedules.simulate import Simulation

# How long other work on a segment's weights takes, in optimizer steps on the same weights.
_COPY_STEPS = 0.3
_GAP_STEPS = 0.3  # measuring how far the weights have moved since a forward pass
_PREDICTION_STEPS = 1.0  # on top of one for each step that is predicted
_PENALTY_STEPS = 3.0  # penalizing the gradient of one micro-batch
_PENALTY_STATE_STEPS = 1.1  # updating the penalty's running mean


class StalenessCosts:
    """The time and the memory that the job's asynchronous algorithm needs under one plan."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self.job = job
        self.plan = plan
        self.algorithm = ASYNC_ALGORITHMS[job.config.alg]
        self._keeps_forward_weights = self.algorithm.keeps_forward_weights(job.config.log_gap)
        self._param_groups = job.graph.param_groups(plan.segments)
        self.owned_numel = [0] * len(plan.segments)
        """The number of trained parameters that each segment updates. A tied weight belongs to its first user."""
        self._scratch_bytes = [0] * len(plan.segments)
        for users, names in self._param_groups.items():
            weights = [job.graph.weights[name] for name in names]
            self.owned_numel[users[0]] += sum(weight.numel for weight in weights)
            scratch_bytes = self._compute_scratch_bytes(weights, plan.depth(users[0]))
            for segment in users:
                self._scratch_bytes[segment] = max(self._scratch_bytes[segment], scratch_bytes)

    def repeats_forward(self, instruction: Instruction) -> bool:
        """Return whether this micro-batch's forward pass is repeated on newer weights before its backward pass."""
        segment = instruction.segment or 0
        if self.algorithm.stash or not self.owned_numel[segment]:
            return False
        agg = self.plan.agg
        return self.algorithm.staleness(instruction.slot(agg), self.plan.depth(segment), agg) > 0

    def count_parameter_updates(self, instruction: Instruction) -> float:
        """Return an instruction's work on the weights, as the parameters that the optimizer updates in that time."""
        segment = instruction.segment or 0
        depth = self.plan.depth(segment)
        if instruction.op is Op.STEP:
            optimizer_steps = self._estimate_step_work(depth)
        elif instruction.op is Op.FORWARD:
            optimizer_steps = self._estimate_prediction_work(instruction.slot(self.plan.agg), depth)
        elif instruction.op is Op.WEIGHT_GRADS:
            optimizer_steps = self._estimate_gap_work(instruction.slot(self.plan.agg), depth)
        else:
            optimizer_steps = 0.0
        return optimizer_steps * self.owned_numel[segment]

    def compute_extra_bytes(self, stage: int) -> int:
        """Return the memory that a stage holds beyond one set of weights, their gradients and the optimizer state."""
        copy_bytes = 0
        scratch_bytes = 0
        fragmentation_bytes = 0
        for users, names in self._param_groups.items():
            if self.plan.segments[users[0]].stage != stage:
                continue
            weights = [self.job.graph.weights[name] for name in names]
            copy_bytes += self._count_copies(users) * sum(weight.nbytes for weight in weights)
            if self._is_penalized(self.plan.depth(users[0])):  # the penalty's running mean
                copy_bytes += FP32_BYTES * sum(weight.numel for weight in weights)
            if self.job.config.device == "cpu":  # scratch, versions and gradients come and go, and the heap keeps holes
                scratch_bytes = max(scratch_bytes, self._scratch_bytes[users[0]])
                fragmentation_bytes = max(fragmentation_bytes, FP32_BYTES * max(weight.numel for weight in weights))
        return copy_bytes + scratch_bytes + fragmentation_bytes

    def get_transient_bytes(self, instruction: Instruction) -> int:
        """Return what predicting or penalizing takes beside an instruction, unless `compute_extra_bytes` has it."""
        if self.job.config.device == "cpu":
            return 0
        return self._scratch_bytes[instruction.segment or 0]

    def _estimate_step_work(self, depth: int) -> float:
        """Return the cost of an optimizer step with the algorithm's bookkeeping, in plain optimizer steps."""
        work = 1.0
        if self.algorithm.delayed or (self._keeps_forward_weights and depth > 0):
            work += _COPY_STEPS
        if self._is_penalized(depth):
            work += _PENALTY_STATE_STEPS
        return work

    def _estimate_prediction_work(self, slot: int, depth: int) -> float:
        """Return the cost of predicting the weights for a forward pass, in optimizer steps."""
        if self.algorithm.predictor is None:
            return 0.0
        staleness = self.algorithm.staleness(slot, depth, self.plan.agg)
        if staleness and self._uses_new_weights(slot, depth):
            return _PREDICTION_STEPS + staleness
        return 0.0

    def _estimate_gap_work(self, slot: int, depth: int) -> float:
        """Return the cost of measuring a micro-batch's gap and of penalizing its gradient, in optimizer steps."""
        if not self.algorithm.staleness(slot, depth, self.plan.agg):
            return 0.0
        work = 0.0
        # The gap changes only when the forward weights do, or the current ones.
        if self._keeps_forward_weights and (slot % self.plan.agg == 0 or self._uses_new_weights(slot, depth)):
            work += _GAP_STEPS
        if self.algorithm.penalty:
            work += _PENALTY_STEPS
        return work

    def _uses_new_weights(self, slot: int, depth: int) -> bool:
        """Return whether a slot's forward pass uses other weights than that of the slot before it."""
        agg = self.plan.agg
        return self.algorithm.weights_key(slot, depth, agg) != self.algorithm.weights_key(slot - 1, depth, agg)

    def _is_penalized(self, depth: int) -> bool:
        return self.algorithm.penalty and depth > 0  # the last segment is never stale

    def _count_copies(self, users: tuple[int, ...]) -> int:
        """Return how many extra tensors of its own size are held for a weight that the segments `users` use."""
        agg = self.plan.agg
        depth = self.plan.depth(users[0])
        is_tied = len(users) > 1
        is_penalized = self._is_penalized(depth)

        copies = self.algorithm.max_weight_copies(depth, agg, kept=self._keeps_forward_weights or is_tied)
        separates_micro_batches = is_penalized or (is_tied and self.algorithm.predictor is Predictor.AGGREGATE)
        if separates_micro_batches and agg > 1:
            copies += 1  # a micro-batch's gradient is held apart from the step's sum
        if is_tied:
            # The last user's backward pass runs about half as many slots ahead of the first user's as the two are
            # segments apart. Its gradients wait for that long: one for each micro-batch, or one for each step.
            slots_ahead = (users[-1] - users[0] + 1) // 2
            copies += slots_ahead if separates_micro_batches else math.ceil(slots_ahead / agg)
        return copies

    def _compute_scratch_bytes(self, weights: list[WeightSpec], depth: int) -> int:
        """Return the memory that predicting or penalizing these weights takes while it runs."""
        largest = max(weights, key=lambda weight: weight.numel)
        scratch_bytes = 0
        if self.algorithm.predictor is not None and depth > 0:
            # A prediction copies the weights and their optimizer state one group at a time.
            optimizer = self.job.config.optimizer
            spec = OPTIMIZERS[optimizer.name]
            state_ratio = spec.count_state_bytes(optimizer, largest.shape) / max(largest.nbytes, 1)
            total_bytes = sum(weight.nbytes for weight in weights)
            group_bytes = min(max(largest.nbytes, PREDICTION_CHUNK_BYTES), total_bytes)
            scratch_bytes = round(group_bytes * (1 + state_ratio))
            scratch_bytes += spec.count_scratch_bytes(largest.numel, largest.dtype, self.job.config.device)
        if self._is_penalized(depth):
            scratch_bytes = max(scratch_bytes, 2 * FP32_BYTES * largest.numel)
        return scratch_bytes


class SteadyStateWindow:
    """The steps in the middle of a simulated stretch, after the pipeline has filled and before it drains."""

    def __init__(self, plan: Plan) -> None:
        steps_to_fill = math.ceil(len(plan.segments) / plan.agg)
        self.simulated_steps = 3 * steps_to_fill + 3
        """The length of the stretch to simulate."""
        self.steps = range(steps_to_fill + 1, 2 * steps_to_fill + 3)
        """The steps during which the pipeline is full."""

    def crop(self, simulation: Simulation) -> Simulation:
        """Return the part of `simulation` that lies in the window. A step ends when the first segment has updated."""
        step_ends = {}
        busy_seconds = [0.0] * len(simulation.idle)
        for instruction, start, end in simulation.timeline:
            if instruction.op is Op.STEP and instruction.segment == 0:
                step_ends[instruction.step] = end
            if instruction.step in self.steps:
                busy_seconds[instruction.stage] += end - start
        origin = step_ends[self.steps[0] - 1]
        seconds = step_ends[self.steps[-1]] - origin

        timeline = []
        for instruction, start, end in simulation.timeline:
            if origin < end and start < origin + seconds:
                timeline.append(TimedInstruction(instruction, max(start - origin, 0), min(end - origin, seconds)))
        idle = tuple(max(0.0, 1 - busy / seconds) for busy in busy_seconds)
        return replace(simulation, timeline=timeline, seconds=seconds, idle=idle)
