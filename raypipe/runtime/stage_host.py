"""The worker's side of a `RemotePipeline`: one process's device, its connections to the others, and its `Stage`."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, BinaryIO, NamedTuple

import psutil
import ray
import torch

from raypipe.config import ResolvedConfig
from raypipe.engine.devices import DeviceInfo, describe_device
from raypipe.engine.job import Job
from raypipe.engine.memory import release_memory, usable_gpu_memory, use_expandable_segments
from raypipe.engine.pipeline import run_blocking
from raypipe.engine.shared_stage import SharedStage
from raypipe.engine.stage import Stage
from raypipe.errors import ConfigError, PeerLostError
from raypipe.imports import gc_disabled, import_peft
from raypipe.io.atomic import atomic_write
from raypipe.io.cache import FileManifest
from raypipe.io.log_files import LogFiles
from raypipe.io.storage import Location
from raypipe.messages import first_line
from raypipe.runtime.connections import Connections, WorkerGroup
from raypipe.schedules.plan import Plan
from raypipe.transports.advice import summarize_link_error
from raypipe.transports.base import Transport
from raypipe.transports.local import local_transports
from raypipe.transports.replica_groups import ReplicaGroup


class WorkerDevice(NamedTuple):
    """A worker's device, before its memory is divided among the workers that share it."""

    info: DeviceInfo
    memory_pool: tuple[Any, ...]
    """A key that is equal for workers that use the same memory: the node, and the GPU if there is one."""


