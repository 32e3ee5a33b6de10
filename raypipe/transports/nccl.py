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

from raypipe.transports.base import Header, Message, PendingTransfer, Rendezvous, payload
from raypipe.transports.gloo import PATIENCE, GlooTransport

_SENDER, _RECEIVER = 0, 1


def nccl_group(store: Any, rank: int, size: int) -> Any:
    nccl: Any = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 (CPU builds of torch lack it)
    options = nccl.Options(is_high_priority_stream=True)
    options._timeout = PATIENCE
    return nccl(store, rank, size, options)


@dataclass
class _Queued:
    """Operations queued on a communicator. Waiting for them holds up the compute stream, not the host."""

    works: list[Any]
    message: Message | None = None
    header: PendingTransfer | None = None

    def done(self) -> bool:
        return all(work.is_completed() for work in self.works) and (self.header is None or self.header.done())

    def result(self) -> Message | None:
        if self.header is not None:
            self.header.result()
        while self.works:
            self.works.pop(0).wait()
        return self.message


class NcclTransport:
    def __init__(self, wiring: Rendezvous, communicator: Callable[[Any, int], Any]) -> None:
        """`communicator(store, rank)` makes one end of a group of two."""
        self._device = wiring.device
        self._headers = GlooTransport(wiring)
        self._to: dict[int, Any] = {}
        self._from: dict[int, Any] = {}
        # A communicator's first operation blocks both hosts, so all stages open their links in the same order.
        probe = torch.zeros(1, device=wiring.device)
        for sender, receiver in sorted(wiring.links):
            store = dist.PrefixStore(f"link {sender} {receiver}", wiring.store)
            if wiring.stage == sender:
                self._to[receiver] = communicator(store, _SENDER)
                self._to[receiver].send([probe], _RECEIVER, 0).wait()
            elif wiring.stage == receiver:
                self._from[sender] = communicator(store, _RECEIVER)
                self._from[sender].recv([probe], _SENDER, 0).wait()
            probe.item()

    def send(self, peer: int, message: Message) -> PendingTransfer:
        header = self._headers.send(peer, Message({}, Header.of(message)))
        return _Queued([self._to[peer].send([part], _RECEIVER, 0) for part in payload(message)], header=header)

    def receive(self, peer: int) -> PendingTransfer:
        """Blocks until the peer's host has reached its send. The checker proves that every program allows that."""
        message = self._headers.receive(peer).result().metadata.allocate(self._device)
        return _Queued([self._from[peer].recv([part], _SENDER, 0) for part in payload(message)], message)

    def close(self) -> None:
        self._headers.close()
