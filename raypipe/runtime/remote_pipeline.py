"""The driver's side of a pipeline whose stages are other processes. `stage_host.py` has the other side."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch

from raypipe.config import Config, Devices, ResolvedConfig
from raypipe.engine.devices import DeviceInfo, LinkSpeed
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Notify, ProgressCallback, SharablePipeline
from raypipe.engine.shared_stage import SharedStage
from raypipe.engine.stage import Stage
from raypipe.errors import ConfigError
from raypipe.io.cache import FileManifest
from raypipe.io.storage import Location, cache_folder, is_local
from raypipe.runtime.connections import WorkerGroup
from raypipe.runtime.environment import make_default_environment
from raypipe.runtime.links import LinkManager, list_worker_groups
from raypipe.runtime.rpc import CallThread, StageClient
from raypipe.runtime.stage_host import WorkerDevice
from raypipe.runtime.supervisor import StageSupervisor
from raypipe.schedules.plan import Plan

T = TypeVar("T")
_FILE_CHUNK_BYTES = 32 << 20


@contextmanager
def make_rendezvous_folder() -> Iterator[Path]:
    """Yield a temporary folder for the `FileStore`s of a `RemotePipeline`."""
    with TemporaryDirectory(dir=cache_folder("rendezvous"), ignore_cleanup_errors=True) as folder:
        yield Path(folder)


class RemotePipeline(SharablePipeline):
    """A `Pipeline` in which each method is a remote call to the `StageHost` of some or all workers.

    Creating it waits until every worker has imported torch and reported its device.

    Args:
        clients: A client for each worker.
        config: The run's config, for its timeouts.
        devices: The devices that the workers were given.
        threads: The number of threads that torch may use in each worker.
        rendezvous_folder: A folder on the driver's node, from `make_rendezvous_folder`.
    """

    def __init__(
        self, clients: list[StageClient], config: Config, devices: Devices, threads: int, rendezvous_folder: Path
    ) -> None:
        self.supervisor = StageSupervisor(clients, config.freeze_timeout)
        self._all_workers = range(len(clients))
        self._open_groups: list[WorkerGroup] = []

        environment = make_default_environment(devices.device)
        start_refs = {}
        for worker, client in enumerate(clients):
            start_refs[worker] = client.submit(CallThread.MAIN, "start", worker, devices.device, threads, environment)
        self.supervisor.gather(start_refs)
        # Only now do all the workers that share a GPU have their CUDA contexts on it.
        self.devices = _divide_shared_memory(self.supervisor.call(self._all_workers, "get_worker_device"))

        nodes = [device.node for device in self.devices]
        self.links = LinkManager(self.supervisor, clients, nodes, rendezvous_folder, config.connect_timeout)

    def on_device(self, worker: int, function: Callable[[torch.device], T]) -> T:
        return self.supervisor.call([worker], "on_device", function)[0]

    def time_link(self, transport: str, first: int, second: int) -> LinkSpeed:
        return self.links.time_link(transport, first, second)

    def send_files(self, manifests: list[FileManifest], notify: Notify) -> None:
        one_worker_by_node = {device.node: worker for worker, device in enumerate(self.devices)}
        receivers = list(one_worker_by_node.values())
        for manifest in manifests:
            workers_by_missing_file = defaultdict(list)
            missing_files = self.supervisor.call(receivers, "find_missing_files", manifest)
            for worker, names in zip(receivers, missing_files, strict=True):
                for name in names:
                    workers_by_missing_file[name].append(worker)

            for name, workers in sorted(workers_by_missing_file.items()):
                megabytes = (manifest.folder / name).stat().st_size / 1e6
                notify(f"Sending {name} ({megabytes:,.1f} MB) to {len(workers)} of the nodes")
                self._send_file(manifest, name, workers)

    def _send_file(self, manifest: FileManifest, name: str, workers: list[int]) -> None:
        with (manifest.folder / name).open("rb") as file:
            while chunk := file.read(_FILE_CHUNK_BYTES):
                self.supervisor.call(workers, "receive_file_chunk", manifest, name, chunk)
        self.supervisor.call(workers, "receive_file_chunk", manifest, name, None)

    def check_visible(self, file: Location) -> None:
        problems = self.supervisor.call(self._all_workers, "find_read_problem", file, file.read_bytes())
        for worker, problem in enumerate(problems):
            if not problem:
                continue
            if is_local(file):
                fix = "Name an s3:// or gs:// URI, or a folder on a disk that all nodes share"
            else:
                fix = "Give every node access to the bucket"
            raise ConfigError(
                f"Stage {worker} runs on a node that can't see out={file.parent} ({problem}), and each stage writes "
                f"its own checkpoints. {fix}."
            )

    def load(self, job: Job, plan: Plan, out: Location | None) -> None:
        self._connect(job.config.transport, [plan], out)
        self.supervisor.call(self._all_workers, "load", job, plan, self._open_groups, self.links.nodes)

    def share(self, config: ResolvedConfig, plans: Sequence[Plan], out: Location | None) -> None:
        self._connect(config.transport, plans, out)
        self.supervisor.call(self._all_workers, "share", config, plans[0].stages, self._open_groups, self.links.nodes)

    def _connect(self, transport: str, plans: Sequence[Plan], out: Location | None) -> None:
        self.unload()
        if out is not None:
            self.supervisor.call(self._all_workers, "redirect_output", out)
        groups = list_worker_groups(*plans)
        self.links.open(transport, groups)
        self._open_groups = groups

    def unload(self) -> None:
        """Close the links and free the stages, and keep their processes for a later `load`."""
        groups, self._open_groups = self._open_groups, []
        self.links.close(groups)
        self.supervisor.call(self._all_workers, "unload")

    def run_on_stages(self, function: Callable[[Stage], Any], on_progress: ProgressCallback | None = None) -> list[Any]:
        def report_progress() -> None:
            if on_progress is not None:
                on_progress(self.run_on_control_threads(Stage.progress))

        results = self.supervisor.call(self._all_workers, "run_on_stage", function, on_poll=report_progress)
        report_progress()
        return results

    def run_on_control_threads(self, function: Callable[[Stage], Any]) -> list[Any]:
        return self.supervisor.call(self._all_workers, "run_on_control_thread", function, thread=CallThread.CONTROL)

    def run_on_shared(self, function: Callable[[SharedStage], Any]) -> list[Any]:
        return self.supervisor.call(self._all_workers, "run_on_shared", function)


def _divide_shared_memory(worker_devices: list[WorkerDevice]) -> list[DeviceInfo]:
    """Return each worker's device with its share of the memory, which is equal for those on one GPU or one host."""
    workers_by_pool = Counter(device.memory_pool for device in worker_devices)
    infos = []
    for device in worker_devices:
        share = device.info.memory // workers_by_pool[device.memory_pool]
        infos.append(device.info._replace(memory=share))
    return infos
