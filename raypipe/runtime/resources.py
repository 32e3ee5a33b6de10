"""Dividing a cluster's devices among the stages."""

from dataclasses import replace

from raypipe.config import Config, Devices
from raypipe.errors import ConfigError
from raypipe.runtime.cluster import Cluster


def choose_devices(config: Config, cluster: Cluster) -> Devices:
    """`config` with its `device`, `stages` and `transport` decided."""
    gpus = int(sum(cluster.gpus))
    can_launch = cluster.limits is not None and any(each.gpus for each in cluster.limits.types)
    device = config.device or ("cuda" if gpus or can_launch else "cpu")
    if device == "cuda" and not gpus and can_launch and not config.stages:
        raise ConfigError(
            f"stages is not set, and the cluster has yet to launch its GPU nodes ({cluster.limits}). "
            "Set stages to the number of GPUs that the run should have, or set device=cpu."
        )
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
    return Devices.of(config, device, stages)


def for_trial(config: Config, cluster: Cluster) -> tuple[Devices, dict[str, float]]:
    """A stage of a trial takes at most one core unless told otherwise, so that trials run side by side."""
    devices = choose_devices(config, cluster)
    resources = stage_resources(devices, replace(cluster, free_cpus=sum(cluster.cpus)))
    resources["CPU"] = devices.cpus_per_stage or min(1.0, resources["CPU"])
    return replace(devices, cpus_per_stage=resources["CPU"]), resources


def stage_resources(devices: Devices, cluster: Cluster) -> dict[str, float]:
    """What each stage reserves."""
    launchable = cluster.limits.types if cluster.limits else ()
    if devices.device == "cpu" and launchable and not sum(cluster.cpus):
        return {"CPU": devices.cpus_per_stage or max(1.0, max(each.cpus for each in launchable) // devices.workers)}
    if devices.device == "cpu":
        # Cores that are taken may be the caller's own, and never come free. If most are taken, it pays to wait.
        taken = sum(cluster.cpus) - cluster.free_cpus
        nodes = sorted(cluster.cpus)
        nodes[-1] -= min(taken, nodes[-1]) if taken <= cluster.free_cpus else 0
        return {"CPU": devices.cpus_per_stage or _share(tuple(nodes), devices.workers)}
    beside_gpus = tuple(cpus for cpus, gpus in zip(cluster.cpus, cluster.gpus, strict=True) if gpus)
    beside_gpus += tuple(each.cpus for each in launchable if each.gpus for _ in range(each.most))
    return {
        "CPU": devices.cpus_per_stage or min(1.0, _share(beside_gpus, devices.workers)),
        "GPU": devices.gpus_per_stage,
    }


def _share(nodes: tuple[float, ...], stages: int) -> float:
    """The most cores that each stage can have: a whole number, or else a half, a quarter and so on."""
    largest = int(max(nodes, default=0))
    shares = [*range(largest, 0, -1), *(0.5**halvings for halvings in range(1, 10))]
    return float(next((share for share in shares if sum(cpus // share for cpus in nodes) >= stages), 1))
