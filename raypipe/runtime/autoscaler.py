"""What Ray's autoscaler may launch, and what it is doing. Ray has no public way to ask either.

This file relies on private names of Ray. pyproject.toml bounds the version for it.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
import yaml
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from raypipe.runtime.watchdog import on_node

HEAD = "node:__internal_head__"
_CONFIG_FLAG = "--autoscaling-config="


class NodeType(NamedTuple):
    name: str
    cpus: float
    gpus: float
    most: int


@dataclass(frozen=True)
class Limits:
    head: tuple[float, float]
    """Its cores and its GPUs."""
    types: tuple[NodeType, ...]
    workers: int
    """The most, over all types."""

    def capacity(self, room: Callable[[float, float], int]) -> int:
        """The most stages, given how many a node with those cores and GPUs holds."""
        nodes = sorted(room(each.cpus, each.gpus) for each in self.types for _ in range(each.most))
        return room(*self.head) + sum(nodes[::-1][: self.workers])

    def __str__(self) -> str:
        return ", ".join(
            f"{each.most} of {each.name} with {each.cpus:g} CPU and {each.gpus:g} GPU" for each in self.types
        )


def limits(nodes: list[dict[str, Any]]) -> Limits | None:
    """From the config that the head's autoscaler was started with. None if it has none, as under KubeRay."""
    head = next((node for node in nodes if HEAD in node["Resources"]), None)
    context = ray.get_runtime_context()
    if head is None:
        return None
    with suppress(ray.exceptions.RayError, OSError, yaml.YAMLError, KeyError, TypeError):
        port, is_here = context.gcs_address.rpartition(":")[2], head["NodeID"] == context.get_node_id()
        config = _config(port) if is_here else ray.get(on_node(head["NodeID"], _config, port), timeout=30)
        workers = config.get("max_workers", 2) if config else 0
        types = tuple(
            NodeType(name, each["resources"].get("CPU", 0), each["resources"].get("GPU", 0), most)
            for name, each in config["available_node_types"].items()
            if (most := min(workers, each.get("max_workers", 0 if name == config["head_node_type"] else workers)))
        )
        if types and all(each.cpus for each in types):  # or the provider has yet to fill them in
            return Limits((head["Resources"].get("CPU", 0), head["Resources"].get("GPU", 0)), types, workers)
    return None


def finds_infeasible(group: Any) -> bool:
    return any(group.id.hex() in each.details for each in _state().infeasible_gang_resource_requests)


def activity() -> str:
    """A sentence, or "" if it is doing nothing."""
    state = _state()
    starting = Counter(each.ray_node_type_name for each in state.pending_instances)
    for each in state.pending_instance_requests:
        starting[each.ray_node_type_name] += each.count
    if starting:
        return f"The autoscaler is starting {', '.join(f'{count} of {name}' for name, count in starting.items())}."
    failure = max(state.failed_instance_requests, key=lambda each: each.failed_ts, default=None)
    return f"The autoscaler's last launch of {failure.ray_node_type_name} failed: {failure.reason}" if failure else ""


def _state() -> Any:
    reply = GetClusterStatusReply()
    with suppress(ray.exceptions.RayError):
        reply.ParseFromString(ray._private.worker.global_worker.gcs_client.get_cluster_status(timeout_s=10))
    return reply.autoscaling_state


def _config(gcs_port: str) -> Any:
    """On the head."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if any(each.startswith("--gcs-address=") and each.endswith(f":{gcs_port}") for each in words):
            for path in (each.removeprefix(_CONFIG_FLAG) for each in words if each.startswith(_CONFIG_FLAG)):
                return yaml.safe_load(Path(process.cwd(), Path(path).expanduser()).read_text())
    return None
