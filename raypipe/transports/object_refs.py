"""Messages through Ray's object store, straight from actor to actor."""

from collections import Counter
from concurrent.futures import Future
from typing import Any

from raypipe.transports.base import (
    Inbox,
    Message,
    MessageHeader,
    PendingHostReceive,
    PendingTransfer,
    Rendezvous,
    as_byte_buffers,
)


class ObjectRefTransport:
    """A `Transport` in which a send is a remote call of `deliver` in the receiver's actor."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._send_counts: Counter[int] = Counter()

    def send(self, peer: int, message: Message) -> PendingTransfer:
        arrays = [buffer.cpu().numpy() for buffer in as_byte_buffers(message)]
        header = MessageHeader.from_message(message)
        # An actor with several threads does not keep the order of calls, so the messages are numbered.
        sequence_number = self._send_counts[peer]
        # Ray copies the arrays before the call returns, and passes large ones as object refs.
        delivery = self._rendezvous.deliver_to[peer](self._rendezvous.rank, sequence_number, header, arrays)
        self._send_counts[peer] += 1
        future: Future[None] = delivery.future()
        return future

    def receive(self, peer: int) -> PendingTransfer:
        return PendingHostReceive(self._rendezvous.inbox.next_from(peer), self._rendezvous.device)

    def close(self) -> None:
        """Do nothing: the threads and sockets are Ray's."""


def deliver(inbox: Inbox, sender: int, sequence_number: int, header: MessageHeader, arrays: list[Any]) -> None:
    """Put a message into the receiver's inbox. The arrays are copied, because they are the object store's memory."""
    message = header.allocate("cpu")
    for buffer, array in zip(as_byte_buffers(message), arrays, strict=True):
        buffer.numpy()[:] = array
    inbox.get_future(sender, sequence_number).set_result(message)
