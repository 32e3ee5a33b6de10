"""Starting an actor for each stage, and ending them all."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raypipe.config import Config, Devices
from raypipe.engine.pipeline import Notify, Pipeline
from raypipe.runtime.actor import ActorClient, StageActor
from raypipe.runtime.cluster import Cluster, connect
from raypipe.runtime.environment import make_actor_environment
from raypipe.runtime.remote_pipeline import RemotePipeline, make_rendezvous_folder
from raypipe.runtime.reservation import check_capacity, reserve_group, sort_bundles_by_node, wait_for_group
from raypipe.runtime.resources import Resources, choose_devices, choose_stage_resources
from raypipe.runtime.rpc import SIDE_THREAD_COUNTS, StageClient


class Launcher(Protocol):
    """Where a run's stages come from: the cluster, a trial's placement group, or the workers of Ray Train."""

    def choose_devices(self, config: Config) -> Devices:
        """Return the devices for `config`, choosing whatever it leaves open."""

    def start(self, config: Config, devices: Devices, notify: Notify) -> AbstractContextManager[Pipeline]:
        """Return a context in which the stages' processes run. This is called again after a stage is lost."""


class ClusterLauncher:
    """The `Launcher` that reserves devices on a Ray cluster, and starts new actors on them."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._has_checked_capacity = False

    def choose_devices(self, config: Config) -> Devices:
        return choose_devices(config, self.cluster)

    def start(self, config: Config, devices: Devices, notify: Notify) -> AbstractContextManager[Pipeline]:
        resources = choose_stage_resources(devices, self.cluster)
        self.check_capacity_once(resources, devices.workers, notify)
        return start_actor_pipeline(config, devices, resources, notify)

    def check_capacity_once(self, resources: Resources, workers: int, notify: Notify) -> None:
        """Refuse a request that can never be met, but only the first: a node that is lost later is waited for."""
        if not self._has_checked_capacity:
            check_capacity(resources, workers, self.cluster, notify)
            self._has_checked_capacity = True


@contextmanager
def open_cluster_launcher() -> Iterator[ClusterLauncher]:
    """Connect to the Ray cluster, or start a private one, and yield a launcher for it."""
    with connect() as cluster:
        yield ClusterLauncher(cluster)


@contextmanager
def start_actor_pipeline(
    config: Config, devices: Devices, resources: Resources, notify: Notify
) -> Iterator[RemotePipeline]:
    """Reserve `resources` for each worker, start their actors, and yield the pipeline. All is released afterwards."""
    with (
        reserve_group(resources, devices.workers) as group,
        start_actors_in_group(group, range(devices.workers), config, devices, notify) as pipeline,
    ):
        yield pipeline


@contextmanager
def start_actors_in_group(
    group: Any, bundles: Sequence[int], config: Config, devices: Devices, notify: Notify
) -> Iterator[RemotePipeline]:
    """Start an actor in each of the given bundles of a placement group, yield their pipeline, and then kill them."""
    resources = group.bundle_specs[bundles[0]]
    wait_for_group(group, resources, len(bundles), notify)

    threads = max(1, int(resources["CPU"]))
    environment = make_actor_environment(config, devices, threads)
    concurrency_groups = {thread.value: count for thread, count in SIDE_THREAD_COUNTS.items()}
    actor_class = ray.remote(concurrency_groups=concurrency_groups)(StageActor)
    with make_rendezvous_folder() as rendezvous_folder, ExitStack() as stack:
        clients: list[StageClient] = []
        for bundle, node_id in sort_bundles_by_node(group, bundles):
            handle = actor_class.options(
                num_cpus=resources["CPU"],
                num_gpus=resources.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                runtime_env={"env_vars": environment},
            ).remote()
            stack.callback(ray.kill, handle)
            clients.append(ActorClient(handle, node_id))
        yield RemotePipeline(clients, config, devices, threads, rendezvous_folder)
