"""Transports: ordered, non-blocking messages between stages, whose shapes may change every time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from raypipe.transports.base import Transport, Wiring
from raypipe.transports.gloo import GlooTransport
from raypipe.transports.nccl import NcclTransport, nccl_group
from raypipe.transports.object_refs import ObjectRefTransport
from raypipe.transports.replica_groups import ExchangeTeam, RingTeam, Team


class Medium(NamedTuple):
    transport: Callable[[Wiring], Transport]
    """Between the stages of one replica."""
    team: Callable[[Wiring], Team]
    """Between the replicas of one stage."""


TRANSPORTS = {
    "nccl": Medium(partial(NcclTransport, communicator=partial(nccl_group, size=2)), partial(RingTeam, nccl=True)),
    "gloo": Medium(GlooTransport, RingTeam),
    "ray": Medium(ObjectRefTransport, lambda ends: ExchangeTeam(ObjectRefTransport(ends), ends.stage, ends.stages)),
}
