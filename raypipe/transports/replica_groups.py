"""The all-reduce with which the replicas of one stage add up their gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from raypipe.errors import PeerLostError
from raypipe.transports.advice import summarize_link_error
from raypipe.transports.base import Message, PendingTransfer, Rendezvous, Transport
from raypipe.transports.gloo import new_gloo_group
from raypipe.transports.nccl import new_nccl_group


class ReplicaGroup(Protocol):
    """The workers that hold the same stage, one in each replica."""

    def all_reduce(self, tensor: Tensor) -> PendingTransfer:
        """Start replacing `tensor` by its sum over the group. All must call in one order, and all get the same bits."""

    def close(self) -> None:
        """Leave the group. All must call this at once."""


class CollectiveReplicaGroup:
    """A `ReplicaGroup` on gloo's all-reduce. With `use_nccl`, tensors on a GPU go through NCCL's."""

    def __init__(self, rendezvous: Rendezvous, use_nccl: bool = False) -> None:
        gloo_store = dist.PrefixStore("gloo", rendezvous.store)
        self._cpu_group = new_gloo_group(gloo_store, rendezvous.rank, rendezvous.world_size, rendezvous.host)
        self._cuda_group = self._cpu_group
        self._device = rendezvous.device
        if use_nccl:
            nccl_store = dist.PrefixStore("nccl", rendezvous.store)
            self._cuda_group = new_nccl_group(nccl_store, rendezvous.rank, rendezvous.world_size)

    def all_reduce(self, tensor: Tensor) -> PendingTransfer:
        group = self._cuda_group if tensor.is_cuda else self._cpu_group
        return _PendingAllReduce(group.allreduce([tensor]))

    def close(self) -> None:
        if self._cuda_group is not self._cpu_group:
            torch.cuda.synchronize(self._device)
            self._cuda_group.shutdown()


@dataclass(frozen=True)
class _PendingAllReduce:
    """The `Work` object of a process group's all-reduce, as a `PendingTransfer`."""

    work: Any

    def done(self) -> bool:
        return bool(self.work.is_completed())

    def result(self) -> None:
        try:
            self.work.wait()
        except RuntimeError as error:
            raise PeerLostError(f"The link to another replica broke: {summarize_link_error(str(error))}") from error


@dataclass(frozen=True)
class MessageReplicaGroup:
    """A `ReplicaGroup` for a transport without collectives: each rank sends its tensor to every other."""

    transport: Transport
    rank: int
    world_size: int

    def all_reduce(self, tensor: Tensor) -> PendingTransfer:
        local_term = tensor.clone()
        peers = [peer for peer in range(self.world_size) if peer != self.rank]
        sends = [self.transport.send(peer, Message({"term": local_term})) for peer in peers]
        receives = [self.transport.receive(peer) for peer in peers]

        def add_terms() -> None:
            # Every rank adds in the order of the ranks, so all get the same bits.
            terms = [receive.result().tensors["term"].to(tensor.device) for receive in receives]
            terms.insert(self.rank, local_term)
            tensor.copy_(sum(terms[1:], terms[0]))
            for send in sends:
                send.result()

        return _PendingExchange(sends + receives, add_terms)

    def close(self) -> None:
        self.transport.close()


@dataclass
class _PendingExchange:
    """The sends and receives of one all-reduce. The first call of `result` adds the terms up, and lets go of them."""

    transfers: list[PendingTransfer]
    add_terms: Callable[[], None] | None

    def done(self) -> bool:
        return all(transfer.done() for transfer in self.transfers)

    def result(self) -> None:
        add_terms = self.add_terms
        self.add_terms = None
        self.transfers = []
        if add_terms is not None:
            add_terms()
