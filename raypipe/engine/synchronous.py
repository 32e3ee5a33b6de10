"""The end of a synchronous step: sum tied gradients, agree on the gradient norm, and update all weights together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from raypipe.engine.batches import Batch
from raypipe.engine.passes import MicroBatchState
from raypipe.engine.replicas import ReplicaReducer
from raypipe.engine.step_meter import StepStats
from raypipe.engine.tied_weights import TiedWeights
from raypipe.engine.updater import Action
from raypipe.ops.cpu import recycle_gradients
from raypipe.optim.loss_scale import LossScaler
from raypipe.optim.norm import squared_norm
from raypipe.optim.optimizers import StageOptimizer
from raypipe.schedules.program import Instruction, MessageKind, Op
from raypipe.transports.base import Message, StageCoroutine


@dataclass
class SynchronousUpdater:
    optimizer: StageOptimizer
    loss_scale: LossScaler | None
    ties: TiedWeights
    replicas: ReplicaReducer | None
    device: torch.device

    def __post_init__(self) -> None:
        self._loss, self._own_norm = self._zero(), self._zero()
        self._scale: Tensor | None = None
        self.actions: dict[Op, Action] = {
            Op.START_ALL_REDUCE: self._share,
            Op.SEND_TIED_GRADS: self._offer,
            Op.SUM_TIED_GRADS: self._reduce,
            Op.SUM_NORMS: self._total,
            Op.STEP: self._step,
        }

    @contextmanager
    def forward(self, instruction: Instruction, batch: Batch, flight: MicroBatchState) -> Iterator[None]:
        if self.loss_scale is not None and flight.scale is not None:
            flight.scale = flight.scale * self.loss_scale.value
        yield

    @contextmanager
    def backward(self, instruction: Instruction, flight: MicroBatchState) -> Iterator[None]:
        yield
        if flight.loss is not None:
            self._loss = self._loss + flight.loss

    def finish(self, instruction: Instruction, batch: Batch) -> None:
        """The gradients are where the optimizer finds them."""

    def gather(self, instruction: Instruction) -> StageCoroutine:
        assert self.replicas is not None
        return self.replicas.gather()

    def figures(self, instruction: Instruction) -> StepStats:
        loss, self._loss = self._loss, self._zero()
        return StepStats(loss, self._own_norm, self._scale)

    def begin(self) -> None:
        """Every step begins that way."""

    def drain(self) -> None:
        """Every step ends that way."""

    def state(self) -> dict[str, dict[str, Tensor]]:
        return {name: self.optimizer.state_of(name) for name in self.optimizer.parameters}

    def restore(self, name: str, state: dict[str, Tensor]) -> None:
        self.optimizer.restore(name, state)

    def _share(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        assert self.replicas is not None
        self.replicas.share(self._loss)
        return []

    def _offer(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        return [self.ties.gradients(owner=parcel.target, holder=instruction.stage) for parcel in instruction.outputs]

    def _reduce(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        for part in taken:
            self.ties.add(part)
        counted = (each.grad for name, each in self.optimizer.parameters.items() if name not in self.ties.borrowed)
        square = squared_norm([gradient for gradient in counted if gradient is not None], self.device)
        if self.loss_scale is not None:
            square /= self.loss_scale.value.double().square()
        self._own_norm = square.sqrt()
        # Zero times a loss that is not finite is NaN, which spoils the norm: every stage then skips the step.
        share = Message({"square": square + 0 * self._loss})
        return [
            share if parcel.content is MessageKind.NORM_PART else self.ties.gradients(instruction.stage, parcel.target)
            for parcel in instruction.outputs
        ]

    def _total(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        norm = torch.stack([share.tensors["square"] for share in taken]).sum().sqrt()
        return [Message({"norm": norm}) for _ in instruction.outputs]

    def _step(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        *tied_sums, total = taken
        for tied_sum in tied_sums:
            self.ties.adopt(tied_sum)
        self._scale = None if self.loss_scale is None else self.loss_scale.value.clone()
        if batch.label_count and batch.lr is not None:  # with no label, even momentum and decay must not move a weight
            self.optimizer.step(batch.lr, total.tensors["norm"], self._scale)
            if self.loss_scale is not None:
                self.loss_scale.update(total.tensors["norm"])
        recycle_gradients(self.optimizer.parameters.values())
        self.optimizer.zero_grad()
        return []

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)
