"""Executing one stage's program, instruction by instruction.

    FORWARD, BACKWARD     `_run_forward` and `_run_backward` call the segment's `SegmentRunner` (passes.py)
    WEIGHT_GRADS          `_run_weight_grads` computes what a split backward pass left for later
    RELEASE               `_collect_evaluation` takes the place of the backward pass in an evaluation
    SEND, RECEIVE         `_start_transfer` hands a message to the transport, and does not wait for it
    STEP and the rest     the `Updater` (synchronous.py or asynchronous.py) reduces gradients and steps the optimizer

The executor never blocks. It is a generator that yields each transfer that it has to wait for. An actor simply waits
for it, while a test can interleave all the stages of a pipeline in one thread.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from raypipe.data.examples import Array
from raypipe.engine.batches import Batch
from raypipe.engine.passes import MicroBatchState, SegmentRunner
from raypipe.engine.step_meter import StepMeter
from raypipe.engine.updater import InstructionHandler, Updater
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.schedules.program import Instruction, MessageKey, Op, Program
from raypipe.tasks.base import EvalOutput
from raypipe.transports.base import Message, Outbox, PendingTransfer, StageCoroutine, Transport, wait_for

_PassKey = tuple[int | None, int, int | None]
"""The (segment, step, micro-batch) that a forward pass shares with its backward pass."""


class SkippedWorkError(Exception):
    """Another stage has skipped the instruction that was to produce a message. The cause is on that stage."""


class ProgramExecutor:
    """Runs the instructions of one stage, for training or for evaluation.

    `runners` holds the stage's segments by their index in the plan.
    """

    def __init__(
        self,
        stage: int,
        runners: dict[int, SegmentRunner],
        grad_queue: WeightGradQueue,
        updater: Updater,
        transport: Transport,
        meter: StepMeter,
        device: torch.device,
    ) -> None:
        self.stage = stage
        self.runners = runners
        self.grad_queue = grad_queue
        self.updater = updater
        self.transport = transport
        self.meter = meter
        self.device = device
        self.outbox = Outbox(transport)
        self.evaluated_micro_batches = 0
        """The number of micro-batches evaluated so far, for the progress bar."""

        self._handlers: dict[Op, InstructionHandler] = {
            Op.FORWARD: self._run_forward,
            Op.BACKWARD: self._run_backward,
            Op.WEIGHT_GRADS: self._run_weight_grads,
            Op.RELEASE: self._collect_evaluation,
            **updater.handlers,
        }
        self._in_flight: dict[_PassKey, MicroBatchState] = {}
        """The micro-batches that have run forward and not yet backward."""
        self._produced: dict[MessageKey, Message] = {}
        """Messages that this stage has produced and has not yet sent or used."""
        self._incoming: dict[MessageKey, PendingTransfer] = {}
        """Messages that this stage has started to receive."""
        self._correct: dict[int | None, Tensor] = {}
        """The number of correct predictions in each step. An evaluation counts under None."""
        self._statistics: dict[int, Tensor] = {}
        """The sum of `LossOutput.statistics` in each step."""
        self._eval_loss = torch.zeros((), dtype=torch.float64, device=device)
        """The summed loss of the current evaluation."""
        self._eval_outputs: list[tuple[Array, Tensor]] = []
        """The row indices and the model outputs of each evaluated micro-batch."""

    def run(self, program: Program, batches: Iterator[Batch]) -> StageCoroutine:
        """Run one round of `program` for each batch, and then as many more as it takes to empty the pipeline."""
        self._eval_loss = torch.zeros((), dtype=torch.float64, device=self.device)
        # An asynchronous round also works on the `lag` steps before its own. None stands for a step outside the
        # stretch, whose instructions are skipped: that is how the pipeline fills and drains.
        lag = program.lag
        recent_batches: deque[Batch | None] = deque([None] * lag, maxlen=lag + 1)
        for round_index, newest_batch in enumerate(chain(batches, [None] * lag)):
            recent_batches.append(newest_batch)
            for instruction in program.stages[self.stage]:
                batch = recent_batches[instruction.step - 1]  # step 0 is the newest, and -1 the one before it
                if batch is not None:
                    yield from self.execute(instruction.shifted(round_index), batch)
        yield from self.outbox.finish()

    def pop_eval_output(self) -> EvalOutput:
        """Return this stage's part of the evaluation that has just run. Only here does it wait for the device."""
        result = EvalOutput(float(self._eval_loss), int(self._correct.pop(None, 0)))
        while self._eval_outputs:
            example_indices, outputs = self._eval_outputs.pop()
            if outputs.dtype is torch.bfloat16:  # numpy has no such type
                outputs = outputs.float()
            result.outputs.update(zip(example_indices.tolist(), outputs.numpy(), strict=True))
        return result

    def execute(self, instruction: Instruction, batch: Batch) -> StageCoroutine:
        """Wait for an instruction's input messages, call its handler, and keep its output messages."""
        if instruction.micro is not None and instruction.micro >= len(batch.micro_batches):
            return  # a short batch has fewer micro-batches than the program
        if instruction.peer is not None:
            self._start_transfer(instruction, instruction.peer)
            return
        if instruction.op is Op.WAIT_ALL_REDUCE:
            yield from self.updater.wait_for_all_reduce(instruction)
            return

        inputs = []
        for key in instruction.inputs:
            if key in self._produced:
                inputs.append(self._produced.pop(key))
            else:
                inputs.append((yield from self._wait_for_message(key)))
        if instruction.op is Op.STEP and instruction.segment is None:
            # A synchronous update overwrites tied gradients, which may still be on their way to another stage.
            yield from self.outbox.finish()

        defer_under = _pass_key(instruction) if instruction.defers_weight_grads else None
        with self.meter.measure(instruction, batch.is_training), self.grad_queue.deferring(defer_under):
            outputs = self._handlers[instruction.op](instruction, batch, inputs)
        self._produced.update(zip(instruction.outputs, outputs, strict=True))

        if instruction.op is Op.STEP:
            stats = self.updater.pop_step_stats(instruction)
            if stats is not None:
                correct = self._correct.pop(instruction.step, None)
                self.meter.end_step(batch.number, stats, correct, self._statistics.pop(instruction.step, None))

    def skip(self, instruction: Instruction) -> StageCoroutine:
        """Do no work, but keep the links in order. A stage that needs what is sent raises `SkippedWorkError`."""
        self._in_flight.clear()
        self._produced.clear()
        if instruction.peer is None:
            for key in instruction.inputs:
                if key in self._incoming:
                    yield from wait_for(self._incoming.pop(key))
        elif instruction.op is Op.RECEIVE:
            self._start_transfer(instruction, instruction.peer)
        else:
            self.outbox.send(instruction.peer, Message({}, (None, None)))

    def _run_forward(self, instruction: Instruction, batch: Batch, activations: list[Message]) -> list[Message]:
        """Run a micro-batch forward through one segment, and return the activations for later segments."""
        assert instruction.segment is not None and instruction.micro is not None
        received = {key.source: message for key, message in zip(instruction.inputs, activations, strict=True)}
        micro = instruction.micro
        state = MicroBatchState(batch.micro_batches[micro], batch.seeds[micro], batch.loss_weight, received)
        self._in_flight[_pass_key(instruction)] = state
        runner = self.runners[instruction.segment]
        if batch.is_training:
            with self.updater.forward_context(instruction, batch, state):
                messages = runner.forward(state)
        else:
            messages = runner.forward(state)
        return [messages[key.target] for key in instruction.outputs]

    def _run_backward(self, instruction: Instruction, batch: Batch, gradients: list[Message]) -> list[Message]:
        """Run a micro-batch backward through one segment, and return the gradients for earlier segments."""
        assert instruction.segment is not None
        state = self._in_flight.pop(_pass_key(instruction))
        with self.updater.backward_context(instruction, state):
            messages = self.runners[instruction.segment].backward(state, gradients)
        self._count_correct(instruction.step, state)
        if state.statistics is not None:
            self._statistics[instruction.step] = state.statistics + self._statistics.get(instruction.step, 0)
        return [messages[key.target] for key in instruction.outputs]

    def _run_weight_grads(self, instruction: Instruction, batch: Batch, inputs: list[Message]) -> list[Message]:
        """Compute the weight gradients that a split backward pass left in the queue."""
        self.grad_queue.flush(_pass_key(instruction))
        self.updater.after_weight_grads(instruction, batch)
        return []

    def _collect_evaluation(self, instruction: Instruction, batch: Batch, inputs: list[Message]) -> list[Message]:
        """Keep an evaluated micro-batch's loss and outputs. Empty messages tell earlier segments that it is done."""
        state = self._in_flight.pop(_pass_key(instruction))
        if state.outputs is not None:
            example_indices = batch.example_indices[instruction.micro or 0]
            self._eval_outputs.append((example_indices, state.outputs.to("cpu", non_blocking=True)))
        if state.loss is not None:
            self._eval_loss = self._eval_loss + state.loss
            self._count_correct(None, state)
            self.evaluated_micro_batches += 1
        return [Message({}) for _ in instruction.outputs]

    def _count_correct(self, step: int | None, state: MicroBatchState) -> None:
        if state.correct is not None:
            self._correct[step] = state.correct + self._correct.get(step, 0)

    def _start_transfer(self, instruction: Instruction, peer: int) -> None:
        """Start a SEND or a RECEIVE. A message travels with its key, which the receiver checks."""
        if instruction.op is Op.RECEIVE:
            self._incoming[instruction.outputs[0]] = self.transport.receive(peer)
            return
        key = instruction.inputs[0]
        tensors, metadata = self._produced.pop(key)
        self.outbox.send(peer, Message(tensors, (key, metadata)))

    def _wait_for_message(self, key: MessageKey) -> StageCoroutine:
        """Return a message from another stage. On a CPU, compute queued weight gradients until it arrives."""
        transfer = self._incoming.pop(key)
        # No program can foresee every bubble. Only on a CPU does a waiting host mean an idle device.
        while self.device.type == "cpu" and self.grad_queue.oldest_tag and not transfer.done():
            segment, _, micro = self.grad_queue.oldest_tag
            with self.meter.measure(Instruction(Op.WEIGHT_GRADS, self.stage, 0, micro, segment), enabled=True):
                self.grad_queue.run_oldest()
        tensors, (received_key, metadata) = yield from wait_for(transfer)
        if received_key is None:
            raise SkippedWorkError(f"Stage {self.stage} got no {key}, since the step has failed on another stage")
        if received_key != key:
            raise RuntimeError(f"Stage {self.stage} expected {key} and received {received_key}")
        return Message(tensors, metadata)


def _pass_key(instruction: Instruction) -> _PassKey:
    return instruction.segment, instruction.step, instruction.micro
