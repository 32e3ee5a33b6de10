"""The log-probabilities of given tokens, with their gradients, without ever holding all the logits.

The weight of a token in a preference loss depends on all the tokens of its pair, so unlike cross-entropy it is not
known while a chunk of logits exists. A frozen head needs no second look at them: each token's gradient with respect to
its hidden state is kept, and scaled in the backward pass. A trained head projects each chunk again.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.ops import cpu
from raypipe.ops.cross_entropy import CHUNK_ELEMENTS
from raypipe.ops.layers import accumulate_weight_grad, matmul
from raypipe.ops.lazy_logits import LazyLogits


def token_log_probs(logits: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
    """Return the log-probability of each of `targets`, in float32. The arguments are those of `cross_entropy`."""
    if not isinstance(logits, LazyLogits) or logits.materialized is not None:
        whole = logits.materialize() if isinstance(logits, LazyLogits) else logits
        return -F.cross_entropy(whole.flatten(0, -2).index_select(0, positions).float(), targets, reduction="none")

    hidden = logits.hidden.flatten(0, -2).index_select(0, positions)
    replaced = None if logits.replaced is None else logits.replaced.values.flatten(0, -2).index_select(0, positions)
    head = _ChunkedHead(logits, targets)
    inputs = (hidden, logits.weight, logits.bias, replaced)
    with torch.autocast(hidden.device.type, enabled=False):
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
            losses: Tensor = _TokenLosses.apply(head, *inputs)
        else:
            losses = head.compute_losses(hidden, replaced)
    return -losses


class _ChunkedHead:
    """The vocabulary projection of some `LazyLogits`, which it applies to a chunk of hidden states at a time."""

    def __init__(self, logits: LazyLogits, targets: Tensor) -> None:
        self.weight = logits.weight
        self.bias = logits.bias
        self.grad_queue = logits.grad_queue
        self.replaced_ids = None if logits.replaced is None else logits.replaced.ids
        self.post_ops = logits.post_ops
        self.targets = targets
        chunk_elements = CHUNK_ELEMENTS[logits.chunked_for or targets.device.type]
        self.chunk_count = max(1, math.ceil(len(targets) * len(self.weight) / chunk_elements))

    @torch.no_grad()
    def compute_losses(self, hidden: Tensor, replaced: Tensor | None) -> Tensor:
        """Return each token's negative log-probability."""
        losses = []
        for rows, projected in self._project(hidden, self._cast_weight(hidden), replaced):
            losses.append(self._score(projected, self.targets[rows], scales=None)[0])
            del projected  # free this chunk before the next one is projected
        return torch.cat(losses)

    def compute_grads(
        self, hidden: Tensor, replaced: Tensor | None, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Return the losses, and the gradients of `sum(losses * scales)` for `hidden`, the bias and `replaced`.

        That of a trained weight goes to the gradient queue.
        """
        weight = self._cast_weight(hidden)
        losses, hidden_grads, bias_grads, replaced_grads = [], [], [], []
        for rows, projected in self._project(hidden, weight, replaced):
            chunk_losses, grad = self._score(projected, self.targets[rows], scales[rows])
            losses.append(chunk_losses)
            if self.replaced_ids is not None:
                replaced_grads.append(grad.index_select(1, self.replaced_ids))
                grad.index_fill_(1, self.replaced_ids, 0)
            hidden_grads.append(matmul(grad, weight))
            if self.weight.requires_grad:
                # If several chunks waited in the queue, all the logits would be held after all.
                term = partial(accumulate_weight_grad, self.weight, grad.T, hidden[rows])
                self.grad_queue.add(self.weight, term, may_wait=self.chunk_count == 1)
                del term
            if self.bias is not None and self.bias.requires_grad:
                bias_grads.append(grad.sum(0, dtype=torch.float32))
            del projected, grad
        bias_grad = torch.stack(bias_grads).sum(0) if bias_grads else None
        replaced_grad = torch.cat(replaced_grads) if replaced_grads else None
        return torch.cat(losses), torch.cat(hidden_grads), bias_grad, replaced_grad

    def _cast_weight(self, hidden: Tensor) -> Tensor:
        return self.weight if self.weight.is_cpu else self.weight.to(hidden.dtype)  # a CPU casts a tile at a time

    def _project(self, hidden: Tensor, weight: Tensor, replaced: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Yield the rows of each chunk, with their projection."""
        bias = None if self.bias is None else self.bias.to(hidden.dtype)
        is_brief = weight.is_cpu and not self.weight.requires_grad  # no queued term will hold the logits
        multiply = cpu.matmul_into_scratch if is_brief else matmul

        def project(rows: slice) -> Tensor:
            projected = multiply(hidden[rows], weight.T, bias)
            if replaced is not None and self.replaced_ids is not None:
                projected.index_copy_(1, self.replaced_ids, replaced[rows])
            return projected

        size = math.ceil(len(hidden) / self.chunk_count)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            yield rows, project(rows)

    def _score(self, projected: Tensor, targets: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return a chunk's losses and, given `scales`, their gradient for `projected`, which may be overwritten."""
        if not self.post_ops:
            return _score_in_place(projected, targets, scales), projected
        with torch.set_grad_enabled(scales is not None):
            logits = projected = projected.detach().requires_grad_(scales is not None)
            for operation in self.post_ops:
                logits = operation(logits)
            losses = F.cross_entropy(logits.float(), targets, reduction="none")
        return losses.detach(), projected if scales is None else torch.autograd.grad(losses, projected, scales)[0]


def _score_in_place(logits: Tensor, targets: Tensor, scales: Tensor | None) -> Tensor:
    """Return each row's loss. Given `scales`, overwrite `logits` with `(softmax - one_hot(targets)) * scales`."""
    # On a CPU, each tile stays in the cache through all these passes over it.
    size = max(1, cpu.CACHED_ELEMENTS // logits.shape[1]) if logits.is_cpu and cpu.are_kernels_on() else len(logits)
    losses = []
    for start in range(0, len(logits), size):
        rows = slice(start, start + size)
        tile, index = logits[rows], targets[rows, None]
        log_probs = tile.float()  # the same tensor, unless the logits are in another precision
        torch.log_softmax(log_probs, dim=1, out=log_probs)
        losses.append(-log_probs.gather(1, index)[:, 0])
        if scales is not None:
            grad = log_probs.exp_()
            grad.scatter_(1, index, grad.gather(1, index) - 1)
            torch.mul(grad, scales[rows, None], out=tile)
    return torch.cat(losses)


class _TokenLosses(torch.autograd.Function):
    """`_ChunkedHead.compute_losses`, with a backward pass. `weight` and `bias` are the head's own."""

    @staticmethod
    def forward(ctx: Any, head: _ChunkedHead, hidden: Tensor, weight: Tensor, bias: Any, replaced: Any) -> Tensor:
        is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        if is_trained or hidden.dtype is torch.float16:  # in fp16, small gradients need their scale before rounding
            ctx.head = head
            ctx.save_for_backward(hidden, replaced)
            return head.compute_losses(hidden, replaced)
        ctx.head = None
        ones = hidden.new_ones(len(hidden), dtype=torch.float32)
        losses, hidden_grad, _, replaced_grad = head.compute_grads(hidden, replaced, ones)
        ctx.save_for_backward(hidden_grad, replaced_grad)
        return losses

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.head is None:
            hidden_grad, replaced_grad = (
                None if grad is None else grad * scales[:, None] for grad in ctx.saved_tensors
            )
            return None, hidden_grad, None, None, replaced_grad
        hidden, replaced = ctx.saved_tensors
        _, hidden_grad, bias_grad, replaced_grad = ctx.head.compute_grads(hidden.detach(), replaced, scales)
        return None, hidden_grad, None, bias_grad, replaced_grad
