"""Reserving the devices of all stages at once: whether that can ever succeed, and the wait until it does."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray

from raypipe.errors import ConfigError
from raypipe.runtime import autoscaler
from raypipe.runtime.cluster import Cluster

Resources = dict[str, float]

REMIND_SECONDS = 60.0
_VERDICT_SECONDS = 25.0  # the autoscaler looks at the demands every five
_FIRM_SECONDS = 10.0  # for nodes that are being started by hand


@contextmanager
def reserved(resources: Resources, stages: int) -> Iterator[Any]:
    group = ray.util.placement_group([resources] * stages, strategy="PACK")
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def wait_for(group: Any, resources: Resources, stages: int, say: Callable[[str], None]) -> None:
    patience = 3.0
    while not group.wait(patience):
        say(awaited(resources, stages))
        patience = min(4 * patience, REMIND_SECONDS)


def awaited(resources: Resources, stages: int) -> str:
    free = " and ".join(f"{ray.available_resources().get(kind, 0):g} {kind}" for kind in sorted(resources))
    outlook = autoscaler.activity() or "To ask for less, lower stages or cpus_per_stage."
    return f"Waiting for the cluster to provide {_wanted(resources, stages)}; {free} are free. {outlook}"


def by_node(group: Any, bundles: Sequence[int]) -> list[int]:
    """In an order in which neighbours share a node. Ray packs the bundles, but not by their numbers."""
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    order = list(dict.fromkeys(nodes[each] for each in bundles))
    return sorted(bundles, key=lambda each: order.index(nodes[each]))


def check_room(resources: Resources, stages: int, cluster: Cluster, say: Callable[[str], None]) -> None:
    """Refuse a request that the cluster could not meet even if it were idle and had all the nodes that it may."""

    def room(cpus: float, gpus: float) -> int:
        return min(
            int(each / resources[kind] + 1e-6) for kind, each in (("CPU", cpus), ("GPU", gpus)) if kind in resources
        )

    if (most := sum(map(room, cluster.cpus, cluster.gpus))) >= stages:
        return
    if (limits := cluster.limits) is not None:
        if (most := limits.capacity(room)) >= stages:
            return
        why, fix = f"With all the nodes that its autoscaler may launch ({limits}), the cluster", "raise max_workers"
    elif not cluster.may_grow or _is_reported_infeasible(resources, stages, say):
        why, fix = "The cluster can launch no node that would help, and", "add nodes"
    else:
        return
    raise ConfigError(
        f"This run can never fit: it needs {_wanted(resources, stages)}. {why} has room for {most}. "
        f"Lower stages, replicas or what each stage takes (cpus_per_stage, gpus_per_stage), or {fix}."
    )


def _is_reported_infeasible(resources: Resources, stages: int, say: Callable[[str], None]) -> bool:
    say(f"Waiting for the cluster to provide {_wanted(resources, stages)}, which is more than its nodes have.")
    start = time.monotonic()
    with reserved(resources, stages) as group:
        while not group.wait(1) and (waited := time.monotonic() - start) < _VERDICT_SECONDS:
            if waited > _FIRM_SECONDS and autoscaler.finds_infeasible(group):
                return True
    return False


def _wanted(resources: Resources, stages: int) -> str:
    amounts = " and ".join(f"{amount:g} {kind}" for kind, amount in sorted(resources.items()))
    return f"{amounts} for each of {stages} stage{'s' * (stages > 1)}"
