"""The end of a synchronous step, which gives the same update as training in one process.

After a stage's last backward pass, its program runs these instructions:

    START_ALL_REDUCE, WAIT_ALL_REDUCE    sum the gradients over the replicas, if there are several
    SEND_TIED_GRADS                      send the gradients of tied weights to the stage that owns them
    SUM_TIED_GRADS                       sum those gradients, and compute this stage's part of the gradient norm
    SUM_NORMS                            on one stage, add up the parts and send the norm to every stage
    STEP                                 clip by that norm and step the optimizer, in `_step_optimizer`
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from raypipe.engine.batches import Batch
from raypipe.engine.passes import MicroBatchState
from raypipe.engine.replicas import ReplicaReducer
from raypipe.engine.step_meter import StepStats
from raypipe.engine.updater import InstructionHandler
from raypipe.ops import cpu
from raypipe.optim.numerics import squared_norm
from raypipe.optim.optimizers import LossScaler, StageOptimizer
from raypipe.schedules.plan import Tie
from raypipe.schedules.program import Instruction, MessageKind, Op
from raypipe.transports.base import Message, StageCoroutine


class SynchronousUpdater:
    """The `Updater` of the schedules that flush the pipeline at every step, so that all stages step together."""

    def __init__(
        self,
        optimizer: StageOptimizer,
        loss_scaler: LossScaler | None,
        tied_weights: "TiedWeights",
        reducer: ReplicaReducer | None,
        device: torch.device,
    ) -> None:
        self.optimizer = optimizer
        self.loss_scaler = loss_scaler
        self.tied_weights = tied_weights
        self.reducer = reducer
        self.device = device
        self.handlers: dict[Op, InstructionHandler] = {
            Op.START_ALL_REDUCE: self._start_all_reduce,
            Op.SEND_TIED_GRADS: self._send_tied_grads,
            Op.SUM_TIED_GRADS: self._sum_tied_grads,
            Op.SUM_NORMS: self._sum_norms,
            Op.STEP: self._step_optimizer,
        }
        self._step_loss = self._new_zero()
        self._stage_grad_norm = self._new_zero()
        self._step_loss_scale: Tensor | None = None

    def begin_stretch(self) -> None:
        """Do nothing: every synchronous step begins with an empty pipeline."""

    @contextmanager
    def forward_context(self, instruction: Instruction, batch: Batch, state: MicroBatchState) -> Iterator[None]:
        """Apply the loss scale of fp16."""
        if self.loss_scaler is not None and state.loss_weight is not None:
            state.loss_weight = state.loss_weight * self.loss_scaler.scale
        yield

    @contextmanager
    def backward_context(self, instruction: Instruction, state: MicroBatchState) -> Iterator[None]:
        """Add the micro-batch's loss to the step's, afterwards: a recomputing segment has no loss before."""
        yield
        if state.loss is not None:
            self._step_loss = self._step_loss + state.loss

    def after_weight_grads(self, instruction: Instruction, batch: Batch) -> None:
        """Do nothing: the gradients are already where the optimizer reads them."""

    def wait_for_all_reduce(self, instruction: Instruction) -> StageCoroutine:
        """Wait until the stage's gradients have been summed over the replicas."""
        assert self.reducer is not None
        return self.reducer.wait_for_all_reduce()

    def pop_step_stats(self, instruction: Instruction) -> StepStats:
        """Return the statistics of the step that has just ended, and reset the loss for the next."""
        stats = StepStats(loss=self._step_loss, grad_norm=self._stage_grad_norm, loss_scale=self._step_loss_scale)
        self._step_loss = self._new_zero()
        return stats

    def end_stretch(self) -> None:
        """Do nothing: every synchronous step ends with an empty pipeline."""

    def get_parameter_states(self) -> dict[str, dict[str, Tensor]]:
        """Return the optimizer state of each trained parameter."""
        return {name: self.optimizer.get_state(name) for name in self.optimizer.parameters}

    def load_parameter_state(self, name: str, state: dict[str, Tensor]) -> None:
        """Load the optimizer state of the parameter `name`."""
        self.optimizer.load_state(name, state)

    def _start_all_reduce(self, instruction: Instruction, batch: Batch, inputs: list[Message]) -> list[Message]:
        assert self.reducer is not None
        self.reducer.start_all_reduce(self._step_loss)
        return []

    def _send_tied_grads(self, instruction: Instruction, batch: Batch, inputs: list[Message]) -> list[Message]:
        return [self.tied_weights.get_grads(owner=key.target, holder=instruction.stage) for key in instruction.outputs]

    def _sum_tied_grads(self, instruction: Instruction, batch: Batch, tied_grads: list[Message]) -> list[Message]:
        """Add other stages' gradients of tied weights to ours. Return the sums, and this stage's squared norm."""
        for message in tied_grads:
            self.tied_weights.add_grads(message)

        squared_grad_norm = self._compute_squared_grad_norm()
        self._stage_grad_norm = squared_grad_norm.sqrt()
        # Zero times a loss that is not finite is NaN, which spoils the norm: every stage then skips the step.
        norm_message = Message({"squared_norm": squared_grad_norm + 0 * self._step_loss})

        outputs = []
        for key in instruction.outputs:
            if key.kind is MessageKind.NORM_PART:
                outputs.append(norm_message)
            else:
                outputs.append(self.tied_weights.get_grads(owner=instruction.stage, holder=key.target))
        return outputs

    def _compute_squared_grad_norm(self) -> Tensor:
        """Return this stage's part of the squared norm, without the loss scale. Only its owner counts a tied weight."""
        gradients = []
        for name, parameter in self.optimizer.parameters.items():
            if parameter.grad is not None and name not in self.tied_weights.owned_elsewhere:
                gradients.append(parameter.grad)
        result = squared_norm(gradients, self.device)
        if self.loss_scaler is not None:
            result /= self.loss_scaler.scale.double().square()
        return result

    def _sum_norms(self, instruction: Instruction, batch: Batch, stage_norms: list[Message]) -> list[Message]:
        """Return the gradient norm of the whole model, once for each stage."""
        grad_norm = torch.stack([message.tensors["squared_norm"] for message in stage_norms]).sum().sqrt()
        return [Message({"norm": grad_norm}) for _ in instruction.outputs]

    def _step_optimizer(self, instruction: Instruction, batch: Batch, inputs: list[Message]) -> list[Message]:
        """Update this stage's weights. `inputs` are the summed gradients of tied weights, then the gradient norm."""
        *tied_sums, norm_message = inputs
        for message in tied_sums:
            self.tied_weights.set_grads(message)
        grad_norm = norm_message.tensors["norm"]
        if self.loss_scaler is not None:
            self._step_loss_scale = self.loss_scaler.scale.clone()

        if batch.label_count and batch.lr is not None:  # with no label, even momentum and decay must not move a weight
            self.optimizer.step(batch.number, batch.lr, grad_norm, self._step_loss_scale)
            if self.loss_scaler is not None:
                self.loss_scaler.update(grad_norm)
        if self.device.type == "cpu":
            cpu.recycle_gradients(self.optimizer.parameters.values())
        self.optimizer.zero_grad()
        return []

    def _new_zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)


