"""Runs one stage's program. It knows nothing of Ray, and yields whatever it has to wait for."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from raypipe.engine.feed import Batch
from raypipe.engine.meter import Meter
from raypipe.engine.passes import Flight, Passes
from raypipe.engine.ties import Ties
from raypipe.optim.norm import squared_norm
from raypipe.optim.optimizers import Optimizer
from raypipe.program import Content, Instruction, Op, Parcel, Program
from raypipe.transports.base import Message, Pending, Transport

Waiting = Generator[Pending, None, Any]


class Worker:
    def __init__(
        self,
        stage: int,
        passes: dict[int, Passes],
        optimizer: Optimizer,
        ties: Ties,
        transport: Transport,
        meter: Meter,
        device: torch.device,
    ) -> None:
        self.stage, self.passes, self.optimizer, self.ties = stage, passes, optimizer, ties
        self.transport, self.meter, self.device = transport, meter, device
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
        taken = []
        for parcel in instruction.takes:
            taken.append(self._held.pop(parcel) if parcel in self._held else (yield from self._await(parcel)))
        if instruction.op is Op.STEP:
            yield from self._finish_sends()  # the update overwrites gradients that may still be on their way
        with self.meter.busy(batch.rate is not None):
            given = self._actions[instruction.op](instruction, batch, taken)
        self._held.update(zip(instruction.gives, given, strict=True))
        if instruction.op is Op.STEP:
            norm = taken[-1].tensors["norm"]
            self.meter.end_step(batch.number, self._take_loss(), norm, self._own_norm)

    def _forward(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        assert instruction.segment is not None and instruction.micro is not None
        received = {parcel.source: message for parcel, message in zip(instruction.takes, taken, strict=True)}
        flight = Flight(batch.micro_batches[instruction.micro], batch.seeds[instruction.micro], batch.scale, received)
        self._flights[instruction.segment, batch.number, instruction.micro] = flight
        messages = self.passes[instruction.segment].forward(flight)
        return [messages[parcel.target] for parcel in instruction.gives]

    def _backward(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        assert instruction.segment is not None
        flight = self._flights.pop((instruction.segment, batch.number, instruction.micro))
        messages = self.passes[instruction.segment].backward(flight, taken)
        self._count_loss(flight)
        return [messages[parcel.target] for parcel in instruction.gives]

    def _release(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        flight = self._flights.pop((instruction.segment, batch.number, instruction.micro))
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
            self.optimizer.step(batch.rate, total.tensors["norm"])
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
        tensors, (label, note) = yield from _result(self._arriving.pop(parcel))
        if label != parcel:
            raise RuntimeError(f"Stage {self.stage} expected {parcel} and received {label}")
        return Message(tensors, note)

    def _finish_sends(self) -> Waiting:
        while self._sending:
            yield from _result(self._sending.popleft())

    def _count_loss(self, flight: Flight) -> None:
        if flight.loss is not None:
            self._loss = self._loss + flight.loss

    def _take_loss(self) -> Tensor:
        loss, self._loss = self._loss, self._zero()
        return loss

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)


def _result(pending: Pending) -> Waiting:
    if not pending.done():
        yield pending
    return pending.result()
