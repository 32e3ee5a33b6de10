"""Messages through Ray's object store, straight from actor to actor."""

from collections import Counter
from concurrent.futures import Future
from typing import Any

from raypipe.transports.base import Header, Inbox, Message, OnDevice, PendingTransfer, Rendezvous, payload


class ObjectRefTransport:
    def __init__(self, wiring: Rendezvous) -> None:
        self._wiring = wiring
        self._sent: Counter[int] = Counter()

    def send(self, peer: int, message: Message) -> PendingTransfer:
        # Ray copies the arrays before the call returns, and passes large ones as object refs. The number restores
        # the order, which an actor with several threads does not keep.
        arrays = [part.cpu().numpy() for part in payload(message)]
        delivery = self._wiring.couriers[peer](self._wiring.stage, self._sent[peer], Header.of(message), arrays)
        self._sent[peer] += 1
        future: Future[None] = delivery.future()
        return future

    def receive(self, peer: int) -> PendingTransfer:
        return OnDevice(self._wiring.inbox.next_from(peer), self._wiring.device)

    def close(self) -> None:
        """It holds nothing of its own."""


def deliver(inbox: Inbox, sender: int, number: int, header: Header, arrays: list[Any]) -> None:
    """The receiving end. It copies, because the arrays are the object store's own memory."""
    message = header.allocate("cpu")
    for part, array in zip(payload(message), arrays, strict=True):
        part.numpy()[:] = array
    inbox.slot(sender, number).set_result(message)