class TiedWeights:
    """Keeps the copies of a tied weight identical when several stages hold one.

    The first stage of a tie owns the weight. It sums the gradients of all copies, and all stages step with that sum.
    """

    def __init__(self, ties: tuple[Tie, ...], stage: int, parameters: dict[str, Tensor]) -> None:
        self._ties = ties
        self._parameters = parameters
        self.owned_elsewhere: set[str] = set()
        """The names of the weights here that another stage owns. The owner counts them in the norm, and saves them."""
        for tie in ties:
            if stage in tie.other_stages:
                self.owned_elsewhere.update(tie.parameters)

    def get_grads(self, owner: int, holder: int) -> Message:
        """Return this stage's gradients of the weights that stage `owner` owns and stage `holder` has a copy of."""
        gradients = {}
        for tie in self._ties:
            if tie.owner != owner or holder not in tie.stages:
                continue
            for name in tie.parameters:
                gradient = self._parameters[name].grad
                if gradient is not None:
                    gradients[name] = gradient
        return Message(gradients)

    def add_grads(self, message: Message) -> None:
        """Add the gradients from another stage's copies to those of the owner."""
        for name, gradient in message.tensors.items():
            parameter = self._parameters[name]
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                parameter.grad.add_(gradient)

    def set_grads(self, message: Message) -> None:
        """Replace the gradients of this stage's copies by the owner's sums."""
        for name, gradient in message.tensors.items():
            self._parameters[name].grad = gradient
