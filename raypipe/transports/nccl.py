"""Messages from GPU to GPU over NCCL.

A communicator has no tags, runs its operations in order, and holds a send until its receive. So each direction of
each pair of stages has a communicator of its own. Headers go over gloo: the host learns the shapes without waiting
for the device.

A communicator connects at its first transfer, which blocks the hosts at both ends. The driver therefore has every link
make one before training (runtime/links.py).
"""

from collections.abc import Callable
from contextlib import nullcontext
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
        if self.message is not None:
            for tensor in self.message.tensors.values():
                if tensor.is_cuda:
                    # It was allocated under the receiving stream, whose next tensor could otherwise take its memory
                    # while the compute stream still reads it.
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return self.message


class NcclTransport:
    """A `Transport` with a communicator of two ranks for each link.

    `new_communicator(store, rank)` returns one end of such a communicator.
    """

    def __init__(self, rendezvous: Rendezvous, new_communicator: Callable[[Any, int], Any]) -> None:
        self._device = rendezvous.device
        self._header_transport = GlooTransport(rendezvous)
        self._rank = rendezvous.rank
        self._communicators: dict[tuple[int, int], Any] = {}
        """This stage's end of each of its links, by (sender, receiver), in an order that all stages share."""
        for sender, receiver in sorted(rendezvous.links):
            store = dist.PrefixStore(f"link {sender} {receiver}", rendezvous.store)
            if self._rank == sender:
                self._communicators[sender, receiver] = new_communicator(store, _SENDER_RANK)
            elif self._rank == receiver:
                self._communicators[sender, receiver] = new_communicator(store, _RECEIVER_RANK)

        # torch starts a transfer only after all that is queued on the current stream. A receive needs none of the
        # queued computation, so it is posted under a stream on which nothing else runs.
        self._receiving_stream = None
        if self._device.type == "cuda":
            self._receiving_stream = torch.cuda.Stream(self._device)

    def send(self, peer: int, message: Message) -> PendingTransfer:
        header_send = self._header_transport.send(peer, Message({}, MessageHeader.from_message(message)))
        communicator = self._communicators[self._rank, peer]
        works = [communicator.send([buffer], _RECEIVER_RANK, _TAG) for buffer in as_byte_buffers(message)]
        return _PendingNcclTransfer(works, header_send=header_send)

    def receive(self, peer: int) -> PendingTransfer:
        """Start receiving, once the peer's host has reached its send. This blocks until then.

        The schedule checker proves that every program allows that wait.
        """
        header: MessageHeader = self._header_transport.receive(peer).result().metadata
        communicator = self._communicators[peer, self._rank]
        with nullcontext() if self._receiving_stream is None else torch.cuda.stream(self._receiving_stream):
            message = header.allocate(self._device)
            works = [communicator.recv([buffer], _SENDER_RANK, _TAG) for buffer in as_byte_buffers(message)]
        return _PendingNcclTransfer(works, message=message)

    def close(self) -> None:
        """Shut the communicators down. That may wait for the other end, so all stages go in the same order."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        for communicator in self._communicators.values():
            communicator.shutdown()
        self._header_transport.close()
