"""Asynchronous training: each segment steps by itself, while later micro-batches are already in the pipeline.

The pipeline is never flushed, so it has no bubble, but a segment's weights change between a micro-batch's two passes.
Here is the first of three segments with agg=1, where F2 is the forward pass of slot 2 and S is an optimizer step:

    work               F0  F1  F2  B0 S  F3  B1 S  F4  B2 S  F5  B3 S
    current weights    w0  w0  w0  w0    w1  w1    w2  w2    w3  w3

Slot 3 runs forward on w1, and backward when the weights are w3. Its staleness is two steps, and its gap is the distance
from w1 to w3. The algorithms (schedules/algorithms.py) combine these answers to that:

- Recomputation, the default: B3 repeats the forward pass on w3, and backpropagates through that.
- Weight stashing: w1 is kept, and B3 uses it.
- Weight prediction: F3 runs not on w1, but on an estimate of w3 that comes from running the optimizer ahead.
- The gap penalty: the gradient of B3 shrinks by how far each weight has moved since F3.
- Delay (2BW): all micro-batches of a step use the weights from one step earlier, in both passes.

Passes of different steps interleave, so gradients do not accumulate on the optimizer's parameters. They accumulate by
step in a `ParamGroup` (weight_versions.py), and move to the optimizer just before `_step_optimizer` needs them.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from raypipe.engine.batches import Batch
from raypipe.engine.job import Job
from raypipe.engine.passes import MicroBatchState
from raypipe.engine.replicas import ReplicaReducer
from raypipe.engine.step_meter import StepStats
from raypipe.engine.updater import InstructionHandler
from raypipe.engine.weight_versions import NamedTensors, ParamGroup, WeightVersion
from raypipe.errors import SplitError
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.optim.delay_compensation import GapPenalty, predict_weights
from raypipe.optim.lr_schedules import compute_lr
from raypipe.optim.numerics import squared_norm
from raypipe.optim.optimizers import StageOptimizer
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS, Predictor
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op
from raypipe.transports.base import Message, StageCoroutine


@dataclass
class _StepTotals:
    """The statistics of one step, accumulated over this stage's segments."""

    loss: Tensor
    squared_grad_norm: Tensor
    staleness: dict[int, int] = field(default_factory=dict)
    """For each slot, the max staleness of any segment."""
    squared_gaps: dict[int, Tensor] = field(default_factory=dict)
    """For each slot, the squared gap, summed over the segments."""


