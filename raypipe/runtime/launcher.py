"""Starting an actor for each stage, and ending them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raypipe.config import Config, Devices
from raypipe.engine.pipeline import Pipeline
from raypipe.io.storage import cache_folder
from raypipe.runtime.actor import SIDE_THREADS, ActorLine, StageActor
from raypipe.runtime.cluster import Cluster, connect
from raypipe.runtime.remote_pipeline import RemotePipeline
from raypipe.runtime.reservation import Resources, by_node, check_room, reserved, wait_for
from raypipe.runtime.resources import choose_devices, stage_resources

Say = Callable[[str], None]

# glibc gives large blocks back to the system at once, so every step would fault its tensors in again. These keep
# the blocks, and ask for huge pages.
CPU_ALLOCATOR = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Launcher(Protocol):
    """Where a run's stages come from: the cluster, a trial's reservation, or the workers of Ray Train."""

    def choose_devices(self, config: Config) -> Devices:
        """With its `device`, `stages` and `transport`."""

    def start(self, config: Config, devices: Devices, say: Say) -> AbstractContextManager[Pipeline]:
        """It is asked for again after a stage is lost."""


class ClusterLauncher:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self._has_fitted = cluster, False

    def choose_devices(self, config: Config) -> Devices:
        return choose_devices(config, self.cluster)

    def start(self, config: Config, devices: Devices, say: Say) -> AbstractContextManager[Pipeline]:
        resources = stage_resources(devices, self.cluster)
        if not self._has_fitted:  # a node that is lost later is waited for
            check_room(resources, devices.workers, self.cluster, say)
            self._has_fitted = True
        return actor_pipeline(config, devices, resources, say)


@contextmanager
def cluster_launcher() -> Iterator[ClusterLauncher]:
    with connect() as cluster:
        yield ClusterLauncher(cluster)


@contextmanager
def actor_pipeline(config: Config, devices: Devices, resources: Resources, say: Say) -> Iterator[RemotePipeline]:
    with (
        reserved(resources, devices.workers) as group,
        actors_in(group, range(devices.workers), config, devices, say) as pipeline,
    ):
        yield pipeline


@contextmanager
def actors_in(
    group: Any, bundles: Sequence[int], config: Config, devices: Devices, say: Say
) -> Iterator[RemotePipeline]:
    """A stage in each of those bundles of a placement group."""
    resources = group.bundle_specs[bundles[0]]
    wait_for(group, resources, len(bundles), say)
    threads = max(1, int(resources["CPU"]))
    environment = {"OMP_NUM_THREADS": str(threads)} | (CPU_ALLOCATOR if devices.device == "cpu" else {})
    environment |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if config.deterministic else {}
    actor_class = ray.remote(concurrency_groups={lane.value: each for lane, each in SIDE_THREADS.items()})(StageActor)
    with ExitStack() as stack:
        meetings = stack.enter_context(TemporaryDirectory(dir=cache_folder("meetings"), ignore_cleanup_errors=True))
        actors = []
        for bundle in by_node(group, bundles):
            options = actor_class.options(
                num_cpus=resources["CPU"],
                num_gpus=resources.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                runtime_env={"env_vars": environment},
            )
            actors.append(options.remote())
            stack.callback(ray.kill, actors[-1])
        yield RemotePipeline([ActorLine(each) for each in actors], config, devices, threads, Path(meetings))
