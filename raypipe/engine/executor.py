"""Runs one stage's program. It knows nothing of Ray, and yields whatever it has to wait for."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from raypipe.data.rows import Array
from raypipe.engine.batches import Batch
from raypipe.engine.passes import MicroBatchState, SegmentRunner
from raypipe.engine.step_meter import StepMeter
from raypipe.engine.updater import Action, Updater
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.schedules.program import Instruction, MessageKey, Op, Program
from raypipe.tasks.base import EvalOutput
from raypipe.transports.base import Message, Outbox, PendingTransfer, StageCoroutine, Transport, wait_for


@dataclass
class ProgramExecutor:
    stage: int
    passes: dict[int, SegmentRunner]
    backlog: WeightGradQueue
    updater: Updater
    transport: Transport
    meter: StepMeter
    device: torch.device

    def __post_init__(self) -> None:
        self.outbox = Outbox(self.transport)
        self.evaluated = 0
        """Micro-batches, for the progress bar."""
        self._hits: dict[int | None, Tensor] = {}
        """By step; under None, an evaluation's."""
        self._outputs: list[tuple[Array, Tensor]] = []
        self._held: dict[MessageKey, Message] = {}
        self._arriving: dict[MessageKey, PendingTransfer] = {}
        self._flights: dict[tuple[int | None, int, int | None], MicroBatchState] = {}
        self._actions: dict[Op, Action] = self.updater.actions | {
            Op.FORWARD: self._forward,
            Op.BACKWARD: self._backward,
            Op.WEIGHT_GRADS: self._weights,
            Op.RELEASE: self._release,
        }

    def run(self, program: Program, batches: Iterator[Batch]) -> StageCoroutine:
        """Repeat `program` until the batches run out."""
        self._loss, lag = torch.zeros((), dtype=torch.float64, device=self.device), program.lag
        window: deque[Batch | None] = deque([None] * lag, maxlen=lag + 1)
        for turn, newest in enumerate(chain(batches, [None] * lag)):
            window.append(newest)
            for instruction in program.stages[self.stage]:
                batch = window[instruction.step - 1]
                if batch is not None and (instruction.micro is None or instruction.micro < len(batch.micro_batches)):
                    yield from self._execute(instruction.shifted(turn), batch)
        yield from self.outbox.finish()

    def outcome(self) -> EvalOutput:
        """Of the evaluation that has just run. Only here does it wait for the device."""
        outcome = EvalOutput(float(self._loss), int(self._hits.pop(None, 0)))
        while self._outputs:
            rows, outputs = self._outputs.pop()
            array = (outputs.float() if outputs.dtype is torch.bfloat16 else outputs).numpy()
            outcome.outputs.update(zip(rows.tolist(), array, strict=True))
        return outcome

    def _execute(self, instruction: Instruction, batch: Batch) -> StageCoroutine:
        if instruction.peer is not None:
            return self._transfer(instruction, instruction.peer)
        if instruction.op is Op.WAIT_ALL_REDUCE:
            return (yield from self.updater.gather(instruction))
        taken = []
        for parcel in instruction.inputs:
            taken.append(self._held.pop(parcel) if parcel in self._held else (yield from self._await(parcel)))
        if instruction.op is Op.STEP and instruction.segment is None:
            yield from self.outbox.finish()  # the update overwrites tied gradients that may still be on their way
        label = _trip(instruction) if instruction.split else None
        with self.meter.busy(instruction, batch.lr is not None), self.backlog.deferring(label):
            given = self._actions[instruction.op](instruction, batch, taken)
        self._held.update(zip(instruction.outputs, given, strict=True))
        if instruction.op is Op.STEP and (figures := self.updater.figures(instruction)):
            self.meter.end_step(batch.number, figures, self._hits.pop(instruction.step, None))

    def _forward(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        assert instruction.segment is not None and instruction.micro is not None
        received = {parcel.source: message for parcel, message in zip(instruction.inputs, taken, strict=True)}
        flight = MicroBatchState(
            batch.micro_batches[instruction.micro], batch.seeds[instruction.micro], batch.scale, received
        )
        self._flights[_trip(instruction)] = flight
        with nullcontext() if batch.lr is None else self.updater.forward(instruction, batch, flight):
            messages = self.passes[instruction.segment].forward(flight)
        return [messages[parcel.target] for parcel in instruction.outputs]

    def _backward(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        assert instruction.segment is not None
        flight = self._flights.pop(_trip(instruction))
        with self.updater.backward(instruction, flight):
            messages = self.passes[instruction.segment].backward(flight, taken)
        self._count_hits(instruction.step, flight)
        return [messages[parcel.target] for parcel in instruction.outputs]

    def _weights(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        self.backlog.flush(_trip(instruction))
        self.updater.finish(instruction, batch)
        return []

    def _release(self, instruction: Instruction, batch: Batch, taken: list[Message]) -> list[Message]:
        flight = self._flights.pop(_trip(instruction))
        if flight.outputs is not None:
            self._outputs.append((batch.rows[instruction.micro or 0], flight.outputs.to("cpu", non_blocking=True)))
        if flight.loss is not None:
            self._loss = self._loss + flight.loss
            self._count_hits(None, flight)
            self.evaluated += 1
        return [Message({}) for _ in instruction.outputs]

    def _count_hits(self, step: int | None, flight: MicroBatchState) -> None:
        if flight.hits is not None:
            self._hits[step] = flight.hits + self._hits.get(step, 0)

    def _transfer(self, instruction: Instruction, peer: int) -> None:
        if instruction.op is Op.RECEIVE:
            self._arriving[instruction.outputs[0]] = self.transport.receive(peer)
            return
        parcel = instruction.inputs[0]
        tensors, note = self._held.pop(parcel)
        self.outbox.send(peer, Message(tensors, (parcel, note)))

    def _await(self, parcel: MessageKey) -> StageCoroutine:
        arriving = self._arriving.pop(parcel)
        # No program can foresee every gap. Only on a CPU does a waiting host mean an idle device.
        while self.device.type == "cpu" and self.backlog.oldest_label and not arriving.done():
            segment, _, micro = self.backlog.oldest_label
            with self.meter.busy(Instruction(Op.WEIGHT_GRADS, self.stage, 0, micro, segment), timed=True):
                self.backlog.run_oldest()
        tensors, (label, note) = yield from wait_for(arriving)
        if label != parcel:
            raise RuntimeError(f"Stage {self.stage} expected {parcel} and received {label}")
        return Message(tensors, note)


def _trip(instruction: Instruction) -> tuple[int | None, int, int | None]:
    """Names one micro-batch in one segment."""
    return instruction.segment, instruction.step, instruction.micro
