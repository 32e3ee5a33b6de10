"""Teams: the copies of one stage in all replicas, which add up their gradients."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from raypipe.errors import PeerLostError
from raypipe.messages import first_line
from raypipe.transports.base import Message, PendingTransfer, Rendezvous, Transport
from raypipe.transports.gloo import gloo_group
from raypipe.transports.nccl import nccl_group


class ReplicaGroup(Protocol):
    def all_reduce(self, tensor: Tensor) -> PendingTransfer:
        """Start to replace `tensor` by its sum over the team. All call this in one order, and get the same bits."""


class CollectiveReplicaGroup:
    """The all-reduce of gloo, and if asked that of NCCL for what is on a GPU."""

    def __init__(self, wiring: Rendezvous, nccl: bool = False) -> None:
        self._host = gloo_group(dist.PrefixStore("gloo", wiring.store), wiring.stage, wiring.stages, wiring.host)
        self._device = self._host
        if nccl:
            self._device = nccl_group(dist.PrefixStore("nccl", wiring.store), wiring.stage, wiring.stages)
            # NCCL connects at its first operation, which blocks the host.
            self.all_reduce(torch.zeros(1, device=wiring.device)).result()

    def all_reduce(self, tensor: Tensor) -> PendingTransfer:
        return _Reducing((self._device if tensor.is_cuda else self._host).allreduce([tensor]))


@dataclass(frozen=True)
class _Reducing:
    work: Any

    def done(self) -> bool:
        return bool(self.work.is_completed())

    def result(self) -> None:
        try:
            self.work.wait()
        except RuntimeError as error:
            raise PeerLostError(f"The link to another replica broke: {first_line(error)}.") from error


@dataclass(frozen=True)
class MessageReplicaGroup:
    """For a transport that has only messages: each member sends its tensor to every other."""

    transport: Transport
    member: int
    size: int

    def all_reduce(self, tensor: Tensor) -> PendingTransfer:
        own, device = tensor.clone(), tensor.device
        others = [peer for peer in range(self.size) if peer != self.member]
        sends = [self.transport.send(peer, Message({"part": own})) for peer in others]
        receives = [self.transport.receive(peer) for peer in others]

        def finish() -> None:
            parts = [each.result().tensors["part"].to(device) for each in receives]
            parts.insert(self.member, own)
            tensor.copy_(sum(parts[1:], parts[0]))
            for send in sends:
                send.result()

        return _Exchanging([*sends, *receives], finish)


@dataclass
class _Exchanging:
    transfers: list[PendingTransfer]
    finish: Any

    def done(self) -> bool:
        return all(each.done() for each in self.transfers)

    def result(self) -> None:
        finish, self.finish, self.transfers = self.finish, None, []
        if finish is not None:
            finish()
