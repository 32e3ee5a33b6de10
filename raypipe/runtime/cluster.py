"""Joining or starting a Ray cluster."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import ray

from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.runtime.autoscaler import Limits, limits
from raypipe.runtime.embedded import embedded_ray

_QUIET = {"log_to_driver": False, "configure_logging": False}


@dataclass(frozen=True)
class Cluster:
    cpus: tuple[float, ...]
    gpus: tuple[float, ...]
    """Of each node."""
    free_cpus: float
    memory: float
    """Of all nodes together."""
    may_grow: bool
    """Whether it is worth waiting for what it lacks."""
    limits: Limits | None = None
    """What its autoscaler may launch, if that is known."""


@contextmanager
def connect() -> Iterator[Cluster]:
    """Use the Ray that the caller has initialized, else the one at RAY_ADDRESS, else a private one."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    given = ray.is_initialized() or address != "local"
    with ExitStack() as stack:
        if not ray.is_initialized():
            with _keeping_sigterm():
                stack.enter_context(_joined(address) if given else embedded_ray(**_QUIET))
        nodes = [node for node in ray.nodes() if node["Alive"]]
        cpus, gpus, heap, store = (
            tuple(node["Resources"].get(kind, 0.0) for node in nodes)
            for kind in ("CPU", "GPU", "memory", "object_store_memory")
        )
        free = ray.available_resources().get("CPU", 0.0)
        yield Cluster(cpus, gpus, free, sum(heap + store), given, limits(nodes) if given else None)


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` replaces that handler for good."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        ray.init(address=address, **_QUIET)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise ConfigError(
            f"The Ray cluster at RAY_ADDRESS={address} can't be joined: {first_line(error)}. "
            "Start it, or unset RAY_ADDRESS to run on this machine."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()
