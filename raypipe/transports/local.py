"""Messages between stages that share a thread, under NCCL's rules.

There are no tags and no buffers: a link pairs its sends and receives in order, a send stays unfinished until its
receive is posted, and only then is its data read. What runs on this transport can't deadlock on another.
"""

from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from raypipe.transports.base import Message, PendingTransfer


@dataclass
class _Link:
    sends: deque[tuple[Message, Future[Any]]] = field(default_factory=deque)
    receives: deque[Future[Any]] = field(default_factory=deque)

    def match(self) -> None:
        if self.sends and self.receives:
            (tensors, note), sent = self.sends.popleft()
            copies = {key: each.detach().contiguous().clone() for key, each in tensors.items()}
            self.receives.popleft().set_result(Message(copies, note))
            sent.set_result(None)


@dataclass(frozen=True)
class LocalTransport:
    stage: int
    links: dict[tuple[int, int], _Link]

    def send(self, peer: int, message: Message) -> PendingTransfer:
        link, sent = self.links[self.stage, peer], Future[Any]()
        link.sends.append((message, sent))
        link.match()
        return sent

    def receive(self, peer: int) -> PendingTransfer:
        link, received = self.links[peer, self.stage], Future[Any]()
        link.receives.append(received)
        link.match()
        return received

    def close(self) -> None:
        """It holds nothing of its own."""


def local_transports(stages: int) -> list[LocalTransport]:
    links: dict[tuple[int, int], _Link] = defaultdict(_Link)
    return [LocalTransport(stage, links) for stage in range(stages)]
