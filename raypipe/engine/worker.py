"""Runs one stage's program. It knows nothing of Ray, and yields whatever it has to wait for."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from raypipe.engine.feed import Batch
from raypipe.engine.meter import Meter
from raypipe.engine.passes import Flight, Passes
from raypipe.engine.replicas import Replicas
from raypipe.engine.ties import Ties
from raypipe.models.backlog import Backlog
from raypipe.models.products import recycle_gradients
from raypipe.optim.norm import squared_norm
from raypipe.optim.optimizers import Optimizer
from raypipe.optim.scaling import LossScale
from raypipe.program import Content, Instruction, Op, Parcel, Program
from raypipe.transports.base import Message, Pending, Transport, Waiting, wait_for


@dataclass
class Worker:
    stage: int
    passes: dict[int, Passes]
    backlog: Backlog
    optimizer: Optimizer
    loss_scale: LossScale | None
    ties: Ties
    replicas: Replicas | None
    transport: Transport
    meter: Meter
    device: torch.device

    def __post_init__(self) -> None:
        self.evaluated = 0
        """Micro-batches, for the progress bar."""
        self._held: dict[Parcel, Message] = {}
        self._arriving: dict[Parcel, Pending] = {}
        self._sending: deque[Pending] = deque()
        self._flights: dict[tuple[int | None, int, int | None], Flight] = {}
        self._loss = self._own_norm = self._zero()
        self._actions: dict[Op, Callable[[Instruction, Batch, list[Message]], list[Message]]] = {
            Op.FORWARD: self._forward,
            Op.BACKWARD: self._backward,
            Op.WEIGHTS: self._weights,
            Op.SHARE: self._share,
            Op.RELEASE: self._release,
            Op.OFFER: self._offer,
            Op.REDUCE: self._reduce,
            Op.TOTAL: self._total,
            Op.STEP: self._step,
        }

    def run(self, program: Program, batches: Iterator[Batch]) -> Waiting:
        """Repeat `program` until the batches run out. Return the sum of the losses that no step has logged."""
        while window := list(islice(batches, program.steps)):
            for instruction in program.stages[self.stage]:
                batch = window[instruction.step]
                if instruction.micro is None or instruction.micro < len(batch.micro_batches):
                    yield from self._execute(instruction, batch)
        yield from self._finish_sends()
        return self._take_loss()

    def _execute(self, instruction: Instruction, batch: Batch) -> Waiting:
        if instruction.peer is not None:
            return self._transfer(instruction, instruction.peer)
        if instruction.op is Op.GATHER:
            assert self.replicas is not None
            return (yield from self.replicas.gather())
        taken = []
        for parcel in instruction.takes:
            taken.append(self._held.pop(parcel) if parcel in self._held else (yield from self._await(parcel)))
        if instruction.op is Op.STEP:
            yield from self._finish_sends()  # the update overwrites gradients that may still be on their way
            scale = self._zero() + (1 if self.loss_scale is None else self.loss_scale.value)
        label = _trip(instruction, batch) if instruction.split else None
        with self.meter.busy(instruction, batch.rate is not None), self.backlog.holding(label):
            given = self._actions[instruction.op](instruction, batch, taken)
        self._held.update(zip(instruction.gives, given, strict=True))
        if instruction.op is Op.STEP:
            self.meter.end_step(batch.number, self._take_loss(), taken[-1].tensors["norm"], self._own_norm, scale)

    def _forward(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        assert instruction.segment is not None and instruction.micro is not None
        received = {parcel.source: message for parcel, message in zip(instruction.takes, taken, strict=True)}
        scale = batch.scale if batch.scale is None or self.loss_scale is None else batch.scale * self.loss_scale.value
        flight = Flight(batch.micro_batches[instruction.micro], batch.seeds[instruction.micro], scale, received)
        self._flights[_trip(instruction, batch)] = flight
        messages = self.passes[instruction.segment].forward(flight)
        return [messages[parcel.target] for parcel in instruction.gives]

    def _backward(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        assert instruction.segment is not None
        flight = self._flights.pop(_trip(instruction, batch))
        messages = self.passes[instruction.segment].backward(flight, taken)
        self._count_loss(flight)
        return [messages[parcel.target] for parcel in instruction.gives]

    def _weights(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        self.backlog.finish(_trip(instruction, batch))
        return []

    def _share(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        assert self.replicas is not None
        self.replicas.share(self._loss)
        return []

    def _release(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        flight = self._flights.pop(_trip(instruction, batch))
        self._count_loss(flight)
        self.evaluated += flight.loss is not None
        return [Message({}) for _ in instruction.gives]

    def _offer(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        return [self.ties.gradients(owner=parcel.target, holder=self.stage) for parcel in instruction.gives]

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
            share if parcel.content is Content.NORM_PART else self.ties.gradients(self.stage, holder=parcel.target)
            for parcel in instruction.gives
        ]

    def _total(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        norm = torch.stack([share.tensors["square"] for share in taken]).sum().sqrt()
        return [Message({"norm": norm}) for _ in instruction.gives]

    def _step(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        *tied_sums, total = taken
        for tied_sum in tied_sums:
            self.ties.adopt(tied_sum)
        if batch.labels and batch.rate is not None:  # with no label, even momentum and decay must not move a weight
            scale = None if self.loss_scale is None else self.loss_scale.value
            self.optimizer.step(batch.rate, total.tensors["norm"], scale)
            if self.loss_scale is not None:
                self.loss_scale.update(total.tensors["norm"])
        recycle_gradients(self.optimizer.parameters.values())
        self.optimizer.zero_grad()
        return []

    def _transfer(self, instruction: Instruction, peer: int) -> None:
        if instruction.op is Op.RECEIVE:
            self._arriving[instruction.gives[0]] = self.transport.receive(peer)
            return
        parcel = instruction.takes[0]
        tensors, note = self._held.pop(parcel)
        self._sending.append(self.transport.send(peer, Message(tensors, (parcel, note))))
        while self._sending and self._sending[0].done():
            self._sending.popleft().result()

    def _await(self, parcel: Parcel) -> Waiting:
        arriving = self._arriving.pop(parcel)
        # No program can foresee every gap. Only on a CPU does a waiting host mean an idle device.
        while self.device.type == "cpu" and self.backlog.oldest and not arriving.done():
            segment, _, micro = self.backlog.oldest
            with self.meter.busy(Instruction(Op.WEIGHTS, self.stage, 0, micro, segment), timed=True):
                self.backlog.work_once()
        tensors, (label, note) = yield from wait_for(arriving)
        if label != parcel:
            raise RuntimeError(f"Stage {self.stage} expected {parcel} and received {label}")
        return Message(tensors, note)

    def _finish_sends(self) -> Waiting:
        while self._sending:
            yield from wait_for(self._sending.popleft())

    def _count_loss(self, flight: Flight) -> None:
        if flight.loss is not None:
            self._loss = self._loss + flight.loss

    def _take_loss(self) -> Tensor:
        loss, self._loss = self._loss, self._zero()
        return loss

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)


def _trip(instruction: Instruction, batch: Batch) -> tuple[int | None, int, int | None]:
    """Names one micro-batch in one segment."""
    return instruction.segment, batch.number, instruction.micro
