"""The `Transport` protocol, and the parts that its implementations share."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Message(NamedTuple):
    """What one stage sends to another."""

    tensors: dict[Any, Tensor]
    metadata: Any = None
    """Small plain data that travels with the tensors."""


class PendingTransfer(Protocol):
    """A send, receive or all-reduce that has been started."""

    def done(self) -> bool:
        """Return whether `result` would return without blocking this thread."""

    def result(self) -> Any:
        """Wait for the transfer. Return the `Message` of a receive, and None otherwise."""


StageCoroutine = Generator[PendingTransfer, None, Any]
"""A stage's work, as a generator that yields each transfer that it has to wait for."""


def wait_for(transfer: PendingTransfer) -> StageCoroutine:
    """Return the result of `transfer`, after yielding it if it is unfinished. Use this with `yield from`."""
    if not transfer.done():
        yield transfer
    return transfer.result()


class Transport(Protocol):
    """One stage's links to the others. There are no tags: the messages on a link arrive in the order sent."""

    def send(self, peer: int, message: Message) -> PendingTransfer:
        """Start sending. The tensors must not change until the send is done, which may need the peer's `receive`."""

    def receive(self, peer: int) -> PendingTransfer:
        """Start receiving the next message from `peer`. The result is the `Message`, on this stage's device."""

    def close(self) -> None:
        """Send nothing more. Once all stages have done this, their threads and sockets are gone."""


class Outbox:
    """Keeps track of the sends that a stage has started and not yet waited for."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._pending_sends: deque[PendingTransfer] = deque()

    def send(self, peer: int, message: Message) -> None:
        """Start a send, and let go of earlier ones that are done."""
        self._pending_sends.append(self._transport.send(peer, message))
        while self._pending_sends and self._pending_sends[0].done():
            self._pending_sends.popleft().result()

    def finish(self) -> StageCoroutine:
        """Wait until every send is done."""
        while self._pending_sends:
            yield from wait_for(self._pending_sends.popleft())


class MessageHeader(NamedTuple):
    """A message without the contents of its tensors. The receiver allocates its buffers from this."""

    specs: list[tuple[Any, tuple[int, ...], torch.dtype]]
    """The key, shape and dtype of each tensor."""
    metadata: Any

    @staticmethod
    def from_message(message: Message) -> "MessageHeader":
        """Return the header of `message`."""
        specs = [(key, tuple(tensor.shape), tensor.dtype) for key, tensor in message.tensors.items()]
        return MessageHeader(specs, message.metadata)

    def allocate(self, device: torch.device | str) -> Message:
        """Return a message with this header, whose tensors are uninitialized."""
        tensors = {key: torch.empty(shape, dtype=dtype, device=device) for key, shape, dtype in self.specs}
        return Message(tensors, self.metadata)


def as_byte_buffers(message: Message) -> list[Tensor]:
    """Return each non-empty tensor as flat bytes, in the header's order. For a contiguous tensor, that is a view."""
    buffers = []
    for tensor in message.tensors.values():
        if tensor.numel():
            dense = tensor.detach().contiguous()
            buffers.append(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8))
    return buffers


class Inbox:
    """Pairs the messages that arrive, on any thread and in any order, with the stage's calls to `receive`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[tuple[int, int], Future[Any]] = {}
        self._receive_counts: dict[int, int] = defaultdict(int)

    def get_future(self, peer: int, sequence_number: int) -> Future[Any]:
        """Return the future of one message. It is requested twice, to fill it and to read it, and then forgotten."""
        key = (peer, sequence_number)
        with self._lock:
            future = self._futures.pop(key, None)
            if future is None:
                future = Future()
                self._futures[key] = future
            return future

    def next_from(self, peer: int) -> Future[Any]:
        """Return the future of the next message that the stage has yet to take from `peer`."""
        sequence_number = self._receive_counts[peer]
        self._receive_counts[peer] += 1
        return self.get_future(peer, sequence_number)


@dataclass(frozen=True)
class PendingHostReceive:
    """A receive into host memory, whose tensors are moved to the stage's device when the result is taken."""

    host_transfer: PendingTransfer
    device: torch.device

    def done(self) -> bool:
        return self.host_transfer.done()

    def result(self) -> Message:
        message = self.host_transfer.result()
        tensors = {key: tensor.to(self.device, non_blocking=True) for key, tensor in message.tensors.items()}
        return Message(tensors, message.metadata)


@dataclass(frozen=True)
class Rendezvous:
    """What a worker needs to connect with a group: the stages of its replica, or the replicas of its stage."""

    rank: int
    """This worker's index in the group."""
    world_size: int
    links: frozenset[tuple[int, int]]
    """Every (sender, receiver) pair of ranks."""
    device: torch.device
    host: str
    """The address at which the others reach this worker."""
    store: Any
    """A `torch.distributed` store that the group shares."""
    inbox: Inbox = field(default_factory=Inbox)
    deliver_to: Sequence[Callable[..., Any]] = ()
    """For each rank, a remote call that passes its arguments to `object_refs.deliver` in that worker."""

    @property
    def senders(self) -> list[int]:
        """The ranks that send to this one."""
        return sorted(sender for sender, receiver in self.links if receiver == self.rank)

    @property
    def receivers(self) -> list[int]:
        """The ranks that this one sends to."""
        return sorted(receiver for sender, receiver in self.links if sender == self.rank)
