"""Programs: for each stage, the instructions that it executes in order, and the messages that link them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import chain
from typing import NamedTuple


class ProgramError(Exception):
    """A program would hang or lose a message. This is a bug in a schedule, never a mistake in a user's config."""


class Op(StrEnum):
    """What an instruction does. The values are the event names in trace.json."""

    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHT_GRADS = "weights"
    """Compute the weight gradients that a split backward pass left for later."""
    RELEASE = "release"
    """Take the place of a backward pass in evaluation. It does no work, but keeps early stages from running ahead."""
    SEND = "send"
    RECEIVE = "receive"
    START_ALL_REDUCE = "share"
    """Start summing the gradients over the replicas."""
    WAIT_ALL_REDUCE = "gather"
    """Wait until the gradients are summed over the replicas."""
    SEND_TIED_GRADS = "offer"
    """Hand the gradients of tied weights to the stage that sums them."""
    SUM_TIED_GRADS = "reduce"
    """Sum the gradients of tied weights, and measure this stage's part of the gradient norm."""
    SUM_NORMS = "total"
    """Add up the stages' parts of the gradient norm."""
    STEP = "step"
    """Run the optimizer."""


class MessageKind(StrEnum):
    """What a message carries."""

    ACTIVATIONS = "activations"
    GRADIENTS = "gradients"
    TIED_PART = "tied part"
    """One stage's gradients for its copy of tied weights."""
    TIED_SUM = "tied sum"
    """The gradients of tied weights, summed over all copies."""
    NORM_PART = "norm part"
    """One stage's part of the gradient norm."""
    NORM = "norm"
    """The gradient norm of the whole model."""


class MessageKey(NamedTuple):
    """Identifies a message, which one instruction produces and exactly one other consumes."""

    kind: MessageKind
    source: int
    """The producer: a segment if the message belongs to a micro-batch, and otherwise a stage."""
    target: int
    """The consumer: a segment if the message belongs to a micro-batch, and otherwise a stage."""
    step: int = 0
    micro: int | None = None
    """The micro-batch's index within the step, or None if the message belongs to the whole step."""


class Instruction(NamedTuple):
    """One operation of one stage, with the messages that it consumes and produces."""

    op: Op
    stage: int
    step: int = 0
    """In a program it is 0, or negative for the work of an earlier step. After `shifted` it counts from round 0."""
    micro: int | None = None
    """The micro-batch's index within the step, or None for work on the whole step.

    A short batch leaves the last micro-batches empty, and every stage skips their instructions.
    """
    segment: int | None = None
    peer: int | None = None
    """The other stage of a SEND or a RECEIVE."""
    inputs: tuple[MessageKey, ...] = ()
    outputs: tuple[MessageKey, ...] = ()
    defers_weight_grads: bool = False
    """Whether this micro-batch's backward pass leaves its weight gradients to a WEIGHT_GRADS instruction."""

    def slot(self, agg: int) -> int:
        """Return the slot of its micro-batch. For work on a whole step, return the step's first slot."""
        return self.step * agg + (self.micro or 0)

    def shifted(self, round_index: int) -> "Instruction":
        """Return this instruction as it runs in round `round_index` of its program."""
        step = self.step + round_index
        inputs = tuple([key._replace(step=step) for key in self.inputs])
        outputs = tuple([key._replace(step=step) for key in self.outputs])
        return self._replace(step=step, inputs=inputs, outputs=outputs)

    def __str__(self) -> str:
        fields = {"segment": self.segment, "peer": self.peer, "step": self.step, "micro": self.micro}
        arguments = ", ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
        return f"{self.op}({arguments})"


class TimedInstruction(NamedTuple):
    """An instruction with its predicted start and end. A list of these is called a timeline."""

    instruction: Instruction
    start: float
    end: float


@dataclass(frozen=True)
class Program:
    """One round of instructions, which begins a step. A stretch of steps repeats the round.

    Instructions for a step outside the stretch are skipped. That is how an asynchronous pipeline fills and drains.
    """

    stages: tuple[tuple[Instruction, ...], ...]
    """The instructions of each stage, in order."""
    micro_batches_per_round: int
    """The number of micro-batches in a step."""

    @property
    def lag(self) -> int:
        """The number of rounds that a step lasts beyond its first. It is 0 for a synchronous schedule."""
        return -min(instruction.step for instruction in chain.from_iterable(self.stages))

    @property
    def links(self) -> set[tuple[int, int]]:
        """The (sender, receiver) pairs of stages between which a message travels."""
        links = set()
        for instruction in chain.from_iterable(self.stages):
            if instruction.op is Op.SEND and instruction.peer is not None:
                links.add((instruction.stage, instruction.peer))
        return links

    def unroll(self, steps: int) -> "Program":
        """Return a program that runs a stretch of `steps` steps in a single round."""
        stages = tuple(tuple(repeat_round(instructions, steps)) for instructions in self.stages)
        return Program(stages, self.micro_batches_per_round)


def repeat_round(instructions: Sequence[Instruction], steps: int) -> list[Instruction]:
    """Repeat one round of instructions until `steps` steps are complete, and leave out the work of other steps."""
    lag = -min((instruction.step for instruction in instructions), default=0)
    repeated = []
    for round_index in range(steps + lag):
        for instruction in instructions:
            if 0 <= instruction.step + round_index < steps:
                repeated.append(instruction.shifted(round_index))
    return repeated
