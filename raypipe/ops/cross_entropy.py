"""Cross-entropy over a vocabulary, without ever holding all the logits.

The logits of a language model are its largest activation. Given `LazyLogits`, the loss projects only the positions
that have a label, a chunk at a time, and takes each chunk's gradients while its logits exist. What it leaves for
`backward` is a small surrogate, which hands the finished gradients to the rest of the model.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.ops import cpu
from raypipe.ops.layers import accumulate_weight_grad, matmul
from raypipe.ops.lazy_logits import LazyLogits

CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 26}
"""How many logits each type of device holds at once. Much smaller chunks slow the matrix products down."""

LossWeight = float | Tensor | None
"""The weight of one label in the step: one over the number of labels, times any loss scale. None when evaluating."""


class LossOutput(NamedTuple):
    """The loss of one micro-batch."""

    total: Tensor
    """The loss summed over the micro-batch's labels, detached."""
    objective: Tensor | None
    """When training, the scalar whose backward pass completes the gradient of `loss_weight * total`."""
    correct: Tensor | None = None
    """How many labels the model predicted correctly, if the task counts that."""
    outputs: Tensor | None = None
    """When evaluating, what the task needs of each row for its scores."""
    statistics: Tensor | None = None
    """When training, a vector of sums over the micro-batch, from which the task makes a step's own metrics."""


def cross_entropy(
    logits: Tensor,
    positions: Tensor,
    targets: Tensor,
    loss_weight: LossWeight,
    smoothing: float = 0.0,
    count_correct: bool = False,
) -> LossOutput:
    """Return the summed cross-entropy of `targets`.

    Args:
        logits: An ordinary tensor or `LazyLogits`, with the classes in the last dimension.
        positions: For each target, its index into the flattened leading dimensions of `logits`.
        targets: The correct class at each of `positions`.
        loss_weight: The weight of one label in the gradient, or None to evaluate.
        smoothing: Label smoothing, which applies only when training.
        count_correct: Whether to count the targets that have the highest logit.
    """
    if loss_weight is None:
        smoothing = 0.0
    criterion = _Criterion(loss_weight, smoothing, count_correct)

    if isinstance(logits, LazyLogits) and logits.materialized is None:
        with torch.autocast(logits.device.type, enabled=False):
            total, objective = _compute_in_chunks(logits, positions, targets, criterion)
    else:
        if isinstance(logits, LazyLogits):
            logits = logits.materialize()
        total = criterion.compute_loss(logits.flatten(0, -2).index_select(0, positions), targets)
        objective = None if loss_weight is None else total * loss_weight
    return LossOutput(total.detach(), objective, criterion.total_correct())


class _Criterion:
    """The settings of one call of `cross_entropy`, and its running count of correct predictions."""

    def __init__(self, loss_weight: LossWeight, smoothing: float, count_correct: bool) -> None:
        self.loss_weight = loss_weight
        self.smoothing = smoothing
        self._counts_correct = count_correct
        self._correct_by_chunk: list[Tensor] = []

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return torch's own summed loss for a matrix of logits, and count the correct predictions."""
        self.count_correct(logits, targets)
        return F.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=self.smoothing)

    def count_correct(self, logits: Tensor, targets: Tensor) -> None:
        if self._counts_correct:
            self._correct_by_chunk.append((logits.argmax(1) == targets).sum())

    def total_correct(self) -> Tensor | None:
        if not self._counts_correct:
            return None
        return torch.stack(self._correct_by_chunk).sum()


class _ChunkLoss(NamedTuple):
    """The loss of one chunk and, when training, its gradient."""

    total: Tensor
    grad: Tensor | None = None
    """The gradient with respect to the projection's output, still to be multiplied by `grad_scale`."""
    grad_scale: float | Tensor = 1.0


