"""What a transport is, and the parts that all of them use."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Message(NamedTuple):
    tensors: dict[Any, Tensor]
    metadata: Any = None
    """Small plain data that goes with them."""


class PendingTransfer(Protocol):
    """A transfer under way."""

    def done(self) -> bool:
        """Whether `result` would return without blocking this thread."""

    def result(self) -> Any: ...


StageCoroutine = Generator[PendingTransfer, None, Any]
"""Work that yields whatever it has to wait for."""


def wait_for(pending: PendingTransfer) -> StageCoroutine:
    if not pending.done():
        yield pending
    return pending.result()


class Transport(Protocol):
    """Messages from one stage to another arrive in the order sent. There are no tags."""

    def send(self, peer: int, message: Message) -> PendingTransfer:
        """Start sending. The tensors must not change until the result is in, which may need the peer's `receive`."""

    def receive(self, peer: int) -> PendingTransfer:
        """Start receiving the next message from `peer`. The result is the `Message`, on this stage's device."""

    def close(self) -> None:
        """Send nothing more. Once all stages have done this, their threads and sockets are gone."""


class Outbox:
    """Sends that nobody waits for yet."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._sending = transport, deque[PendingTransfer]()

    def send(self, peer: int, message: Message) -> None:
        self._sending.append(self._transport.send(peer, message))
        while self._sending and self._sending[0].done():
            self._sending.popleft().result()

    def finish(self) -> StageCoroutine:
        while self._sending:
            yield from wait_for(self._sending.popleft())


class Header(NamedTuple):
    """All of a message but its data, which a receiver needs in order to make room for that."""

    forms: list[tuple[Any, tuple[int, ...], torch.dtype]]
    note: Any

    @staticmethod
    def of(message: Message) -> "Header":
        return Header([(key, tuple(each.shape), each.dtype) for key, each in message.tensors.items()], message.metadata)

    def allocate(self, device: torch.device | str) -> Message:
        return Message(
            {key: torch.empty(shape, dtype=dtype, device=device) for key, shape, dtype in self.forms}, self.note
        )


def payload(message: Message) -> list[Tensor]:
    """The message's data as flat bytes, in the header's order. For contiguous tensors these are views."""
    dense = (each.detach().contiguous() for each in message.tensors.values() if each.numel())
    return [each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in dense]


class Inbox:
    """Pairs what arrives, on any thread and in any order, with the receives of the stage."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[tuple[int, int], Future[Any]] = {}
        self._expected: dict[int, int] = defaultdict(int)

    def slot(self, peer: int, number: int) -> Future[Any]:
        """The future of `peer`'s message `number`. It is asked for twice: to fill it and to read it."""
        with self._lock:
            future = self._futures.pop((peer, number), None)
            return future or self._futures.setdefault((peer, number), Future())

    def next_from(self, peer: int) -> Future[Any]:
        self._expected[peer] += 1
        return self.slot(peer, self._expected[peer] - 1)


@dataclass(frozen=True)
class OnDevice:
    """A message on its way into host memory, which goes on to the stage's device when it is taken."""

    arriving: PendingTransfer
    device: torch.device

    def done(self) -> bool:
        return self.arriving.done()

    def result(self) -> Message:
        tensors, note = self.arriving.result()
        return Message({key: each.to(self.device, non_blocking=True) for key, each in tensors.items()}, note)


@dataclass(frozen=True)
class Rendezvous:
    """What a stage is given to connect with the others."""

    stage: int
    stages: int
    links: frozenset[tuple[int, int]]
    """Every (sender, receiver) pair."""
    device: torch.device
    host: str
    """The address at which the other stages reach this one."""
    store: Any
    """A `torch.distributed` store that all stages share."""
    inbox: Inbox = field(default_factory=Inbox)
    couriers: Sequence[Callable[..., Any]] = ()
    """For each stage, a remote call that gives its arguments to `object_refs.deliver` there."""

    @property
    def senders(self) -> list[int]:
        return sorted(sender for sender, receiver in self.links if receiver == self.stage)