class AsynchronousUpdater:
    """The `Updater` of the algorithms that never flush the pipeline."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        stage: int,
        model: nn.Module,
        optimizer: StageOptimizer,
        grad_queue: WeightGradQueue,
        reducer: ReplicaReducer | None,
        device: torch.device,
    ) -> None:
        self.job = job
        self.plan = plan
        self.optimizer = optimizer
        self.grad_queue = grad_queue
        self.device = device
        self.algorithm = ASYNC_ALGORITHMS[job.config.alg]
        self.penalty = GapPenalty(optimizer) if self.algorithm.penalty else None
        self.handlers: dict[Op, InstructionHandler] = {
            Op.START_ALL_REDUCE: self._start_all_reduce,
            Op.STEP: self._step_optimizer,
        }
        self._segments = plan.segments_on(stage)
        self._keeps_forward_weights = self.algorithm.keeps_forward_weights(job.config.log_gap)

        self.param_groups: list[ParamGroup] = []
        for segments, names in job.graph.param_groups(plan.segments).items():
            if segments[0] in self._segments:
                specs = {name: job.graph.weights[name] for name in names}
                self.param_groups.append(ParamGroup(model, specs, segments))

        self._owned_groups: dict[int, list[ParamGroup]] = {}
        """The groups that each segment steps."""
        self._model_fractions: dict[int, float] = {}
        """The fraction of the model's trained weights that each segment steps, which sets its limit for clipping."""
        self._reducers: dict[int, ReplicaReducer] = {}
        """The reducer of each segment's gradients. Empty if there is only one replica."""
        trained_numel = sum(spec.numel for spec in job.graph.weights.values() if spec.trained)
        for segment in self._segments:
            self._owned_groups[segment] = [group for group in self.param_groups if group.owner == segment]
            parameters: list[Tensor] = []
            for group in self._owned_groups[segment]:
                parameters.extend(group.parameters.values())
            self._model_fractions[segment] = sum(parameter.numel() for parameter in parameters) / trained_numel
            if reducer is not None:
                self._reducers[segment] = reducer.for_parameters(parameters)

        self._open_versions: dict[tuple[int, int], list[WeightVersion]] = {}
        """The weights on which each (segment, slot) runs backward, until it has its weight gradients."""
        self._step_totals: dict[int, _StepTotals] = defaultdict(lambda: _StepTotals(self._new_zero(), self._new_zero()))

    def begin_stretch(self) -> None:
        """Take the parameters as they are now as the first version of the stretch."""
        for group in self.param_groups:
            group.refresh_current_weights()

    @contextmanager
    def forward_context(self, instruction: Instruction, batch: Batch, state: MicroBatchState) -> Iterator[None]:
        """Run a forward pass on the weights that the algorithm chooses, and stash them if they are needed later."""
        segment, slot = self._segment_and_slot(instruction)
        owned_groups = self._owned_groups[segment]
        is_stale = self._staleness(segment, slot) > 0
        state.force_recompute = is_stale and not self.algorithm.stash and bool(owned_groups)

        chosen_weights = {group: self._choose_forward_weights(group, slot, batch) for group in owned_groups}
        for group, weights in chosen_weights.items():
            if self._keeps_forward_weights or group.is_tied:
                group.stashed_weights[slot] = weights
        versions = self._make_versions(segment, slot, chosen_weights)
        if not state.force_recompute:
            self._open_versions[segment, slot] = versions
        # The loss adds to the head's gradient as it goes. The last segment's backward pass follows at once.
        with self._use_versions(versions, slot, accumulate_grads=self._is_last(segment)):
            yield

    @contextmanager
    def backward_context(self, instruction: Instruction, state: MicroBatchState) -> Iterator[None]:
        """Run a backward pass on the weights of its forward pass, or on the current ones if it recomputes that pass."""
        segment, slot = self._segment_and_slot(instruction)
        if state.force_recompute:
            current_weights = {group: group.current_weights for group in self._owned_groups[segment]}
            self._open_versions[segment, slot] = self._make_versions(segment, slot, current_weights)
        with self._use_versions(self._open_versions[segment, slot], slot, accumulate_grads=True):
            yield
        if state.loss is not None:
            self._step_totals[instruction.step].loss += state.loss

    def after_weight_grads(self, instruction: Instruction, batch: Batch) -> None:
        """Release a micro-batch's weights, measure its gap, and add its gradients, penalized, to those of its step."""
        segment, slot = self._segment_and_slot(instruction)
        self._close_versions(segment, slot)

        totals = self._step_totals[instruction.step]
        staleness = self._staleness(segment, slot) if self._owned_groups[segment] else 0
        totals.staleness[slot] = max(staleness, totals.staleness.get(slot, 0))
        for group in self._owned_groups[segment]:
            forward_weights = group.stashed_weights.pop(slot, None)
            slot_grads = group.slot_grads.pop(slot, {})
            if forward_weights is not None and staleness:
                squared_gap = group.compute_squared_gap(self._weights_key(segment, slot), forward_weights)
                totals.squared_gaps[slot] = totals.squared_gaps.get(slot, 0) + squared_gap
                if self.penalty is not None:
                    step_fraction = 1 / batch.total_micro_batches
                    self.penalty.apply(slot_grads, group.current_weights, forward_weights, step_fraction)
            _add_grads(group.step_grads.setdefault(instruction.step, {}), slot_grads)

    def wait_for_all_reduce(self, instruction: Instruction) -> StageCoroutine:
        """Wait until a segment's gradients have been summed over the replicas."""
        assert instruction.segment is not None
        return self._reducers[instruction.segment].wait_for_all_reduce()

    def pop_step_stats(self, instruction: Instruction) -> StepStats | None:
        """Return the statistics of a step once the stage's earliest segment, which is the last to step, has done so."""
        if instruction.segment != self._segments[0]:
            return None
        totals = self._step_totals.pop(instruction.step)
        slot_count = max(len(totals.staleness), 1)
        mean_gap = None
        if self._keeps_forward_weights:
            gaps = [squared_gap.sqrt() for squared_gap in totals.squared_gaps.values()]
            mean_gap = sum(gaps, self._new_zero()) / slot_count
        return StepStats(
            loss=totals.loss,
            grad_norm=totals.squared_grad_norm.sqrt(),
            gap=mean_gap,
            staleness=sum(totals.staleness.values()) / slot_count,
        )

    def end_stretch(self) -> None:
        """Free the predicted and delayed weights, which no forward pass will use now."""
        for group in self.param_groups:
            group.upcoming_weights.clear()

    def get_parameter_states(self) -> dict[str, dict[str, Tensor]]:
        """Return the state of the optimizer and of the gap penalty for each trained parameter."""
        states = {name: self.optimizer.get_state(name) for name in self.optimizer.parameters}
        if self.penalty is not None:
            for name, penalty_state in self.penalty.state.items():
                states[name].update(penalty_state)
        return states

    def load_parameter_state(self, name: str, state: dict[str, Tensor]) -> None:
        """Load the state of the optimizer and of the gap penalty for the parameter `name`."""
        if self.penalty is not None:
            state = self.penalty.load_state(name, state)
        self.optimizer.load_state(name, state)

    # The weights of a pass

    def _choose_forward_weights(self, group: ParamGroup, slot: int, batch: Batch) -> NamedTensors:
        """Return the weights on which `slot` runs forward: current, delayed or predicted."""
        weights_key = self._weights_key(group.owner, slot)
        staleness = self._staleness(group.owner, slot)
        if self.algorithm.predictor is None or not staleness:
            return group.upcoming_weights.get(weights_key, group.current_weights)
        if weights_key not in group.upcoming_weights:
            group.upcoming_weights.clear()  # first, so that two predictions are never in memory at once
            group.upcoming_weights[weights_key] = self._predict_weights(group, slot, staleness, batch)
        return group.upcoming_weights[weights_key]

    def _predict_weights(self, group: ParamGroup, slot: int, steps_ahead: int, batch: Batch) -> NamedTensors:
        """Return an estimate of a group's weights `steps_ahead` steps from now, when `slot` will run backward."""
        partial_grads: NamedTensors = {}
        if self.algorithm.predictor is Predictor.AGGREGATE:
            next_step = slot // self.plan.agg - steps_ahead
            for owned_group in self._owned_groups[group.owner]:  # all of them, since a segment is clipped as a whole
                partial_grads.update(owned_group.step_grads.get(next_step, {}))
        steps = range(batch.number - steps_ahead, batch.number)
        lrs = {step: compute_lr(self.job.config.optimizer, step, self.job.steps) for step in steps}
        grad_norm = squared_norm(list(partial_grads.values()), self.device).sqrt()
        model_fraction = self._model_fractions[group.owner]
        return predict_weights(self.optimizer, group.current_weights, lrs, partial_grads, grad_norm, model_fraction)

    def _make_versions(
        self, segment: int, slot: int, owned_weights: dict[ParamGroup, NamedTensors]
    ) -> list[WeightVersion]:
        """Return a version of every group that `segment` uses.

        A tied group that an earlier segment owns has the weights on which that segment ran `slot` forward.
        """
        versions = []
        for group in self.param_groups:
            if group in owned_weights:
                versions.append(WeightVersion(group, owned_weights[group], self.grad_queue))
            elif segment in group.segments:
                versions.append(WeightVersion(group, group.stashed_weights[slot], self.grad_queue))
        return versions

    @contextmanager
    def _use_versions(self, versions: list[WeightVersion], slot: int, accumulate_grads: bool) -> Iterator[None]:
        """Put `versions` into the model for the duration of a pass."""
        with ExitStack() as stack:
            for version in versions:
                stack.enter_context(version.swap_into_model())
                if accumulate_grads:
                    version.accumulate_grads_into(self._choose_accumulator(version.group, slot))
            yield

    def _choose_accumulator(self, group: ParamGroup, slot: int) -> NamedTensors:
        """Return where a slot's gradients accumulate: with the rest of its step, unless they must be kept separate."""
        will_be_penalized = self.algorithm.penalty and self._staleness(group.owner, slot) > 0
        # A later segment's part of a tied gradient comes early, and a prediction must not see it before the rest.
        could_leak_into_prediction = self.algorithm.predictor is Predictor.AGGREGATE and group.is_tied
        if will_be_penalized or could_leak_into_prediction:
            return group.slot_grads.setdefault(slot, {})
        return group.step_grads.setdefault(slot // self.plan.agg, {})

    def _close_versions(self, segment: int, slot: int) -> None:
        """Release the weights of a finished backward pass."""
        for version in self._open_versions.pop((segment, slot)):
            version.close()
            group = version.group
            # Weights that were stashed only for the later users of a tie are needed until the earliest of those has
            # run backward. The owner itself recomputes on the current weights.
            if not self._keeps_forward_weights and group.is_tied and group.segments[1] == segment:
                del group.stashed_weights[slot]

    # The end of a step

    def _start_all_reduce(self, instruction: Instruction, batch: Batch, inputs: list[Message]) -> list[Message]:
        segment = instruction.segment
        assert segment is not None
        self._move_grads_to_optimizer(segment, instruction.step)
        loss = self._step_totals[instruction.step].loss if self._is_last(segment) else self._new_zero()
        self._reducers[segment].start_all_reduce(loss)
        return []

    def _step_optimizer(self, instruction: Instruction, batch: Batch, inputs: list[Message]) -> list[Message]:
        """Update the weights of one segment, clipped by its own gradient norm."""
        segment = instruction.segment
        assert segment is not None
        if not self._reducers:  # otherwise the all-reduce has moved them
            self._move_grads_to_optimizer(segment, instruction.step)

        totals = self._step_totals[instruction.step]
        squared_grad_norm = self._compute_squared_grad_norm(segment)
        if self._is_last(segment):  # zero times a loss that is not finite is NaN, which skips the step
            squared_grad_norm = squared_grad_norm + 0 * totals.loss
        totals.squared_grad_norm += squared_grad_norm

        penalty = None if self._is_last(segment) else self.penalty  # the last segment is never stale
        old_weights = self._prepare_groups_for_step(segment, instruction.step, penalty)
        if self._owned_groups[segment] and batch.label_count and batch.lr is not None:
            grad_norm = squared_grad_norm.sqrt()
            model_fraction = self._model_fractions[segment]
            if penalty is None:
                self.optimizer.step(batch.number, batch.lr, grad_norm, model_fraction=model_fraction)
            else:
                with penalty.observe_step(old_weights, self.optimizer.compute_clip_divisor(grad_norm, model_fraction)):
                    self.optimizer.step(batch.number, batch.lr, grad_norm, model_fraction=model_fraction)
        self.optimizer.zero_grad()
        return []

    def _move_grads_to_optimizer(self, segment: int, step: int) -> None:
        """Give the optimizer a segment's gradients of `step`. It then has no others, so it steps only that segment."""
        for name, parameter in self.optimizer.parameters.items():
            if parameter.grad is not None:  # a pass has reached the optimizer's own parameter
                raise SplitError(f"The model holds {name} outside its modules, so it has no versions. Use alg=sync.")
        for group in self._owned_groups[segment]:
            for name, gradient in group.step_grads.pop(step, {}).items():
                group.parameters[name].grad = gradient

    def _compute_squared_grad_norm(self, segment: int) -> Tensor:
        gradients = []
        for group in self._owned_groups[segment]:
            for parameter in group.parameters.values():
                if parameter.grad is not None:
                    gradients.append(parameter.grad)
        return squared_norm(gradients, self.device)

    def _prepare_groups_for_step(self, segment: int, step: int, penalty: GapPenalty | None) -> NamedTensors:
        """Protect the versions that must outlive a segment's step, and return its weights from before the step."""
        keep_old_weights = self.algorithm.delayed or (penalty is not None and penalty.needs_old_weights)
        old_weights: NamedTensors = {}
        for group in self._owned_groups[segment]:
            group.upcoming_weights.clear()
            group_weights = group.prepare_for_step(keep_old_weights)
            old_weights.update(group_weights)
            if self.algorithm.delayed:
                group.upcoming_weights[step] = group_weights  # an unpredicted version's key is its number
        return old_weights

    # Positions in the pipeline

    def _segment_and_slot(self, instruction: Instruction) -> tuple[int, int]:
        assert instruction.segment is not None
        return instruction.segment, instruction.slot(self.plan.agg)

    def _is_last(self, segment: int) -> bool:
        return segment == len(self.plan.segments) - 1

    def _staleness(self, segment: int, slot: int) -> int:
        return self.algorithm.staleness(slot, self.plan.depth(segment), self.plan.agg)

    def _weights_key(self, segment: int, slot: int) -> Hashable:
        return self.algorithm.weights_key(slot, self.plan.depth(segment), self.plan.agg)

    def _new_zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)


def _add_grads(accumulator: NamedTensors, gradients: NamedTensors) -> None:
    for name, gradient in gradients.items():
        if name in accumulator:
            accumulator[name].add_(gradient)
        else:
            accumulator[name] = gradient