def _compute_in_chunks(
    logits: LazyLogits, positions: Tensor, targets: Tensor, criterion: _Criterion
) -> tuple[Tensor, Tensor | None]:
    """Return the summed loss and the objective. The gradient of the projection's weight goes to the gradient queue."""
    hidden = logits.hidden.flatten(0, -2).index_select(0, positions)
    weight = logits.weight
    bias = logits.bias
    num_logits = len(positions) * len(weight)
    num_chunks = max(1, math.ceil(num_logits / CHUNK_ELEMENTS[logits.chunked_for or hidden.device.type]))

    replaced = logits.replaced
    if replaced is not None:
        replaced = replaced._replace(values=replaced.values.flatten(0, -2).index_select(0, positions))

    total = hidden.new_zeros((), dtype=torch.float32)
    hidden_grads = []
    bias_grads = []
    replaced_grads = []
    with torch.no_grad():
        cast_weight = weight if weight.is_cpu else weight.to(hidden.dtype)  # a CPU casts a tile at a time
        cast_bias = None if bias is None else bias.to(hidden.dtype)
        hidden_chunks = hidden.detach().tensor_split(num_chunks)
        target_chunks = targets.tensor_split(num_chunks)
        for index, (hidden_chunk, target_chunk) in enumerate(zip(hidden_chunks, target_chunks, strict=True)):
            if weight.is_cpu and not weight.requires_grad:  # no queued term will hold the logits
                projected = cpu.matmul_into_scratch(hidden_chunk, cast_weight.T, cast_bias)
            else:
                projected = matmul(hidden_chunk, cast_weight.T, cast_bias)
            if replaced is not None:
                projected.index_copy_(1, replaced.ids, replaced.values.tensor_split(num_chunks)[index])
            if logits.post_ops:
                loss, grad, grad_scale = _loss_with_autograd(logits, projected, target_chunk, criterion)
            else:
                loss, grad, grad_scale = _loss_in_place(projected, target_chunk, criterion)
            total += loss

            if grad is not None:
                if replaced is not None:
                    replaced_grads.append(grad.index_select(1, replaced.ids) * grad_scale)
                    grad.index_fill_(1, replaced.ids, 0)
                hidden_grads.append(matmul(grad, cast_weight).mul_(grad_scale))
                if weight.requires_grad:
                    # If several chunks waited in the queue, all the logits would be held after all.
                    logits.grad_queue.add(
                        weight,
                        partial(accumulate_weight_grad, weight, grad.T, hidden_chunk * grad_scale),
                        may_wait=num_chunks == 1,
                    )
                if bias is not None:
                    bias_grads.append(grad.sum(0, dtype=torch.float32) * grad_scale)
            del projected, grad  # free this chunk before the next one is projected

    if criterion.loss_weight is None:
        return total, None
    # The gradient of sum(x * g) with respect to x is g, so this objective passes on the gradients found above.
    objective = (hidden * torch.cat(hidden_grads)).sum(dtype=torch.float32)
    if bias is not None:
        objective = objective + (bias * torch.stack(bias_grads).sum(0)).sum()
    if replaced is not None:
        objective = objective + (replaced.values * torch.cat(replaced_grads)).sum(dtype=torch.float32)
    return total, objective


def _loss_in_place(logits: Tensor, targets: Tensor, criterion: _Criterion) -> _ChunkLoss:
    """Return the loss of a chunk of logits, and overwrite them with their gradient, `softmax - one_hot(targets)`."""
    rows = max(1, cpu.CACHED_ELEMENTS // logits.shape[1])
    if logits.is_cpu and logits.element_size() == 2 and len(logits) > rows and cpu.are_kernels_on():
        # Each tile's float32 copy stays in the cache.
        losses = map(partial(_loss_in_place, criterion=criterion), logits.split(rows), targets.split(rows))
        total = torch.stack([loss.total for loss in losses]).sum()
        return _ChunkLoss(total, None if criterion.loss_weight is None else logits)

    criterion.count_correct(logits, targets)
    smoothing = criterion.smoothing
    target_index = targets[:, None]

    log_probs = logits.float()  # the same tensor, unless the logits are in another precision
    torch.log_softmax(log_probs, dim=1, out=log_probs)
    loss = -log_probs.gather(1, target_index).sum()
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * log_probs.mean(1).sum()
    if criterion.loss_weight is None:
        return _ChunkLoss(loss)

    grad = log_probs.exp_()
    grad.scatter_(1, target_index, grad.gather(1, target_index) - (1 - smoothing))
    if smoothing:
        grad.sub_(smoothing / grad.shape[1])
    if log_probs is not logits:
        # In half precision, small gradients need their scale before they are rounded.
        return _ChunkLoss(loss, torch.mul(grad, criterion.loss_weight, out=logits))
    # The caller scales the small tensors instead, which saves a pass over the logits.
    return _ChunkLoss(loss, logits, grad_scale=criterion.loss_weight)


def _loss_with_autograd(logits: LazyLogits, projected: Tensor, targets: Tensor, criterion: _Criterion) -> _ChunkLoss:
    """Return the loss of a chunk that the model changes after the projection. Autograd finds its gradient."""
    is_training = criterion.loss_weight is not None
    with torch.set_grad_enabled(is_training):
        chunk_logits = logits.apply_post_ops(projected.requires_grad_(is_training))
        loss = criterion.compute_loss(chunk_logits, targets)
        if criterion.loss_weight is None:
            return _ChunkLoss(loss)
        return _ChunkLoss(loss.detach(), torch.autograd.grad(loss * criterion.loss_weight, projected)[0])
