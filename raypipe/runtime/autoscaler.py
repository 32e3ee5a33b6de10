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

from raypipe.runtime.rpc import submit_on_node

HEAD_NODE_RESOURCE = "node:__internal_head__"
"""The resource that only the head node has."""

_CONFIG_FLAG = "--autoscaling-config="
_DEFAULT_MAX_WORKERS = 2  # Ray's
_CONFIG_TIMEOUT_SECONDS = 30
_STATE_TIMEOUT_SECONDS = 10


class NodeType(NamedTuple):
    """A type of worker node that the autoscaler may launch."""

    name: str
    cpus: float
    gpus: float
    max_nodes: int


@dataclass(frozen=True)
class AutoscalerLimits:
    """How large the autoscaler may make the cluster."""

    head_cpus: float
    head_gpus: float
    node_types: tuple[NodeType, ...]
    max_worker_nodes: int
    """The limit on the nodes of all types together, apart from the head."""

    def max_stages(self, stages_on_node: Callable[[float, float], int]) -> int:
        """Return how many stages the cluster can hold, if a node holds `stages_on_node(cpus, gpus)`."""
        node_capacities = []
        for node_type in self.node_types:
            node_capacities += [stages_on_node(node_type.cpus, node_type.gpus)] * node_type.max_nodes
        largest_nodes = sorted(node_capacities, reverse=True)[: self.max_worker_nodes]
        return stages_on_node(self.head_cpus, self.head_gpus) + sum(largest_nodes)

    def __str__(self) -> str:
        return ", ".join(
            f"{node_type.max_nodes} of {node_type.name} with {node_type.cpus:g} CPU and {node_type.gpus:g} GPU"
            for node_type in self.node_types
        )


def read_limits(nodes: list[dict[str, Any]]) -> AutoscalerLimits | None:
    """Return the limits in the config that the head's autoscaler was started with. `nodes` come from `ray.nodes()`.

    Return None if there is no such config, as under KubeRay, or if it can't be read.
    """
    head = next((node for node in nodes if HEAD_NODE_RESOURCE in node["Resources"]), None)
    if head is None:
        return None
    with suppress(ray.exceptions.RayError, OSError, yaml.YAMLError, KeyError, TypeError):
        config = _fetch_config(head["NodeID"])
        if config:
            return _parse_limits(config, head["Resources"])
    return None


def _fetch_config(head_node_id: str) -> Any:
    context = ray.get_runtime_context()
    gcs_port = context.gcs_address.rpartition(":")[2]
    if head_node_id == context.get_node_id():
        return _read_config_on_head(gcs_port)
    return ray.get(submit_on_node(head_node_id, _read_config_on_head, gcs_port), timeout=_CONFIG_TIMEOUT_SECONDS)


def _read_config_on_head(gcs_port: str) -> Any:
    """Find this cluster's autoscaler among the processes, and return the config that its command line names."""
    for process in psutil.process_iter(["cmdline"]):
        args = process.info["cmdline"] or []
        if not any(arg.startswith("--gcs-address=") and arg.endswith(f":{gcs_port}") for arg in args):
            continue
        for arg in args:
            if arg.startswith(_CONFIG_FLAG):
                path = Path(arg.removeprefix(_CONFIG_FLAG)).expanduser()
                return yaml.safe_load(Path(process.cwd(), path).read_text())
    return None


def _parse_limits(config: dict[str, Any], head_resources: dict[str, float]) -> AutoscalerLimits | None:
    max_worker_nodes = config.get("max_workers", _DEFAULT_MAX_WORKERS)
    node_types = []
    for name, node_config in config["available_node_types"].items():
        default_max_nodes = 0 if name == config["head_node_type"] else max_worker_nodes
        max_nodes = min(max_worker_nodes, node_config.get("max_workers", default_max_nodes))
        if not max_nodes:
            continue
        resources = node_config["resources"]
        if not resources.get("CPU"):
            return None  # the cloud provider has yet to fill the resources in
        node_types.append(NodeType(name, cpus=resources["CPU"], gpus=resources.get("GPU", 0), max_nodes=max_nodes))
    if not node_types:
        return None
    return AutoscalerLimits(
        head_cpus=head_resources.get("CPU", 0),
        head_gpus=head_resources.get("GPU", 0),
        node_types=tuple(node_types),
        max_worker_nodes=max_worker_nodes,
    )


def is_infeasible(group: Any) -> bool:
    """Return whether the autoscaler reports that no nodes it can launch would hold a placement group."""
    return any(group.id.hex() in request.details for request in _fetch_state().infeasible_gang_resource_requests)


def describe_activity() -> str:
    """Return a sentence on the nodes being launched, or else on the last launch that failed, or else ""."""
    state = _fetch_state()
    starting = Counter(instance.ray_node_type_name for instance in state.pending_instances)
    for request in state.pending_instance_requests:
        starting[request.ray_node_type_name] += request.count
    if starting:
        nodes = ", ".join(f"{count} of {name}" for name, count in starting.items())
        return f"The autoscaler is starting {nodes}."
    if state.failed_instance_requests:
        failure = max(state.failed_instance_requests, key=lambda request: request.failed_ts)
        return f"The autoscaler's last launch of {failure.ray_node_type_name} failed: {failure.reason}"
    return ""


def _fetch_state() -> Any:
    """Return the autoscaler's state, which is empty if Ray does not answer."""
    reply = GetClusterStatusReply()
    with suppress(ray.exceptions.RayError):
        gcs_client = ray._private.worker.global_worker.gcs_client
        reply.ParseFromString(gcs_client.get_cluster_status(timeout_s=_STATE_TIMEOUT_SECONDS))
    return reply.autoscaling_state
