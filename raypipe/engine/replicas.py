"""Summing a stage's gradients over the replicas, in buckets that travel while the next ones are computed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.transports.base import PendingTransfer, StageCoroutine, wait_for
from raypipe.transports.replica_groups import ReplicaGroup

BUCKET_BYTES = 25 << 20


class ReplicaReducer:
    def __init__(
        self, team: ReplicaGroup, replica: int, parameters: Iterable[Tensor], backlog: WeightGradQueue
    ) -> None:
        self._team, self._replica, self._backlog = team, replica, backlog
        self._buckets = _buckets(list(parameters))
        self._pending: list[PendingTransfer] = []
        self._used = torch.zeros(0)

    def of(self, parameters: Iterable[Tensor]) -> "ReplicaReducer":
        """The same team, for some of the parameters."""
        return ReplicaReducer(self._team, self._replica, parameters, self._backlog)

    def share(self, loss: Tensor) -> None:
        """Start to replace the gradients and `loss` by their sums. Each bucket finishes its backlog first."""
        used = [True]
        for bucket in self._buckets:
            self._backlog.flush_weights(bucket)
            used += [each.grad is not None for each in bucket]
            parts = [each.new_zeros(each.numel()) if each.grad is None else each.grad.reshape(-1) for each in bucket]
            flat = torch.cat(parts) if len(parts) > 1 else parts[0]
            for each, part in zip(bucket, flat.split([len(part) for part in parts]), strict=True):
                each.grad = part.view(each.shape)
            self._pending.append(self._team.all_reduce(flat))
        self._used = torch.tensor(used, dtype=torch.float32)
        self._pending += [self._team.all_reduce(self._used), self._team.all_reduce(loss.view(1))]

    def gather(self) -> StageCoroutine:
        while self._pending:
            yield from wait_for(self._pending.pop(0))
        # A weight that no replica used gets no update, as in one process. The flags never were on the device.
        for parameter, used in zip((p for each in self._buckets for p in each), self._used.tolist()[1:], strict=True):
            if not used:
                parameter.grad = None

    def align(self, buffers: Iterable[Tensor]) -> StageCoroutine:
        """Give every replica the first one's buffers, which are those that get saved."""
        for buffer in dict.fromkeys(each for each in buffers if each.is_floating_point() and each.numel()):
            first = buffer.flatten().clone() if self._replica == 0 else buffer.new_zeros(buffer.numel())
            yield from wait_for(self._team.all_reduce(first))
            buffer.copy_(first.view(buffer.shape))


def _buckets(parameters: list[Tensor]) -> list[list[Tensor]]:
    """A large weight travels alone, and so without a copy."""
    buckets: list[list[Tensor]] = []
    room = 0
    for parameter in reversed(parameters):
        if not buckets or parameter.nbytes > room or parameter.dtype is not buckets[-1][0].dtype:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1].append(parameter)
        room -= parameter.nbytes
    return buckets
