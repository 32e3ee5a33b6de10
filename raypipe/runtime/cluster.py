"""Joining or starting a Ray cluster, and finding out what it has."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType

import ray

from raypipe.errors import ConfigError, Terminated
from raypipe.messages import first_line
from raypipe.runtime.autoscaler import AutoscalerLimits, read_limits
from raypipe.runtime.embedded import embedded_ray

_QUIET_INIT_OPTIONS = {"log_to_driver": False, "configure_logging": False}


@dataclass(frozen=True)
class Cluster:
    """The resources of a Ray cluster at the moment of connecting."""

    cpus_by_node: tuple[float, ...]
    """The cores of each node."""
    gpus_by_node: tuple[float, ...]
    """The GPUs of each node."""
    free_cpus: float
    """The cores, on all nodes together, that nobody has reserved."""
    memory: float
    """The bytes of host memory on all nodes together."""
    may_grow: bool
    """Whether nodes may join, so that it is worth waiting for what is lacking. A private Ray can't grow."""
    limits: AutoscalerLimits | None = None
    """What the autoscaler may launch, if that is known."""


@contextmanager
def connect() -> Iterator[Cluster]:
    """Use the Ray that the caller has initialized, else the one at RAY_ADDRESS, else start a private one."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    is_private = address == "local" and not ray.is_initialized()
    with ExitStack() as stack:
        if not ray.is_initialized():
            with _preserve_sigterm_handler():
                if is_private:
                    stack.enter_context(embedded_ray(**_QUIET_INIT_OPTIONS))
                else:
                    stack.enter_context(_join_cluster(address))
        stack.enter_context(_keep_sigterm_apart())
        yield _inspect_cluster(is_private)


def _inspect_cluster(is_private: bool) -> Cluster:
    nodes = [node for node in ray.nodes() if node["Alive"]]

    def amounts_by_node(resource: str) -> tuple[float, ...]:
        return tuple(node["Resources"].get(resource, 0.0) for node in nodes)

    return Cluster(
        cpus_by_node=amounts_by_node("CPU"),
        gpus_by_node=amounts_by_node("GPU"),
        free_cpus=ray.available_resources().get("CPU", 0.0),
        memory=sum(amounts_by_node("memory")) + sum(amounts_by_node("object_store_memory")),
        may_grow=not is_private,
        limits=None if is_private else read_limits(nodes),
    )


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Put the handler of SIGTERM back afterwards, since `ray.init` replaces it for good."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _keep_sigterm_apart() -> Iterator[None]:
    """Have `Terminated` leave the block as itself. Raised while Ray waits, it comes out as a plain Ctrl-C."""
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    raised: list[Terminated] = []

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except Terminated as interrupt:
            raised.append(interrupt)
            raise

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    except KeyboardInterrupt:
        if raised:
            raise raised[0] from None
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    try:
        ray.init(address=address, **_QUIET_INIT_OPTIONS)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise ConfigError(
            f"The Ray cluster at RAY_ADDRESS={address} can't be joined: {first_line(error)}. "
            "Start it, or unset RAY_ADDRESS to run on this machine."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()
