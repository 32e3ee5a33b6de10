"""What an algorithm is to the worker: it decides which weights a pass sees, and what becomes of the gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from raypipe.engine.batches import Batch
from raypipe.engine.passes import MicroBatchState
from raypipe.engine.step_meter import StepStats
from raypipe.schedules.program import Instruction, Op
from raypipe.transports.base import Message, StageCoroutine

Action = Callable[[Instruction, Batch, list[Message]], list[Message]]
"""From the parcels that an instruction takes to those that it gives."""


class Updater(Protocol):
    actions: dict[Op, Action]
    """For the instructions that end a step."""

    def forward(self, instruction: Instruction, batch: Batch, flight: MicroBatchState) -> AbstractContextManager[None]:
        """Encloses a forward pass in training. It may change how `flight` is to be run."""

    def backward(self, instruction: Instruction, flight: MicroBatchState) -> AbstractContextManager[None]: ...

    def finish(self, instruction: Instruction, batch: Batch) -> None:
        """A split backward pass has got its weight gradients."""

    def gather(self, instruction: Instruction) -> StageCoroutine:
        """Wait for the sums over the replicas."""

    def figures(self, instruction: Instruction) -> StepStats | None:
        """After a STEP instruction: the step's numbers, if this stage has now finished it."""

    def begin(self) -> None:
        """The pipeline is about to fill."""

    def drain(self) -> None:
        """The pipeline is empty."""

    def state(self) -> dict[str, dict[str, Tensor]]:
        """All that a checkpoint needs besides the weights, by parameter name."""

    def restore(self, name: str, state: dict[str, Tensor]) -> None: ...
