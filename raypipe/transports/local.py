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
class _LocalLink:
    """The sends and the receives, from one stage to another, that have no partner yet."""

    sends: deque[tuple[Message, Future[Any]]] = field(default_factory=deque)
    receives: deque[Future[Any]] = field(default_factory=deque)

    def match_oldest(self) -> None:
        """Complete the oldest send and the oldest receive, if there is one of each."""
        if not self.sends or not self.receives:
            return
        message, send_future = self.sends.popleft()
        copies = {key: tensor.detach().contiguous().clone() for key, tensor in message.tensors.items()}
        self.receives.popleft().set_result(Message(copies, message.metadata))
        send_future.set_result(None)


@dataclass(frozen=True)
class LocalTransport:
    """A `Transport` that copies tensors within the process."""

    rank: int
    links: dict[tuple[int, int], _LocalLink]
    """The links by (sender, receiver). All stages share this dict."""

    def send(self, peer: int, message: Message) -> PendingTransfer:
        future: Future[None] = Future()
        link = self.links[self.rank, peer]
        link.sends.append((message, future))
        link.match_oldest()
        return future

    def receive(self, peer: int) -> PendingTransfer:
        future: Future[Message] = Future()
        link = self.links[peer, self.rank]
        link.receives.append(future)
        link.match_oldest()
        return future

    def close(self) -> None:
        """Do nothing: there are no threads or sockets."""


def local_transports(stages: int) -> list[LocalTransport]:
    """Return a transport for each stage, all connected to each other."""
    links: dict[tuple[int, int], _LocalLink] = defaultdict(_LocalLink)
    return [LocalTransport(rank, links) for rank in range(stages)]
