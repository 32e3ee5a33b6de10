"""Training with no flush: each segment steps by itself, while later micro-batches are already on their way."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from raypipe.engine.batches import Batch
from raypipe.engine.job import Job
from raypipe.engine.passes import MicroBatchState
from raypipe.engine.replicas import ReplicaReducer
from raypipe.engine.step_meter import StepStats
from raypipe.engine.updater import Action
from raypipe.engine.weight_versions import ParamGroup, Tensors, WeightVersion
from raypipe.errors import SplitError
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.optim.lr_schedules import learning_rate
from raypipe.optim.norm import squared_norm
from raypipe.optim.optimizers import StageOptimizer
from raypipe.optim.penalty import GapPenalty
from raypipe.optim.prediction import predict_weights
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS, Predictor
from raypipe.schedules.plan import Plan
from raypipe.schedules.program import Instruction, Op
from raypipe.transports.base import Message, StageCoroutine


@dataclass
class _Tally:
    """One step's numbers on one stage, as they come in."""

    loss: Tensor
    square: Tensor
    staleness: dict[int, int] = field(default_factory=dict)
    gaps: dict[int, Tensor] = field(default_factory=dict)
    """These two by slot: the most of any segment, and the square over all."""


class AsynchronousUpdater:
    def __init__(
        self,
        job: Job,
        plan: Plan,
        stage: int,
        model: nn.Module,
        optimizer: StageOptimizer,
        backlog: WeightGradQueue,
        replicas: ReplicaReducer | None,
        device: torch.device,
    ) -> None:
        self.job, self.plan, self.optimizer, self.backlog, self.device = job, plan, optimizer, backlog, device
        self.algorithm, self._own, weights = (
            ASYNC_ALGORITHMS[job.config.alg],
            plan.segments_on(stage),
            job.graph.weights,
        )
        self.penalty = GapPenalty(optimizer) if self.algorithm.penalty else None
        self.keeps = self.algorithm.keeps_forward_weights(job.config.log_gap)
        self.bundles = [
            ParamGroup(model, {name: weights[name] for name in names}, users)
            for users, names in job.graph.param_groups(plan.segments).items()
            if users[0] in self._own
        ]
        self._led = {index: [each for each in self.bundles if each.users[0] == index] for index in self._own}
        led = {
            index: [each for bundle in self._led[index] for each in bundle.parameters.values()] for index in self._own
        }
        trained = sum(weight.numel for weight in weights.values() if weight.trained)
        self._shares = {index: sum(each.numel() for each in own) / trained for index, own in led.items()}
        self._replicas = {index: replicas.of(own) for index, own in led.items()} if replicas else {}
        self._loans: dict[tuple[int, int], list[WeightVersion]] = {}
        self._tallies: dict[int, _Tally] = defaultdict(lambda: _Tally(self._zero(), self._zero()))
        self.actions: dict[Op, Action] = {Op.START_ALL_REDUCE: self._share, Op.STEP: self._step}

    @contextmanager
    def forward(self, instruction: Instruction, batch: Batch, flight: MicroBatchState) -> Iterator[None]:
        segment, slot = self._place(instruction)
        stale = self._staleness(segment, slot) > 0
        flight.recompute = stale and not self.algorithm.stash and bool(self._led[segment])
        chosen = {bundle: self._choose(bundle, slot, batch) for bundle in self._led[segment]}
        for bundle, version in chosen.items():
            if self.keeps or bundle.users[1:]:
                bundle.used[slot] = version
        loans = self._lend(segment, slot, chosen)
        if not flight.recompute:
            self._loans[segment, slot] = loans
        # The loss adds to the head's gradient as it goes. The last segment's backward pass follows at once.
        with self._running(loans, slot, adding=self.plan.depth(segment) == 0):
            yield

    @contextmanager
    def backward(self, instruction: Instruction, flight: MicroBatchState) -> Iterator[None]:
        segment, slot = self._place(instruction)
        if flight.recompute:
            self._loans[segment, slot] = self._lend(segment, slot, {each: each.current for each in self._led[segment]})
        with self._running(self._loans[segment, slot], slot, adding=True):
            yield
        if flight.loss is not None:
            self._tallies[instruction.step].loss += flight.loss

    def finish(self, instruction: Instruction, batch: Batch) -> None:
        (segment, slot), tally = self._place(instruction), self._tallies[instruction.step]
        for loan in self._loans.pop((segment, slot)):
            loan.close()
            if not self.keeps and loan.bundle.users[1:2] == (segment,):  # the last to go back on that version
                del loan.bundle.used[slot]
        staleness = self._staleness(segment, slot) if self._led[segment] else 0
        tally.staleness[slot] = max(staleness, tally.staleness.get(slot, 0))
        for bundle in self._led[segment]:
            used, apart = bundle.used.pop(slot, None), bundle.apart.pop(slot, {})
            if used is not None and staleness:
                source = self.algorithm.weights_key(slot, self.plan.depth(segment), self.plan.agg)
                tally.gaps[slot] = tally.gaps.get(slot, 0) + bundle.squared_gap(source, used)
                if self.penalty:
                    for name, gradient in apart.items():
                        self.penalty.apply(name, gradient, bundle.current[name], used[name], 1 / batch.parts)
            total = bundle.sums.setdefault(instruction.step, {})
            for name, gradient in apart.items():
                total[name] = total[name].add_(gradient) if name in total else gradient

    def gather(self, instruction: Instruction) -> StageCoroutine:
        return self._replicas[self._place(instruction)[0]].gather()

    def figures(self, instruction: Instruction) -> StepStats | None:
        if instruction.segment != self._own[0]:  # the earliest segment is the last to step
            return None
        tally = self._tallies.pop(instruction.step)
        slots = max(len(tally.staleness), 1)
        gap = sum((each.sqrt() for each in tally.gaps.values()), self._zero()) / slots if self.keeps else None
        return StepStats(tally.loss, tally.square.sqrt(), None, gap, sum(tally.staleness.values()) / slots)

    def begin(self) -> None:
        for bundle in self.bundles:
            bundle.begin()

    def drain(self) -> None:
        for bundle in self.bundles:
            bundle.spare.clear()

    def state(self) -> dict[str, dict[str, Tensor]]:
        extra = self.penalty.state if self.penalty else {}
        return {name: self.optimizer.state_of(name) | extra.get(name, {}) for name in self.optimizer.parameters}

    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        self.optimizer.restore(name, self.penalty.restore(name, state) if self.penalty else state)

    def _choose(self, bundle: ParamGroup, slot: int, batch: Batch) -> Tensors:
        """The weights of a forward pass."""
        segment, algorithm = bundle.users[0], self.algorithm
        source, ahead = (
            algorithm.weights_key(slot, self.plan.depth(segment), self.plan.agg),
            self._staleness(segment, slot),
        )
        if algorithm.predictor is None or not ahead:
            return bundle.spare.get(source, bundle.current)
        if source not in bundle.spare:
            bundle.spare.clear()
            steps, so_far = range(batch.number - ahead, batch.number), Tensors()
            if algorithm.predictor is Predictor.AGGREGATE:
                for each in self._led[segment]:
                    so_far |= each.sums.get(slot // self.plan.agg - ahead, {})
            rates = [learning_rate(self.job.config.optimizer, step, self.job.steps) for step in steps]
            norm = squared_norm(list(so_far.values()), self.device).sqrt()
            bundle.spare[source] = predict_weights(
                self.optimizer, bundle.current, rates, so_far, norm, self._shares[segment]
            )
        return bundle.spare[source]

    def _lend(self, segment: int, slot: int, led: dict[ParamGroup, Tensors]) -> list[WeightVersion]:
        """Tied weights that an earlier segment leads are those of that segment's forward pass."""
        users = (bundle for bundle in self.bundles if segment in bundle.users)
        return [
            WeightVersion(bundle, led[bundle] if bundle in led else bundle.used[slot], self.backlog) for bundle in users
        ]

    @contextmanager
    def _running(self, loans: list[WeightVersion], slot: int, adding: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for loan in loans:
                stack.enter_context(loan.in_model())
                if adding:
                    loan.add_to(self._sum_for(loan.bundle, slot))
            yield

    def _sum_for(self, bundle: ParamGroup, slot: int) -> Tensors:
        """A slot's gradient stays apart if it will be penalized, or if a prediction must not see a part of it early."""
        penalized = self.algorithm.penalty and self._staleness(bundle.users[0], slot)
        early = self.algorithm.predictor is Predictor.AGGREGATE and bundle.users[1:]
        if penalized or early:
            return bundle.apart.setdefault(slot, {})
        return bundle.sums.setdefault(slot // self.plan.agg, {})

    def _share(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        segment = self._hand_over(instruction)
        is_last = self.plan.depth(segment) == 0
        self._replicas[segment].share(self._tallies[instruction.step].loss if is_last else self._zero())
        return []

    def _step(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        segment = self._place(instruction)[0] if self._replicas else self._hand_over(instruction)
        bundles, share = self._led[segment], self._shares[segment]
        gradients = [each.grad for bundle in bundles for each in bundle.parameters.values() if each.grad is not None]
        square = squared_norm(gradients, self.device)
        if not self.plan.depth(segment):  # zero times a loss that is not finite is NaN, which skips the step
            square = square + 0 * self._tallies[instruction.step].loss
        self._tallies[instruction.step].square += square
        penalty = self.penalty if self.plan.depth(segment) else None  # the last segment is never stale
        before = Tensors()
        for bundle in bundles:
            bundle.spare.clear()
            old = bundle.make_way(copy=self.algorithm.delayed or bool(penalty and penalty.needs_old_weights))
            before |= old
            if self.algorithm.delayed:
                bundle.spare[instruction.step] = old
        if bundles and batch.label_count and batch.lr is not None:
            norm = square.sqrt()
            with penalty.watching(before, self.optimizer.divisor(norm, share)) if penalty else nullcontext():
                self.optimizer.step(batch.lr, norm, share=share)
        self.optimizer.zero_grad()
        return []

    def _hand_over(self, instruction: Instruction) -> int:
        """Give the optimizer a segment's gradients of this step, and no others. Return the segment."""
        segment = self._place(instruction)[0]
        if stray := [name for name, each in self.optimizer.parameters.items() if each.grad is not None]:
            raise SplitError(f"The model holds {stray[0]} outside its modules, so it has no versions. Use alg=sync.")
        for bundle in self._led[segment]:
            for name, gradient in bundle.sums.pop(instruction.step, {}).items():
                bundle.parameters[name].grad = gradient
        return segment

    def _place(self, instruction: Instruction) -> tuple[int, int]:
        """Its segment and its slot."""
        assert instruction.segment is not None
        return instruction.segment, instruction.slot(self.plan.agg)

    def _staleness(self, segment: int, slot: int) -> int:
        return self.algorithm.staleness(slot, self.plan.depth(segment), self.plan.agg)

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)
