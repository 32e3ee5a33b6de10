"""Transports: ordered, non-blocking messages between stages, whose shapes may change every time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from raypipe.transports.base import Rendezvous, Transport
from raypipe.transports.gloo import GlooTransport
from raypipe.transports.nccl import NcclTransport, nccl_group
from raypipe.transports.object_refs import ObjectRefTransport
from raypipe.transports.replica_groups import CollectiveReplicaGroup, MessageReplicaGroup, ReplicaGroup


class Backend(NamedTuple):
    transport: Callable[[Rendezvous], Transport]
    """Between the stages of one replica."""
    replica_group: Callable[[Rendezvous], ReplicaGroup]
    """Between the replicas of one stage."""


TRANSPORTS = {
    "nccl": Backend(
        partial(NcclTransport, communicator=partial(nccl_group, size=2)), partial(CollectiveReplicaGroup, nccl=True)
    ),
    "gloo": Backend(GlooTransport, CollectiveReplicaGroup),
    "ray": Backend(
        ObjectRefTransport, lambda ends: MessageReplicaGroup(ObjectRefTransport(ends), ends.stage, ends.stages)
    ),
}
