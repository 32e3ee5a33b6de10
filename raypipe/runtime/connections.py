"""A worker's side of its links to other workers. `links.py` has the driver's side, which calls these methods."""

import socket
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist

from raypipe.engine.devices import LinkSpeed
from raypipe.errors import PeerLostError
from raypipe.runtime.rpc import CallThread, StageClient
from raypipe.transports import TRANSPORTS, object_refs
from raypipe.transports.base import Inbox, Message, Rendezvous, Transport
from raypipe.transports.replica_groups import ReplicaGroup

_FIRST_MESSAGE_NUMBERS = 1 << 16

# The messages with which a link is timed.
_SMALL_MESSAGE_BYTES = 4
_MEDIUM_MESSAGE_BYTES = 1 << 20
_SLOW_MESSAGE_SECONDS = 0.005  # if the medium message takes this long, the large one would take seconds
_LARGE_MESSAGE_BYTES = {"cpu": 8 << 20, "cuda": 64 << 20}
_ROUND_TRIPS = 4

StoreAddress = Path | tuple[str, int]
"""The path of a `FileStore`, or the host and port of a `TCPStore`."""


@dataclass(frozen=True)
class WorkerGroup:
    """Workers that connect with each other: the stages of a replica, or the replicas of a stage."""

    name: str
    workers: tuple[int, ...]
    """The worker of each rank."""
    links: frozenset[tuple[int, int]]
    """Every (sender, receiver) pair of ranks."""
    is_replica_group: bool = False
    """Whether the workers all-reduce, and send no messages."""


class Connections:
    """The groups that one worker has joined, by their names."""

    def __init__(self, worker: int, device: torch.device) -> None:
        self._worker = worker
        self._device = device
        self.transports: dict[str, Transport] = {}
        self.replica_groups: dict[str, ReplicaGroup] = {}
        self._inboxes: dict[str, Inbox] = {}
        self._tcp_stores: list[Any] = []  # a store serves only while it is referred to

    def start_tcp_store(self) -> tuple[str, int]:
        """Start the store through which workers on several nodes find each other, and return its host and port."""
        host = ray.util.get_node_ip_address()
        # The socket is bound here, so that the store listens on this node's address alone.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        self._tcp_stores.append(store)
        return host, port

    def join(self, group: WorkerGroup, transport: str, store_address: StoreAddress, clients: list[StageClient]) -> None:
        """Join a group. All its workers must be called at once. `clients` has a client for every worker of the run."""
        if isinstance(store_address, Path):
            store: dist.Store = dist.FileStore(str(store_address), -1)
        else:
            host, port = store_address
            store = dist.TCPStore(host, port)
        channel = f"{store_address} {group.name}"  # unique to this group and this load
        deliver_to = []
        for worker in group.workers:
            deliver_to.append(partial(clients[worker].submit, CallThread.DELIVERY, "deliver", channel))
        rendezvous = Rendezvous(
            rank=group.workers.index(self._worker),
            world_size=len(group.workers),
            links=group.links,
            device=self._device,
            host=ray.util.get_node_ip_address(),
            store=dist.PrefixStore(group.name, store),
            inbox=self._get_inbox(channel),
            deliver_to=deliver_to,
        )
        if group.is_replica_group:
            self.replica_groups[group.name] = TRANSPORTS[transport].replica_group(rendezvous)
        else:
            self.transports[group.name] = TRANSPORTS[transport].transport(rendezvous)

    def leave(self, group: WorkerGroup) -> None:
        """Close the links of a group. All its workers must be called at once."""
        if group.is_replica_group:
            self.replica_groups.pop(group.name).close()
        else:
            self.transports.pop(group.name).close()

    def open_link(self, group: WorkerGroup, sender: int, receiver: int) -> None:
        """Make the first transfer between two ranks, and check what arrives. Both ends must be called at once.

        NCCL connects only now. On some mainboards, a transfer between GPUs ends without an error and without its data.
        """
        transport = self.transports[group.name]
        numbers = torch.arange(_FIRST_MESSAGE_NUMBERS, dtype=torch.int32)
        if group.workers[sender] == self._worker:
            transport.send(receiver, Message({"numbers": numbers.to(self._device)})).result()
            self._wait_for_device()
        elif not transport.receive(sender).result().tensors["numbers"].cpu().equal(numbers):
            raise PeerLostError("The data that arrived is not what was sent.")

    def open_replica_group(self, group: WorkerGroup) -> None:
        """Make the first all-reduce, and check its sum. All the group's workers must be called at once."""
        numbers = torch.arange(_FIRST_MESSAGE_NUMBERS, dtype=torch.float32)
        total = numbers.to(self._device, copy=True)
        self.replica_groups[group.name].all_reduce(total).result()
        if not total.cpu().allclose(numbers * len(group.workers)):
            raise PeerLostError("The all-reduce gave a wrong sum.")

    def time_link(self, group: WorkerGroup) -> LinkSpeed:
        """Time a small message and a large one in a group of two workers. Both must be called at once."""
        latency = self._time_one_way(group, _SMALL_MESSAGE_BYTES)
        large_bytes = _MEDIUM_MESSAGE_BYTES
        large_seconds = self._time_one_way(group, large_bytes)
        if large_seconds < _SLOW_MESSAGE_SECONDS:
            large_bytes = _LARGE_MESSAGE_BYTES[self._device.type]
            large_seconds = self._time_one_way(group, large_bytes)
        transfer_seconds = max(large_seconds - latency, large_seconds / 2)
        return LinkSpeed(latency=latency, bytes_per_second=large_bytes / transfer_seconds)

    def deliver(self, channel: str, *message_parts: Any) -> None:
        """Take in a message that another worker sent with `transport=ray`."""
        object_refs.deliver(self._get_inbox(channel), *message_parts)

    def _time_one_way(self, group: WorkerGroup, size: int) -> float:
        """Return half the seconds of the fastest round trip of a message of `size` bytes, as the first rank saw it."""
        transport = self.transports[group.name]
        rank = group.workers.index(self._worker)
        peer = 1 - rank
        message = Message({"data": torch.zeros(size, dtype=torch.uint8, device=self._device)})
        round_trip_seconds = []
        for _ in range(_ROUND_TRIPS):
            start = time.perf_counter()
            for sender in (0, 1):
                if rank == sender:
                    transport.send(peer, message).result()
                else:
                    transport.receive(peer).result()
            self._wait_for_device()
            round_trip_seconds.append(time.perf_counter() - start)
        seconds = min(round_trip_seconds) / 2
        if rank == 0:
            transport.send(peer, Message({}, seconds)).result()
            return seconds
        return float(transport.receive(peer).result().metadata)

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _get_inbox(self, channel: str) -> Inbox:
        return self._inboxes.setdefault(channel, Inbox())  # a message may arrive before this worker has joined
