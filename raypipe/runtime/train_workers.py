"""The workers of a Ray Train run as stages. The first also drives them, from a thread of its own."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.config import Config, Devices
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import ConfigError
from raypipe.io.storage import Location, cache_folder, locate_in
from raypipe.runtime.launcher import Say
from raypipe.runtime.remote_pipeline import RemotePipeline
from raypipe.runtime.rpc_relay import BoardLine, RpcRelay, serve


class RayTrainLauncher:
    def __init__(self, board: Any, resources: dict[str, float]) -> None:
        self._board, self._resources = board, resources
        self._workers = range(ray.train.get_context().get_world_size())

    @property
    def storage(self) -> Location:
        """The folder of Ray Train's run."""
        storage = ray.train.get_context().get_storage()
        return locate_in(storage.storage_filesystem, storage.experiment_fs_path)

    @property
    def checkpoint(self) -> Location | None:
        """The latest that Ray Train has."""
        latest = ray.train.get_checkpoint()
        return None if latest is None else locate_in(latest.filesystem, latest.path)

    def choose_devices(self, config: Config) -> Devices:
        count, gpus = len(self._workers), self._resources.get("GPU", 0)
        if (config.stages or count // config.replicas) * config.replicas != count:
            raise ConfigError(
                f"Each worker is a stage, but num_workers={count} is not stages times replicas. Leave stages out, and "
                f"set num_workers to a multiple of replicas={config.replicas}."
            )
        if config.device == "cuda" and not gpus:
            raise ConfigError("device=cuda, but the workers have no GPU. Set use_gpu=True in the ScalingConfig.")
        device, stages = config.device or ("cuda" if gpus else "cpu"), count // config.replicas
        return Devices.of(config.with_changes(gpus_per_stage=min(gpus, 1) or 1), device, stages)

    @contextmanager
    def start(self, config: Config, devices: Devices, say: Say) -> Iterator[Pipeline]:
        with TemporaryDirectory(dir=cache_folder("meetings"), ignore_cleanup_errors=True) as meetings:
            threads = max(1, int(self._resources.get("CPU", 1)))
            yield RemotePipeline(
                [BoardLine(self._board, each) for each in self._workers], config, devices, threads, Path(meetings)
            )

    def report(self, metrics: dict[str, Any], checkpoint: Path | None) -> None:
        """Ray Train has all workers report together."""
        self.tell(metrics, first=1)
        ray.train.report(metrics, None if checkpoint is None else ray.train.Checkpoint.from_directory(checkpoint))

    def tell(self, news: dict[str, Any] | None, first: int = 0) -> None:
        ray.get([self._board.tell.remote(each, news) for each in self._workers[first:]])


def work(drive: Callable[[RayTrainLauncher], None]) -> None:
    """Call this in every worker. If `drive` raises, so does the first worker, and Ray Train ends the others."""
    rank, context = ray.train.get_context().get_world_rank(), ray.get_runtime_context()
    here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
    own = None if rank else ray.remote(RpcRelay).options(num_cpus=0, scheduling_strategy=here).remote()
    board, failures = broadcast_from_rank_zero(own), queue.SimpleQueue[BaseException]()
    resources = context.get_assigned_resources()

    def first_worker() -> None:
        site = RayTrainLauncher(board, resources)
        try:
            drive(site)
            site.tell(None)
        except BaseException as error:
            failures.put(error)
            board.tell.remote(0, None)

    def on_news(metrics: dict[str, Any] | None) -> bool:
        if metrics is not None:
            ray.train.report(metrics)
        return metrics is not None

    if rank == 0:
        threading.Thread(target=first_worker, name="raypipe-driver", daemon=True).start()
    serve(board, rank, on_news)
    if not failures.empty():
        raise failures.get()
    ray.train.collective.barrier()  # the switchboard goes with the first worker
