"""Messages from GPU to GPU over NCCL.

A communicator has no tags, runs its operations in order, and holds a send until its receive. So each direction of
each pair of stages has a communicator of its own. Headers go over gloo: the host learns the shapes without waiting
for the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from raypipe.transports.base import Message, MessageHeader, PendingTransfer, Rendezvous, as_byte_buffers
from raypipe.transports.gloo import LINK_TIMEOUT, GlooTransport

# The two ranks in the communicator of one link.
_SENDER_RANK = 0
_RECEIVER_RANK = 1
_TAG = 0


def new_nccl_group(store: Any, rank: int, world_size: int) -> Any:
    """Return an NCCL process group on a high-priority stream, apart from `torch.distributed`'s default group."""
    nccl: Any = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 (CPU builds of torch lack it)
    options = nccl.Options(is_high_priority_stream=True)
    options._timeout = LINK_TIMEOUT
    return nccl(store, rank, world_size, options)


@dataclass
class _PendingNcclTransfer:
    """Operations queued on a communicator. Waiting for them holds up the compute stream, not the host."""

    works: list[Any]
    message: Message | None = None
    """The message that a receive fills."""
    header_send: PendingTransfer | None = None
    """The transfer of a send's header, over gloo."""

    def done(self) -> bool:
        if not all(work.is_completed() for work in self.works):
            return False
        return self.header_send is None or self.header_send.done()

    def result(self) -> Message | None:
        if self.header_send is not None:
            self.header_send.result()
        while self.works:
            self.works.pop(0).wait()
        return self.message


class NcclTransport:
    """A `Transport` with a communicator of two ranks for each link.

    `new_communicator(store, rank)` returns one end of such a communicator.
    """

    def __init__(self, rendezvous: Rendezvous, new_communicator: Callable[[Any, int], Any]) -> None:
        self._device = rendezvous.device
        self._header_transport = GlooTransport(rendezvous)
        self._outgoing: dict[int, Any] = {}
        self._incoming: dict[int, Any] = {}

        # A communicator's first operation blocks both hosts, so all stages open their links in the same order.
        warmup = torch.zeros(1, device=rendezvous.device)
        for sender, receiver in sorted(rendezvous.links):
            store = dist.PrefixStore(f"link {sender} {receiver}", rendezvous.store)
            if rendezvous.rank == sender:
                self._outgoing[receiver] = new_communicator(store, _SENDER_RANK)
                self._outgoing[receiver].send([warmup], _RECEIVER_RANK, _TAG).wait()
            elif rendezvous.rank == receiver:
                self._incoming[sender] = new_communicator(store, _RECEIVER_RANK)
                self._incoming[sender].recv([warmup], _SENDER_RANK, _TAG).wait()
            warmup.item()  # makes the host wait for the device

    def send(self, peer: int, message: Message) -> PendingTransfer:
        header_send = self._header_transport.send(peer, Message({}, MessageHeader.from_message(message)))
        works = [self._outgoing[peer].send([buffer], _RECEIVER_RANK, _TAG) for buffer in as_byte_buffers(message)]
        return _PendingNcclTransfer(works, header_send=header_send)

    def receive(self, peer: int) -> PendingTransfer:
        """Start receiving, once the peer's host has reached its send. This blocks until then.

        The schedule checker proves that every program allows that wait.
        """
        header: MessageHeader = self._header_transport.receive(peer).result().metadata
        message = header.allocate(self._device)
        works = [self._incoming[peer].recv([buffer], _SENDER_RANK, _TAG) for buffer in as_byte_buffers(message)]
        return _PendingNcclTransfer(works, message=message)

    def close(self) -> None:
        self._header_transport.close()
