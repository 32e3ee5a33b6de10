"""The interface between the executor and a training algorithm."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from raypipe.engine.batches import Batch
from raypipe.engine.passes import MicroBatchState
from raypipe.engine.step_meter import StepStats
from raypipe.schedules.program import Instruction, Op
from raypipe.transports.base import Message, StageCoroutine

InstructionHandler = Callable[[Instruction, Batch, list[Message]], list[Message]]
"""Executes an instruction. It takes a message for each of the instruction's inputs, and returns one for each output."""


class Updater(Protocol):
    """Decides which weights a training pass sees, and turns the gradients into optimizer steps.

    `SynchronousUpdater` and `AsynchronousUpdater` implement it. The methods are listed in the order of their calls.
    """

    handlers: dict[Op, InstructionHandler]
    """The handlers of the instructions that end a step, `Op.STEP` among them."""

    def begin_stretch(self) -> None:
        """Prepare for a stretch of steps. The pipeline is empty."""

    def forward_context(
        self, instruction: Instruction, batch: Batch, state: MicroBatchState
    ) -> AbstractContextManager[None]:
        """Return the context in which a forward pass runs. It may change how `state` says the pass is to be run."""

    def backward_context(self, instruction: Instruction, state: MicroBatchState) -> AbstractContextManager[None]:
        """Return the context in which a backward pass runs. On exit it adds the micro-batch's loss to the step's."""

    def after_weight_grads(self, instruction: Instruction, batch: Batch) -> None:
        """Take the weight gradients of a micro-batch whose split backward pass is now complete."""

    def wait_for_all_reduce(self, instruction: Instruction) -> StageCoroutine:
        """Wait until the step's gradients have been summed over the replicas."""

    def pop_step_stats(self, instruction: Instruction) -> StepStats | None:
        """Return the statistics of the step that `instruction` ended, or None if this stage has more of it to do."""

    def end_stretch(self) -> None:
        """Free what only a running stretch needs. The pipeline is empty again."""

    def get_parameter_states(self) -> dict[str, dict[str, Tensor]]:
        """Return all that a checkpoint needs besides the weights, such as optimizer state, by parameter name."""

    def load_parameter_state(self, name: str, state: dict[str, Tensor]) -> None:
        """Load the saved state of the parameter `name`."""
