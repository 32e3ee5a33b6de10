"""Data parallelism: all-reducing a stage's gradients over the replicas of the pipeline."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.transports.base import PendingTransfer, StageCoroutine, wait_for
from raypipe.transports.replica_groups import ReplicaGroup

BUCKET_BYTES = 25 << 20
"""The max size of a bucket of several gradients. It is also the default of `DistributedDataParallel`."""


class ReplicaReducer:
    """Sums the gradients of `parameters` over the replicas, in buckets that travel while the next are computed."""

    def __init__(
        self, group: ReplicaGroup, replica: int, parameters: Iterable[Tensor], grad_queue: WeightGradQueue
    ) -> None:
        self._group = group
        self._replica = replica
        self._grad_queue = grad_queue
        self._buckets = _split_into_buckets(list(parameters))
        self._pending: list[PendingTransfer] = []
        self._grad_counts = torch.zeros(0)
        """For each parameter, the number of replicas on which it has a gradient. It is never on the device."""

    def for_parameters(self, parameters: Iterable[Tensor]) -> "ReplicaReducer":
        """Return a reducer over the same replicas for only these parameters."""
        return ReplicaReducer(self._group, self._replica, parameters, self._grad_queue)

    def start_all_reduce(self, loss: Tensor) -> None:
        """Start to replace the gradients and `loss` by their sums over the replicas, in place.

        Each bucket's queued weight gradients are computed just before it leaves.
        """
        has_grad = [True]  # a placeholder, so that a stage with nothing to train sends no empty tensor
        for bucket in self._buckets:
            self._grad_queue.flush_weights(bucket)
            has_grad.extend(parameter.grad is not None for parameter in bucket)
            self._pending.append(self._group.all_reduce(_flatten_grads(bucket)))
        self._grad_counts = torch.tensor(has_grad, dtype=torch.float32)
        self._pending.append(self._group.all_reduce(self._grad_counts))
        self._pending.append(self._group.all_reduce(loss.view(1)))

    def wait_for_all_reduce(self) -> StageCoroutine:
        """Wait for the sums. A weight that no replica used is left with no gradient, as in one process."""
        while self._pending:
            yield from wait_for(self._pending.pop(0))
        grad_counts = self._grad_counts.tolist()[1:]
        for parameter, count in zip(chain.from_iterable(self._buckets), grad_counts, strict=True):
            if not count:
                parameter.grad = None

    def broadcast_buffers(self, buffers: Iterable[Tensor]) -> StageCoroutine:
        """Give every replica the floating-point buffers of the first, which are those that get saved."""
        for buffer in dict.fromkeys(buffers):
            if not buffer.is_floating_point() or not buffer.numel():
                continue
            # The others add zeros, which makes the all-reduce a broadcast.
            values = buffer.flatten().clone() if self._replica == 0 else buffer.new_zeros(buffer.numel())
            yield from wait_for(self._group.all_reduce(values))
            buffer.copy_(values.view(buffer.shape))


def _split_into_buckets(parameters: list[Tensor]) -> list[list[Tensor]]:
    """Group the parameters by dtype and size, last first. A large weight travels alone, and so without a copy."""
    buckets: list[list[Tensor]] = []
    free_bytes = 0
    for parameter in reversed(parameters):
        if not buckets or parameter.nbytes > free_bytes or parameter.dtype is not buckets[-1][0].dtype:
            buckets.append([])
            free_bytes = BUCKET_BYTES
        buckets[-1].append(parameter)
        free_bytes -= parameter.nbytes
    return buckets


def _flatten_grads(bucket: list[Tensor]) -> Tensor:
    """Return a bucket's gradients as one flat tensor, and make each `.grad` a view of it. A missing one is zeros."""
    gradients = []
    for parameter in bucket:
        if parameter.grad is None:
            gradients.append(parameter.new_zeros(parameter.numel()))
        else:
            gradients.append(parameter.grad.reshape(-1))
    flat = torch.cat(gradients) if len(gradients) > 1 else gradients[0]
    views = flat.split([len(gradient) for gradient in gradients])
    for parameter, view in zip(bucket, views, strict=True):
        parameter.grad = view.view(parameter.shape)
    return flat
