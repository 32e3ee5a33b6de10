"""Cross-entropy over a vocabulary, without ever holding all the logits."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.ops.lazy_logits import LazyLogits
from raypipe.ops.matmul import accumulate_weight_grad, matmul

CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 26}
"""Logits held at once. Much smaller chunks slow the matrix products down."""


LossWeight = float | Tensor | None
"""The weight of a label in the step: one over their count, times any loss scale. None when evaluating."""


class LossOutput(NamedTuple):
    total: Tensor
    """The sum over the micro-batch's labels, detached."""
    objective: Tensor | None
    """When training, the scalar whose backward pass completes the gradient of `scale * total`."""
    correct: Tensor | None = None
    """How many labels the model guessed, if the task counts that."""
    outputs: Tensor | None = None
    """When evaluating, what the task wants to know of each row."""


def cross_entropy(
    logits: Tensor,
    positions: Tensor,
    targets: Tensor,
    scale: LossWeight,
    smoothing: float = 0.0,
    count_hits: bool = False,
) -> LossOutput:
    """The summed loss of `targets` at `positions`, which index the logits' flattened leading dimensions."""
    rule = _Rule(scale, 0.0 if scale is None else smoothing, [] if count_hits else None)
    if isinstance(logits, LazyLogits) and logits.materialized is None:
        with torch.autocast(logits.device.type, enabled=False):
            total, objective = _chunked(logits, positions, targets, rule)
    else:
        whole = logits.materialize() if isinstance(logits, LazyLogits) else logits
        total = rule.loss(whole.flatten(0, -2).index_select(0, positions), targets)
        objective = None if scale is None else total * scale
    return LossOutput(total.detach(), objective, None if rule.hits is None else torch.stack(rule.hits).sum())


class _Rule(NamedTuple):
    scale: LossWeight
    smoothing: float
    hits: list[Tensor] | None
    """By chunk, if they are counted."""

    def tally(self, logits: Tensor, targets: Tensor) -> None:
        if self.hits is not None:
            self.hits.append((logits.argmax(1) == targets).sum())

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        self.tally(logits, targets)
        return F.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=self.smoothing)


def _chunked(logits: LazyLogits, positions: Tensor, targets: Tensor, rule: _Rule) -> tuple[Tensor, Tensor | None]:
    """Each chunk's gradients are taken at once, while its logits exist. The projection's go straight into `.grad`."""
    hidden = logits.hidden.flatten(0, -2).index_select(0, positions)
    weight, bias = logits.weight, logits.bias
    chunks = max(1, -(-len(positions) * len(weight) // CHUNK_ELEMENTS[hidden.device.type]))
    total = hidden.new_zeros((), dtype=torch.float32)
    for_hidden, for_bias = [], []
    with torch.no_grad():
        matrix, offset = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        for rows, wanted in zip(hidden.detach().tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            projected = matmul(rows, matrix.T, offset)
            loss, gradient, owed = (_through_tail if logits.tail else _in_place)(logits, projected, wanted, rule)
            total += loss
            if owed is not None:
                for_hidden.append(matmul(gradient, matrix).mul_(owed))
                if weight.requires_grad:
                    # Of several chunks none may wait, or all the logits would be held after all.
                    logits.grad_queue.add(
                        weight, partial(accumulate_weight_grad, weight, gradient.T, rows * owed), chunks == 1
                    )
                if bias is not None:
                    for_bias.append(gradient.sum(0, dtype=torch.float32) * owed)
            del projected, gradient
    if rule.scale is None:
        return total, None
    objective = (hidden * torch.cat(for_hidden)).sum(dtype=torch.float32)
    if bias is not None:
        objective = objective + (bias * torch.stack(for_bias).sum(0)).sum()
    return total, objective


def _in_place(_: LazyLogits, projected: Tensor, targets: Tensor, rule: _Rule) -> tuple[Tensor, Tensor, LossWeight]:
    """The loss; if training, its gradient, written over `projected`; and the factor that this gradient still lacks."""
    rule.tally(projected, targets)
    wide, scale, smoothing = projected.float(), rule.scale, rule.smoothing
    torch.log_softmax(wide, dim=1, out=wide)
    loss = -wide.gather(1, targets[:, None]).sum()
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * wide.mean(1).sum()
    if scale is not None:
        wide.exp_()
        wide.scatter_(1, targets[:, None], wide.gather(1, targets[:, None]) - (1 - smoothing))
        if smoothing:
            wide.sub_(smoothing / wide.shape[1])
        if wide is not projected:  # in half precision, small gradients need their scale before they are rounded
            return loss, torch.mul(wide, scale, out=projected), 1.0
    return loss, projected, scale  # on the small factor of each product, the scale saves a pass over the logits


def _through_tail(
    logits: LazyLogits, projected: Tensor, targets: Tensor, rule: _Rule
) -> tuple[Tensor, Tensor, LossWeight]:
    scale = rule.scale
    with torch.set_grad_enabled(scale is not None):
        finished = logits.finish(projected.requires_grad_(scale is not None))
        loss = rule.loss(finished, targets)
        if scale is None:
            return loss, projected, None
        return loss.detach(), torch.autograd.grad(loss * scale, projected)[0], 1.0
