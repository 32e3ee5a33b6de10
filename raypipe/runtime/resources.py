"""Choosing a run's devices on a cluster, and the cores and GPUs that each stage reserves."""

import math
from collections.abc import Sequence
from dataclasses import replace

from raypipe.config import Config, Devices
from raypipe.config.schema import DeviceType
from raypipe.errors import ConfigError
from raypipe.messages import plural
from raypipe.runtime.autoscaler import NodeType
from raypipe.runtime.cluster import Cluster

Resources = dict[str, float]
"""What one stage reserves, in Ray's terms: an amount of "CPU", and perhaps of "GPU"."""

DEFAULT_CPU_STAGES = 2
_MAX_CORE_HALVINGS = 9


def choose_devices(config: Config, cluster: Cluster) -> Devices:
    """Return the devices for `config`. By default, each GPU is a stage, and without GPUs there are two stages."""
    device = _choose_device_type(config, cluster)
    if config.stages:
        stages = config.stages
    elif device == "cuda":
        stages = max(1, int(sum(cluster.gpus_by_node)) // config.replicas)
    else:
        stages = DEFAULT_CPU_STAGES
    if not cluster.may_grow:
        _check_machine_size(config, cluster, device, stages)
    return Devices.of(config, device, stages)


def _choose_device_type(config: Config, cluster: Cluster) -> DeviceType:
    """Return "cuda" or "cpu". Refuse a run on GPUs if there are none, unless it can wait for a known number."""
    has_gpus = sum(cluster.gpus_by_node) >= 1
    can_launch_gpus = any(node_type.gpus for node_type in _get_launchable_nodes(cluster))
    default_device: DeviceType = "cuda" if has_gpus or can_launch_gpus else "cpu"
    device = config.device or default_device
    if device == "cpu" or has_gpus:
        return device

    if can_launch_gpus and not config.stages:
        raise ConfigError(
            f"stages is not set, and the cluster has yet to launch its GPU nodes ({cluster.limits}). "
            "Set stages to the number of GPUs that the run should have, or set device=cpu."
        )
    if not cluster.may_grow or not config.stages:
        fix = "Set stages to wait for GPU nodes" if cluster.may_grow else "Install a CUDA build of torch and a driver"
        raise ConfigError(f"device=cuda, but no GPU was found. {fix}, or set device=cpu.")
    return device


def _check_machine_size(config: Config, cluster: Cluster, device: DeviceType, stages: int) -> None:
    """Refuse a run that needs more GPUs or cores than a cluster of fixed size has."""
    workers = stages * config.replicas
    request = f"stages={stages}"
    if config.replicas > 1:
        request += f" replicas={config.replicas}"

    gpus = int(sum(cluster.gpus_by_node))
    if device == "cuda" and workers > gpus * int(1 / config.gpus_per_stage):
        workers_per_gpu = math.ceil(workers / gpus)
        share = int(100 / workers_per_gpu) / 100
        raise ConfigError(
            f"{request} with gpus_per_stage={config.gpus_per_stage:g} needs more than the {plural(gpus, 'GPU')} "
            f"here. Lower stages, or share them with gpus_per_stage={share:g}."
        )
    if config.cpus_per_stage and workers * config.cpus_per_stage > sum(cluster.cpus_by_node):
        raise ConfigError(
            f"{request} with cpus_per_stage={config.cpus_per_stage:g} needs more than the "
            f"{sum(cluster.cpus_by_node):g} cores here. Lower cpus_per_stage, or leave it out."
        )


def choose_trial_resources(config: Config, cluster: Cluster) -> tuple[Devices, Resources]:
    """Return the devices of a sweep's trial, and what each of its stages reserves.

    Unless `cpus_per_stage` is set, a stage takes at most one core, so that trials run side by side.
    """
    devices = choose_devices(config, cluster)
    idle_cluster = replace(cluster, free_cpus=sum(cluster.cpus_by_node))
    resources = choose_stage_resources(devices, idle_cluster)
    resources["CPU"] = devices.cpus_per_stage or min(1.0, resources["CPU"])
    return replace(devices, cpus_per_stage=resources["CPU"]), resources


def choose_stage_resources(devices: Devices, cluster: Cluster) -> Resources:
    """Return what each stage reserves."""
    if devices.device == "cpu":
        return {"CPU": devices.cpus_per_stage or _choose_cores_for_cpu_stage(devices.workers, cluster)}
    return {
        "CPU": devices.cpus_per_stage or _choose_cores_for_gpu_stage(devices.workers, cluster),
        "GPU": devices.gpus_per_stage,
    }


def _choose_cores_for_cpu_stage(workers: int, cluster: Cluster) -> float:
    """Return an equal share of the cluster's cores, or of the largest launchable node's if it has none yet."""
    launchable_nodes = _get_launchable_nodes(cluster)
    total_cpus = sum(cluster.cpus_by_node)
    if launchable_nodes and total_cpus == 0:
        largest_node_cpus = max(node_type.cpus for node_type in launchable_nodes)
        return max(1.0, largest_node_cpus // workers)

    # Cores that are taken may be the caller's own, and never come free. But if most are taken, it pays to wait.
    node_cpus = sorted(cluster.cpus_by_node)
    taken_cpus = total_cpus - cluster.free_cpus
    if taken_cpus <= cluster.free_cpus:
        node_cpus[-1] -= min(taken_cpus, node_cpus[-1])
    return _divide_cores(node_cpus, workers)


def _choose_cores_for_gpu_stage(workers: int, cluster: Cluster) -> float:
    """Return one core, or less if the nodes with GPUs, present or launchable, have too few."""
    node_cpus = [cpus for cpus, gpus in zip(cluster.cpus_by_node, cluster.gpus_by_node, strict=True) if gpus]
    for node_type in _get_launchable_nodes(cluster):
        if node_type.gpus:
            node_cpus += [node_type.cpus] * node_type.max_nodes
    return min(1.0, _divide_cores(node_cpus, workers))


def _divide_cores(node_cpus: Sequence[float], workers: int) -> float:
    """Return the largest share that every worker can have: whole cores, or else a half, a quarter and so on."""
    shares: list[float] = list(range(int(max(node_cpus, default=0)), 0, -1))
    shares += [0.5**halvings for halvings in range(1, _MAX_CORE_HALVINGS + 1)]
    for share in shares:
        if sum(cpus // share for cpus in node_cpus) >= workers:
            return float(share)
    return 1.0


def _get_launchable_nodes(cluster: Cluster) -> tuple[NodeType, ...]:
    if cluster.limits is None:
        return ()
    return cluster.limits.node_types
