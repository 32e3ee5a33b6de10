"""Joining or starting a Ray cluster, and dividing its devices among the stages."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import ray
import torch

from raypipe.config import Config
from raypipe.errors import ConfigError, first_line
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


@contextmanager
def connect() -> Iterator[Cluster]:
    """Use the Ray that the caller has initialized, else the one at RAY_ADDRESS, else a private one."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    given = ray.is_initialized() or address != "local"
    with ExitStack() as stack:
        if not ray.is_initialized():
            if threading.current_thread() is threading.main_thread():  # Ray replaces this handler for good
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            stack.enter_context(_joined(address) if given else embedded_ray(torch.cuda.device_count(), **_QUIET))
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpus, gpus = (tuple(node.get(kind, 0.0) for node in nodes) for kind in ("CPU", "GPU"))
        memory = sum(node.get("memory", 0) + node.get("object_store_memory", 0) for node in nodes)
        yield Cluster(cpus, gpus, ray.available_resources().get("CPU", 0.0), memory, may_grow=given)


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


def with_devices(config: Config, cluster: Cluster) -> Config:
    """`config` with its `device`, `stages` and `transport` decided."""
    gpus = int(sum(cluster.gpus))
    device = config.device or ("cuda" if gpus else "cpu")
    if device == "cuda" and not gpus and not (cluster.may_grow and config.stages):
        fix = "Set stages to wait for GPU nodes" if cluster.may_grow else "Install a CUDA build of torch and a driver"
        raise ConfigError(f"device=cuda, but no GPU was found. {fix}, or set device=cpu.")
    stages = config.stages or (max(1, gpus // config.replicas) if device == "cuda" else 2)
    workers = stages * config.replicas
    wanted = f"stages={stages}" + (f" replicas={config.replicas}" if config.replicas > 1 else "")
    if device == "cuda" and not cluster.may_grow and workers > gpus * int(1 / config.gpus_per_stage):
        share = int(100 / -(-workers // gpus)) / 100
        raise ConfigError(
            f"{wanted} with gpus_per_stage={config.gpus_per_stage:g} needs more than the {gpus} GPU"
            f"{'s' * (gpus > 1)} here. Lower stages, or share them with gpus_per_stage={share:g}."
        )
    if not cluster.may_grow and workers * (config.cpus_per_stage or 0) > sum(cluster.cpus):
        raise ConfigError(
            f"{wanted} with cpus_per_stage={config.cpus_per_stage:g} needs more than the "
            f"{sum(cluster.cpus):g} cores here. Lower cpus_per_stage, or leave it out."
        )
    own_gpus = device == "cuda" and config.gpus_per_stage > 0.5
    if config.transport == "nccl" and not own_gpus:
        raise ConfigError("transport=nccl needs a GPU for each stage alone. Set transport=gloo, or leave it out.")
    return config.updated(device=device, stages=stages, transport=config.transport or ("nccl" if own_gpus else "gloo"))


def stage_resources(config: Config, cluster: Cluster) -> dict[str, float]:
    """What each stage reserves."""
    if config.device == "cpu":
        # Cores that are taken may be the caller's own, and never come free. If most are taken, it pays to wait.
        taken = sum(cluster.cpus) - cluster.free_cpus
        nodes = sorted(cluster.cpus)
        nodes[-1] -= min(taken, nodes[-1]) if taken <= cluster.free_cpus else 0
        return {"CPU": config.cpus_per_stage or _share(tuple(nodes), config.workers)}
    beside_gpus = tuple(cpus for cpus, gpus in zip(cluster.cpus, cluster.gpus, strict=True) if gpus)
    return {"CPU": config.cpus_per_stage or min(1.0, _share(beside_gpus, config.workers)), "GPU": config.gpus_per_stage}


def _share(nodes: tuple[float, ...], stages: int) -> float:
    """The most cores that each stage can have: a whole number, or else a half, a quarter and so on."""
    largest = int(max(nodes, default=0))
    shares = [*range(largest, 0, -1), *(0.5**halvings for halvings in range(1, 10))]
    return float(next((share for share in shares if sum(cpus // share for cpus in nodes) >= stages), 1))
