"""Reserving the devices of all stages in one placement group: whether that can ever succeed, and the wait for it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray

from raypipe.errors import ConfigError, StageLostError
from raypipe.messages import plural
from raypipe.runtime import autoscaler
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.resources import Resources

MAX_REMINDER_SECONDS = 60.0
"""The longest time between two messages that say what a run is waiting for."""

_FIRST_REMINDER_SECONDS = 3.0
_REMINDER_BACKOFF = 4
_MIN_FEASIBILITY_WAIT_SECONDS = 10.0  # for nodes that are being started by hand
_MAX_FEASIBILITY_WAIT_SECONDS = 25.0  # the autoscaler considers the requests every five seconds
_ROUNDING_TOLERANCE = 1e-6


@contextmanager
def reserve_group(resources: Resources, workers: int, strategy: str = "PACK") -> Iterator[Any]:
    """Request a placement group with a bundle for each stage, yield it without waiting, and remove it afterwards."""
    group = ray.util.placement_group([resources] * workers, strategy=strategy)
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def wait_for_group(group: Any, resources: Resources, workers: int, notify: Callable[[str], None]) -> None:
    """Wait until the cluster provides a placement group, and tell the user why from time to time."""
    seconds = _FIRST_REMINDER_SECONDS
    while not group.wait(seconds):
        notify(describe_wait(resources, workers))
        seconds = min(_REMINDER_BACKOFF * seconds, MAX_REMINDER_SECONDS)


def is_placed(group: Any) -> bool:
    """Return whether all of a placement group's bundles are on nodes. This does not wait."""
    return bool(ray.util.placement_group_table(group)["state"] == "CREATED")


def count_stages_on_nodes(resources: Resources) -> int:
    """Return for how many stages, each with `resources`, the living nodes would have room if they were idle."""
    stages = 0
    for node in ray.nodes():
        if node["Alive"]:
            amounts = node["Resources"]
            stages += _count_stages_on_node(resources, amounts.get("CPU", 0), amounts.get("GPU", 0))
    return stages


def count_free_stages(resources: Resources) -> int:
    """Return an upper bound on the stages, each with `resources`, for which the living nodes have room now."""
    free = ray.available_resources()
    in_free_resources = _count_stages_on_node(resources, free.get("CPU", 0), free.get("GPU", 0))
    return min(count_stages_on_nodes(resources), in_free_resources)


def describe_wait(resources: Resources, workers: int) -> str:
    """Return a message that says what a run is waiting for, what is free, and what the autoscaler is doing."""
    available = ray.available_resources()
    free = _format_resources({name: available.get(name, 0) for name in resources})
    advice = autoscaler.describe_activity() or "To ask for less, lower stages or cpus_per_stage."
    return f"Waiting for the cluster to provide {_format_request(resources, workers)}; {free} are free. {advice}"


def sort_bundles_by_node(group: Any, bundles: Sequence[int]) -> list[tuple[int, str]]:
    """Return each bundle with its node, so that neighbours share a node. Ray packs them, but not by their numbers."""
    node_by_bundle = ray.util.placement_group_table(group)["bundles_to_node_id"]
    nodes = [node_by_bundle[bundle] for bundle in bundles]
    if not all(nodes):  # Ray is looking for another place for a bundle
        raise StageLostError("A node died as the stages were starting.")
    return sorted(zip(bundles, nodes, strict=True), key=lambda placed: nodes.index(placed[1]))


def check_capacity(resources: Resources, workers: int, cluster: Cluster, notify: Callable[[str], None]) -> None:
    """Refuse a request that the cluster could not meet even if it were idle and had all the nodes that it may."""
    stages_on_node = partial(_count_stages_on_node, resources)
    capacity = sum(map(stages_on_node, cluster.cpus_by_node, cluster.gpus_by_node))
    if capacity >= workers:
        return

    if cluster.limits is not None:
        capacity = cluster.limits.max_stages(stages_on_node)
        if capacity >= workers:
            return
        reason = f"With all the nodes that its autoscaler may launch ({cluster.limits}), the cluster"
        fix = "raise max_workers"
    else:
        if cluster.may_grow and not _is_reported_infeasible(resources, workers, notify):
            return
        reason = "The cluster can launch no node that would help, and"
        fix = "add nodes"
    raise ConfigError(
        f"This run can never fit: it needs {_format_request(resources, workers)}. {reason} has room for {capacity}. "
        f"Lower stages, replicas or what each stage takes (cpus_per_stage, gpus_per_stage), or {fix}."
    )


def _count_stages_on_node(resources: Resources, node_cpus: float, node_gpus: float) -> int:
    """Return how many stages, each with `resources`, fit on a node."""
    node_resources = {"CPU": node_cpus, "GPU": node_gpus}
    return min(int(node_resources[name] / amount + _ROUNDING_TOLERANCE) for name, amount in resources.items())


def _is_reported_infeasible(resources: Resources, workers: int, notify: Callable[[str], None]) -> bool:
    """Make the request for a while, and return whether the autoscaler says that it can never be met."""
    request = _format_request(resources, workers)
    notify(f"Waiting for the cluster to provide {request}, which is more than its nodes have.")
    start = time.monotonic()
    with reserve_group(resources, workers) as group:
        while not group.wait(1):
            waited_seconds = time.monotonic() - start
            if waited_seconds >= _MAX_FEASIBILITY_WAIT_SECONDS:
                break
            if waited_seconds > _MIN_FEASIBILITY_WAIT_SECONDS and autoscaler.is_infeasible(group):
                return True
    return False


def _format_request(resources: Resources, workers: int) -> str:
    return f"{_format_resources(resources)} for each of {plural(workers, 'stage')}"


def _format_resources(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in sorted(resources.items()))
