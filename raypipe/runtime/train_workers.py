"""The workers of a Ray Train run as stages. The worker of rank 0 is also the driver, in a thread of its own."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.collective import barrier, broadcast_from_rank_zero
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.config import Config, Devices
from raypipe.config.schema import DeviceType
from raypipe.engine.pipeline import Notify, Pipeline
from raypipe.errors import ConfigError
from raypipe.io.storage import Location, locate_on_filesystem
from raypipe.runtime.remote_pipeline import RemotePipeline, make_rendezvous_folder
from raypipe.runtime.resources import Resources
from raypipe.runtime.rpc import StageClient
from raypipe.runtime.rpc_relay import RelayClient, RpcRelay, serve_relayed_calls


class RayTrainLauncher:
    """The `Launcher` whose stages are the workers that Ray Train has started.

    Args:
        relay: The handle of the `RpcRelay` that the workers fetch their calls from.
        resources: What Ray Train gave each worker.
    """

    def __init__(self, relay: Any, resources: Resources) -> None:
        self._relay = relay
        self._resources = resources
        self._workers = range(ray.train.get_context().get_world_size())

    @property
    def storage(self) -> Location:
        """The folder of Ray Train's run."""
        storage = ray.train.get_context().get_storage()
        return locate_on_filesystem(storage.storage_filesystem, storage.experiment_fs_path)

    @property
    def checkpoint(self) -> Location | None:
        """The folder of the latest checkpoint that Ray Train has, if it has one."""
        latest = ray.train.get_checkpoint()
        if latest is None:
            return None
        return locate_on_filesystem(latest.filesystem, latest.path)

    def choose_devices(self, config: Config) -> Devices:
        world_size = len(self._workers)
        stages = config.stages or world_size // config.replicas
        if stages * config.replicas != world_size:
            raise ConfigError(
                f"Each worker is a stage, but num_workers={world_size} is not stages times replicas. Leave stages out, "
                f"and set num_workers to a multiple of replicas={config.replicas}."
            )
        gpus = self._resources.get("GPU", 0)
        if config.device == "cuda" and not gpus:
            raise ConfigError("device=cuda, but the workers have no GPU. Set use_gpu=True in the ScalingConfig.")
        default_device: DeviceType = "cuda" if gpus else "cpu"
        gpus_per_stage = min(gpus, 1) if gpus else 1
        return Devices.of(config.with_changes(gpus_per_stage=gpus_per_stage), config.device or default_device, stages)

    @contextmanager
    def start(self, config: Config, devices: Devices, notify: Notify) -> Iterator[Pipeline]:
        threads = max(1, int(self._resources.get("CPU", 1)))
        clients: list[StageClient] = [RelayClient(self._relay, worker) for worker in self._workers]
        with make_rendezvous_folder() as rendezvous_folder:
            yield RemotePipeline(clients, config, devices, threads, rendezvous_folder)

    def report(self, metrics: dict[str, Any], checkpoint_folder: Path | None) -> None:
        """Call `ray.train.report` in every worker, as Ray Train requires. Only rank 0 passes the checkpoint."""
        ray.get([self._relay.notify.remote(worker, metrics) for worker in self._workers[1:]])
        checkpoint = None
        if checkpoint_folder is not None:
            checkpoint = ray.train.Checkpoint.from_directory(checkpoint_folder)
        ray.train.report(metrics, checkpoint)

    def stop_workers(self) -> None:
        """Tell every worker to stop serving calls."""
        ray.get([self._relay.notify.remote(worker, None) for worker in self._workers])


def serve_as_stage(run_driver: Callable[[RayTrainLauncher], None]) -> None:
    """Serve as a stage until `run_driver`, which runs in the worker of rank 0, returns. Call this in every worker.

    If `run_driver` raises, so does this function in that worker, and Ray Train ends the others.
    """
    rank = ray.train.get_context().get_world_rank()
    owned_relay = _start_relay() if rank == 0 else None  # Ray keeps the actor for as long as this handle lives
    relay = broadcast_from_rank_zero(owned_relay)
    resources = ray.get_runtime_context().get_assigned_resources()
    driver_errors: queue.SimpleQueue[BaseException] = queue.SimpleQueue()

    def driver_thread() -> None:
        launcher = RayTrainLauncher(relay, resources)
        try:
            run_driver(launcher)
            launcher.stop_workers()
        except BaseException as error:
            driver_errors.put(error)
            relay.notify.remote(0, None)

    if rank == 0:
        threading.Thread(target=driver_thread, name="raypipe-driver", daemon=True).start()
    serve_relayed_calls(relay, rank, on_notification=ray.train.report)
    if not driver_errors.empty():
        raise driver_errors.get()
    barrier()  # the relay ends with rank 0, which must therefore outlast the others' calls to it


def _start_relay() -> Any:
    """Start an `RpcRelay` on this node, and return its handle."""
    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(RpcRelay).options(num_cpus=0, scheduling_strategy=this_node).remote()
