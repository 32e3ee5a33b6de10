"""Cross-entropy over a vocabulary, without ever holding all the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.models.accumulation import add_product, is_trained
from raypipe.models.logits import LazyLogits
from raypipe.tasks.base import Loss

CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 26}
"""Logits held at once. Much smaller chunks slow the matrix products down."""
_CPU_TILE = 1024  # words per product; with GPT-2's whole vocabulary at once, MKL takes a quarter longer


def cross_entropy(logits: Tensor, positions: Tensor, targets: Tensor, scale: float | None) -> Loss:
    """The summed loss of `targets` at `positions`, which index the logits' flattened leading dimensions."""
    if isinstance(logits, LazyLogits):
        if logits.whole is None:
            return _chunked(logits, positions, targets, scale)
        logits = logits.whole
    total = F.cross_entropy(logits.flatten(0, -2).index_select(0, positions).float(), targets, reduction="sum")
    return Loss(total.detach(), None if scale is None else total * scale)


def _chunked(logits: LazyLogits, positions: Tensor, targets: Tensor, scale: float | None) -> Loss:
    """Each chunk's gradients are taken at once, while its logits exist. The projection's go straight into `.grad`."""
    hidden = logits.hidden.flatten(0, -2).index_select(0, positions)
    weight, bias = logits.weight, logits.bias
    trains_weight = scale is not None and is_trained(weight)
    chunks = max(1, -(-len(positions) * len(weight) // CHUNK_ELEMENTS[hidden.device.type]))
    total = hidden.new_zeros(())
    for_hidden, for_bias = [], []
    with torch.no_grad():
        for rows, wanted in zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            projected = _project(rows, weight, bias)
            loss, gradient = (_through_tail if logits.tail else _in_place)(logits, projected, wanted, scale is not None)
            total += loss
            if scale is not None:
                # The scale goes on the small factor of each product, which saves a pass over the logits.
                for_hidden.append((gradient @ weight).mul_(scale))
                if trains_weight:
                    add_product(weight, gradient.T, rows * scale)
                if bias is not None:
                    for_bias.append(gradient.sum(0) * scale)
            del projected, gradient
    if scale is None:
        return Loss(total, None)
    objective = (hidden * torch.cat(for_hidden)).sum()
    if bias is not None:
        objective = objective + (bias * torch.stack(for_bias).sum(0)).sum()
    return Loss(total, objective)


def _project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if rows.is_cuda:
        return F.linear(rows, weight, bias)
    projected = rows.new_empty(len(rows), len(weight))
    for words, part in zip(weight.split(_CPU_TILE), projected.split(_CPU_TILE, dim=1), strict=True):
        torch.mm(rows, words.T, out=part)
    return projected if bias is None else projected.add_(bias)


def _in_place(_: LazyLogits, projected: Tensor, targets: Tensor, training: bool) -> tuple[Tensor, Tensor]:
    """The loss, and if `training` its gradient, written over `projected`."""
    torch.log_softmax(projected, dim=1, out=projected)
    loss = -projected.gather(1, targets[:, None]).sum()
    if training:
        projected.exp_()
        projected.scatter_(1, targets[:, None], projected.gather(1, targets[:, None]) - 1)
    return loss, projected


def _through_tail(logits: LazyLogits, projected: Tensor, targets: Tensor, training: bool) -> tuple[Tensor, Tensor]:
    with torch.set_grad_enabled(training):
        loss = F.cross_entropy(logits.finish(projected.requires_grad_(training)), targets, reduction="sum")
    return loss.detach(), torch.autograd.grad(loss, projected)[0] if training else projected
