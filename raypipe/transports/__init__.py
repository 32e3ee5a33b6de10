"""Transports: ordered, non-blocking messages between stages, whose shapes may change every time.

Read `base.py` first, for the `Transport` protocol. `gloo.py`, `nccl.py` and `object_refs.py` implement it between
processes, and `local.py` within one thread. `replica_groups.py` has the all-reduce between replicas.
`advice.py` says what to try when a link does not open.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from raypipe.transports.base import Rendezvous, Transport
from raypipe.transports.gloo import GlooTransport
from raypipe.transports.nccl import NcclTransport, new_nccl_group
from raypipe.transports.object_refs import ObjectRefTransport
from raypipe.transports.replica_groups import CollectiveReplicaGroup, MessageReplicaGroup, ReplicaGroup


class Backend(NamedTuple):
    """What one value of the `transport` setting connects the workers with."""

    transport: Callable[[Rendezvous], Transport]
    """Connects the stages of one replica."""
    replica_group: Callable[[Rendezvous], ReplicaGroup]
    """Connects the replicas of one stage."""


def _connect_replicas_by_object_refs(rendezvous: Rendezvous) -> ReplicaGroup:
    return MessageReplicaGroup(ObjectRefTransport(rendezvous), rendezvous.rank, rendezvous.world_size)


TRANSPORTS = {
    "nccl": Backend(
        transport=partial(NcclTransport, new_communicator=partial(new_nccl_group, world_size=2)),
        replica_group=partial(CollectiveReplicaGroup, use_nccl=True),
    ),
    "gloo": Backend(transport=GlooTransport, replica_group=CollectiveReplicaGroup),
    "ray": Backend(transport=ObjectRefTransport, replica_group=_connect_replicas_by_object_refs),
}
