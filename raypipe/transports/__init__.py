"""Transports: ordered, non-blocking messages between stages, whose shapes may change every time."""

from collections.abc import Callable

from raypipe.transports import gloo, nccl, object_refs
from raypipe.transports.base import Transport, Wiring

TRANSPORTS: dict[str, Callable[[Wiring], Transport]] = {
    "nccl": nccl.connect,
    "gloo": gloo.GlooTransport,
    "ray": object_refs.ObjectRefTransport,
}