class StageHost:
    """Holds one worker's `Stage`, and can load another in its place. The driver calls its public methods by name.

    Args:
        worker: The global rank of this process.
        device_type: "cuda" or "cpu".
        threads: The number of threads that torch may use.
    """

    def __init__(self, worker: int, device_type: str, threads: int) -> None:
        self._worker = worker
        self._device = _select_gpu(worker) if device_type == "cuda" else torch.device("cpu")
        torch.set_num_threads(threads)
        self._cores = sorted(os.sched_getaffinity(0))
        self._stage: Stage | None = None
        self._shared: SharedStage | None = None
        self._connections = Connections(worker, self._device)
        self._log_files: LogFiles | None = None
        self._incoming_file: BinaryIO | None = None
        self._incoming_file_contexts = ExitStack()
        gc.freeze()  # the imports' objects, which every full collection would otherwise go through

    # Before a stage is loaded

    def get_worker_device(self) -> WorkerDevice:
        """Return this worker's device, with all of the memory that it can use."""
        node = ray.get_runtime_context().get_node_id()
        description = describe_device(self._device)
        if self._device.type == "cpu":
            info = DeviceInfo(description, node, memory=psutil.virtual_memory().total, has_bf16=False)
            return WorkerDevice(info, memory_pool=(node,))
        memory = usable_gpu_memory(self._device)
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        info = DeviceInfo(description, node, memory=memory, has_bf16=has_bf16)
        return WorkerDevice(info, memory_pool=(node, *ray.get_gpu_ids()))

    def on_device(self, function: Callable[[torch.device], Any]) -> Any:
        """Return `function(device)`, and free the memory that it used."""
        result = function(self._device)
        release_memory(self._device)
        return result

    def on_connections(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call a method of `Connections`. Whatever torch raises in it is a failure of the link."""
        try:
            return method(self._connections, *args)
        except (RuntimeError, OSError) as error:
            raise PeerLostError(summarize_link_error(str(error))) from error

    def find_output_files(self) -> list[str]:
        """Return the files on this node to which the process prints."""
        return sorted({os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2)})

    def find_missing_files(self, manifest: FileManifest) -> list[str]:
        """Return the names of the manifest's files that this node lacks."""
        return manifest.missing_files()

    def receive_file_chunk(self, manifest: FileManifest, name: str, chunk: bytes | None) -> None:
        """Write the next chunk of one of the manifest's files. None ends the file, and only then does it appear."""
        if self._incoming_file is None:
            manifest.local_folder.mkdir(exist_ok=True)
            scratch_path = self._incoming_file_contexts.enter_context(atomic_write(manifest.local_folder / name))
            self._incoming_file = self._incoming_file_contexts.enter_context(scratch_path.open("wb"))
        if chunk is None:
            self._incoming_file = None
            self._incoming_file_contexts.close()
        else:
            self._incoming_file.write(chunk)

    def find_read_problem(self, file: Location, expected_content: bytes) -> str | None:
        """Return why this node can't read `expected_content` from `file`, or None if it can."""
        try:
            content = file.read_bytes()
        except OSError as error:
            return error.strerror or first_line(error)
        if content != expected_content:
            return "it has another folder of that name"
        return None

    # Loading a stage

    def load(self, job: Job, plan: Plan, groups: list[WorkerGroup], nodes: list[str]) -> None:
        """Build this worker's stage. The links of the plan's `groups` must be open. `nodes` has each worker's node."""
        torch.use_deterministic_algorithms(job.config.deterministic and self._device.type == "cuda")
        self._stage = Stage(job, plan, self._worker, self._device, *self._find_connections(groups))
        release_memory(self._device)
        self._take_a_core(nodes)

    def share(self, config: ResolvedConfig, stages: int, groups: list[WorkerGroup], nodes: list[str]) -> None:
        """In the place of `load`: start a `SharedStage`, in a thread of its own. It lasts as long as this process."""
        torch.use_deterministic_algorithms(config.deterministic and self._device.type == "cuda")
        self._shared = SharedStage(self._worker, stages, self._device, *self._find_connections(groups))
        with gc_disabled():
            import_peft()
        gc.collect()
        gc.freeze()  # as at the start: each trial that leaves, or exports, has garbage collected while the others wait
        threading.Thread(target=self._work_on, args=[self._shared], name="raypipe-shared", daemon=True).start()
        release_memory(self._device)
        self._take_a_core(nodes)

    def _work_on(self, shared: SharedStage) -> None:
        with self._on_own_device():
            while True:
                shared.wait_for_work()
                run_blocking(shared.work())
                if self._log_files is not None and not shared.trials:
                    self._log_files.upload()

    def _find_connections(self, groups: list[WorkerGroup]) -> tuple[Transport, ReplicaGroup | None]:
        transport: Transport = local_transports(1)[0]  # all that a pipeline of one stage needs
        replica_group = None
        for group in groups:
            if self._worker not in group.workers:
                continue
            if group.is_replica_group:
                replica_group = self._connections.replica_groups[group.name]
            else:
                transport = self._connections.transports[group.name]
        return transport, replica_group

    def _take_a_core(self, nodes: list[str]) -> None:
        """Stay on one core, if the run's stages on this node have one each and leave none over.

        The threads that move messages would otherwise wake on another stage's core, and push that stage aside.
        """
        neighbors = [worker for worker, node in enumerate(nodes) if node == nodes[self._worker]]
        if self._device.type == "cpu" and torch.get_num_threads() == 1 and len(neighbors) == len(self._cores):
            set_cores([self._cores[neighbors.index(self._worker)]])

    def unload(self) -> None:
        """Free the stage's memory, if a stage is loaded."""
        if self._stage is not None:
            self._stage = None
            set_cores(self._cores)
            release_memory(self._device)

    def redirect_output(self, out: Location) -> None:
        """Send all that this process prints, from Python or not, to its log in the run folder."""
        self._log_files = LogFiles(out)
        with self._log_files.local_path(f"logs/stage-{self._worker}.log").open("ab") as log:
            for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
                stream.flush()
                os.dup2(log.fileno(), descriptor)

    # With a stage loaded

    def run_on_stage(self, function: Callable[[Stage], Any]) -> Any:
        """Return `function(stage)`. If that is a generator, run it to its end."""
        assert self._stage is not None
        try:
            return run_blocking(function(self._stage))
        finally:
            if self._log_files is not None:
                self._log_files.upload()

    def run_on_control_thread(self, function: Callable[[Stage], Any]) -> Any:
        """Return `function(stage)`. This runs in a side thread, perhaps during `run_on_stage`."""
        assert self._stage is not None
        with self._on_own_device():
            return function(self._stage)

    def run_on_shared(self, function: Callable[[SharedStage], Any]) -> Any:
        """Return `function(shared_stage)`, while that goes on with its work."""
        assert self._shared is not None
        with self._on_own_device():
            return function(self._shared)

    def _on_own_device(self) -> AbstractContextManager[Any]:
        """Each thread has its own current GPU."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def deliver(self, channel: str, *message_parts: Any) -> None:
        """Take in a message that another worker sent with `transport=ray`."""
        self._connections.deliver(channel, *message_parts)


def set_cores(cores: list[int]) -> None:
    """Let the threads of this process run on these cores alone. New threads inherit that."""
    for thread in psutil.Process().threads():
        with suppress(OSError):  # the thread has ended
            os.sched_setaffinity(thread.id, cores)


def _select_gpu(worker: int) -> torch.device:
    """Make the GPU that Ray assigned to this process the current device, and return it."""
    if not torch.cuda.is_available():
        raise ConfigError(
            f"Ray gave stage {worker} a GPU, but torch {torch.__version__} can't use one on its node. "
            "Install a CUDA build of torch and a driver there, or set device=cpu."
        )
    # Ray shows an actor its own GPU alone, but Ray Train shows a worker those of all its workers on the node.
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    assigned_ids = [str(gpu_id) for gpu_id in ray.get_gpu_ids()]
    index = 0
    if assigned_ids and assigned_ids[0] in visible_ids:
        index = visible_ids.index(assigned_ids[0])
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    # From Hopper on, torch prefers cuDNN's attention, which builds a plan for each new length of a micro-batch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    use_expandable_segments(device)
    return device
