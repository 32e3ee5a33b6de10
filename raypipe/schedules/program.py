"""A program: for each stage, the instructions that it executes in order."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Op(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHT_GRADS = "weights"
    """The weight gradients that a split backward pass left for later."""
    RELEASE = "release"
    """Evaluation's stand-in for a backward pass. It does no work, and keeps early stages from running far ahead."""
    SEND = "send"
    RECEIVE = "receive"
    START_ALL_REDUCE = "share"
    """Start summing the gradients over the replicas."""
    WAIT_ALL_REDUCE = "gather"
    """Wait for those sums."""
    SEND_TIED_GRADS = "offer"
    """Hand the gradients of tied weights to the stage that sums them."""
    SUM_TIED_GRADS = "reduce"
    """Sum the offered gradients, and measure this stage's share of the gradient norm."""
    SUM_NORMS = "total"
    """Add up the shares of the norm."""
    STEP = "step"


class MessageKind(StrEnum):
    ACTIVATIONS = "activations"
    GRADIENTS = "gradients"
    TIED_PART = "tied part"
    TIED_SUM = "tied sum"
    NORM_PART = "norm part"
    NORM = "norm"


class MessageKey(NamedTuple):
    """The name of something that one instruction gives and exactly one other takes."""

    content: MessageKind
    source: int
    target: int
    """Segments for the parcels of a micro-batch, stages for those of a whole step."""
    step: int = 0
    micro: int | None = None


class Instruction(NamedTuple):
    op: Op
    stage: int
    step: int = 0
    """In a program, 0 or for the work of an earlier step less. Once `shifted`, counted from the first round."""
    micro: int | None = None
    """The slot within the step. A short batch leaves the last slots empty, and every stage skips their instructions."""
    segment: int | None = None
    peer: int | None = None
    inputs: tuple[MessageKey, ...] = ()
    outputs: tuple[MessageKey, ...] = ()
    split: bool = False
    """Whether this pass leaves its weight gradients to a WEIGHTS instruction."""

    def slot(self, agg: int) -> int:
        """Its micro-batch's place over all steps, or for work on a whole step that of the step's first."""
        return self.step * agg + (self.micro or 0)

    def shifted(self, turn: int) -> "Instruction":
        """This instruction in round `turn` of its program."""
        step = self.step + turn
        takes, gives = (tuple([each._replace(step=step) for each in side]) for side in (self.inputs, self.outputs))
        return self._replace(step=step, inputs=takes, outputs=gives)

    def __str__(self) -> str:
        details = {"segment": self.segment, "peer": self.peer, "step": self.step, "micro": self.micro}
        return f"{self.op}({', '.join(f'{key}={value}' for key, value in details.items() if value is not None)})"


@dataclass(frozen=True)
class Program:
    """One round, which begins a step of `slots` micro-batches. A stretch of steps repeats it.

    Instructions for a step outside the stretch are skipped. That is how an asynchronous pipeline fills and drains.
    """

    stages: tuple[tuple[Instruction, ...], ...]
    slots: int

    @property
    def lag(self) -> int:
        """The rounds that a step lasts beyond its first."""
        return -min(each.step for stage in self.stages for each in stage)

    def unrolled(self, steps: int) -> "Program":
        """A stretch of `steps` as a single round."""
        turns = range(steps + self.lag)
        stages = (
            tuple(each.shifted(turn) for turn in turns for each in stage if 0 <= each.step + turn < steps)
            for stage in self.stages
        )
        return Program(tuple(stages), self.slots)

    @property
    def links(self) -> set[tuple[int, int]]:
        """The (sender, receiver) pairs of stages that carry a message."""
        sends = (each for stage in self.stages for each in stage if each.op is Op.SEND)
        return {(send.stage, send.peer) for send in sends if send.peer is not None}
