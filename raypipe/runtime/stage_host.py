"""The worker's side of a `RemotePipeline`: one process's device, its connections to the others, and its `Stage`."""

import gc
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import psutil
import ray
import torch
import torch.distributed as dist

from raypipe.engine.devices import DeviceInfo, LinkSpeed, describe_device
from raypipe.engine.job import Job
from raypipe.engine.memory import release_memory
from raypipe.engine.pipeline import run_blocking
from raypipe.engine.stage import Stage
from raypipe.errors import ConfigError
from raypipe.generation.decoding import find_generation_links
from raypipe.io.atomic import atomic_write
from raypipe.io.cache import FileManifest
from raypipe.io.log_files import LogFiles
from raypipe.io.storage import Location
from raypipe.messages import first_line
from raypipe.runtime.rpc import CallThread, StageClient
from raypipe.schedules.build import build_evaluation_program, build_training_program
from raypipe.schedules.plan import Plan
from raypipe.transports import TRANSPORTS, object_refs
from raypipe.transports.base import Inbox, Message, Rendezvous, Transport
from raypipe.transports.local import local_transports

_CUDA_RESERVED_BYTES = 768 << 20  # for the context and the libraries, which the count of tensors leaves out

# The messages with which a link is timed.
_SMALL_MESSAGE_BYTES = 4
_LARGE_MESSAGE_BYTES = {"cpu": 32 << 20, "cuda": 64 << 20}
_ROUND_TRIPS = 4

StoreAddress = Path | tuple[str, int]
"""The path of a `FileStore`, or the host and port of a `TCPStore`."""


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
        self._stage: Stage | None = None
        self._transport: Transport = local_transports(1)[0]  # all that a pipeline of one stage needs
        self._inboxes: dict[str, Inbox] = {}
        self._tcp_stores: list[Any] = []  # a store serves only while it is referred to
        self._log_files: LogFiles | None = None
        self._incoming_file: BinaryIO | None = None
        self._incoming_file_contexts = ExitStack()
        gc.freeze()  # the imports' objects, which every full collection would otherwise go through

    # Before a stage is loaded

    def get_worker_device(self) -> WorkerDevice:
        """Return this worker's device, with all of its memory."""
        node = ray.get_runtime_context().get_node_id()
        description = describe_device(self._device)
        if self._device.type == "cpu":
            info = DeviceInfo(description, node, memory=psutil.virtual_memory().total, has_bf16=False)
            return WorkerDevice(info, memory_pool=(node,))
        memory = torch.cuda.get_device_properties(self._device).total_memory - _CUDA_RESERVED_BYTES
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        info = DeviceInfo(description, node, memory=memory, has_bf16=has_bf16)
        return WorkerDevice(info, memory_pool=(node, *ray.get_gpu_ids()))

    def on_device(self, function: Callable[[torch.device], Any]) -> Any:
        """Return `function(device)`, and free the memory that it used."""
        result = function(self._device)
        release_memory(self._device)
        return result

    def time_link(
        self, transport: str, workers: list[int], store_address: StoreAddress, clients: list[StageClient]
    ) -> LinkSpeed:
        """Connect two workers, of which this is one, and measure their link. Both must be called at once."""
        rank = workers.index(self._worker)
        rendezvous = self._make_rendezvous("link timing", rank, clients, {(0, 1), (1, 0)}, store_address)
        with closing(TRANSPORTS[transport].transport(rendezvous)) as link:
            return self.on_device(partial(_measure_link, link, rank))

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

    def start_tcp_store(self) -> tuple[str, int]:
        """Start the store through which workers on several nodes find each other, and return its host and port."""
        host = ray.util.get_node_ip_address()
        # The socket is bound here, so that the store listens on this node's address alone.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        self._tcp_stores.append(store)
        return host, port

    # Loading a stage

    def load(
        self, job: Job, plan: Plan, out: Location, store_address: StoreAddress, clients: list[StageClient]
    ) -> None:
        """Connect with the other workers, and build this one's stage. All workers must be called at once."""
        self.unload()
        self._redirect_output(out)
        torch.use_deterministic_algorithms(job.config.deterministic and self._device.type == "cuda")
        backend = TRANSPORTS[job.config.transport]
        replica, stage = divmod(self._worker, plan.stages)

        if plan.stages > 1:
            links = (
                build_training_program(plan).links | build_evaluation_program(plan).links | find_generation_links(plan)
            )
            same_replica = clients[replica * plan.stages : (replica + 1) * plan.stages]
            rendezvous = self._make_rendezvous(f"replica {replica}", stage, same_replica, links, store_address)
            self._transport = backend.transport(rendezvous)

        replica_group = None
        if plan.replicas > 1:
            all_pairs = set(permutations(range(plan.replicas), 2))
            same_stage = clients[stage :: plan.stages]
            rendezvous = self._make_rendezvous(f"stage {stage}", replica, same_stage, all_pairs, store_address)
            replica_group = backend.replica_group(rendezvous)

        self._stage = Stage(job, plan, self._worker, self._device, self._transport, replica_group)
        release_memory(self._device)

    def unload(self) -> None:
        """Close the stage's links and free its memory, if a stage is loaded."""
        if self._stage is None:
            return
        self._transport.close()
        self._stage = None
        self._transport = local_transports(1)[0]
        release_memory(self._device)

    def _redirect_output(self, out: Location) -> None:
        """Send all that this process prints, from Python or not, to its log in the run folder."""
        self._log_files = LogFiles(out)
        with self._log_files.local_path(f"logs/stage-{self._worker}.log").open("ab") as log:
            for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
                stream.flush()
                os.dup2(log.fileno(), descriptor)

    def _make_rendezvous(
        self,
        group_name: str,
        rank: int,
        clients: list[StageClient],
        links: set[tuple[int, int]],
        store_address: StoreAddress,
    ) -> Rendezvous:
        """Return what this worker needs to join a group as `rank`. `clients` has one client for each rank."""
        if isinstance(store_address, Path):
            store: dist.Store = dist.FileStore(str(store_address), -1)
        else:
            host, port = store_address
            store = dist.TCPStore(host, port)
        channel = f"{store_address} {group_name}"  # unique to this group and this load
        return Rendezvous(
            rank=rank,
            world_size=len(clients),
            links=frozenset(links),
            device=self._device,
            host=ray.util.get_node_ip_address(),
            store=dist.PrefixStore(group_name, store),
            inbox=self._get_inbox(channel),
            deliver_to=[partial(client.submit, CallThread.DELIVERY, "deliver", channel) for client in clients],
        )

    def _get_inbox(self, channel: str) -> Inbox:
        return self._inboxes.setdefault(channel, Inbox())  # a message may arrive before this worker has joined

    # With a stage loaded

    def run_on_stage(self, function: Callable[[Stage], Any]) -> Any:
        """Return `function(stage)`. If that is a generator, run it to its end."""
        assert self._stage is not None and self._log_files is not None
        try:
            return run_blocking(function(self._stage))
        finally:
            self._log_files.upload()

    def run_on_control_thread(self, function: Callable[[Stage], Any]) -> Any:
        """Return `function(stage)`. This runs in a side thread, perhaps during `run_on_stage`."""
        assert self._stage is not None
        if self._device.type != "cuda":
            return function(self._stage)
        with torch.cuda.device(self._device):  # each thread has its own current device
            return function(self._stage)

    def deliver(self, channel: str, *message_parts: Any) -> None:
        """Take in a message that another worker sent with `transport=ray`."""
        object_refs.deliver(self._get_inbox(channel), *message_parts)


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
    return device


def _measure_link(transport: Transport, rank: int, device: torch.device) -> LinkSpeed:
    """Time a small message and a large one between ranks 0 and 1. Both ranks must call this."""
    large_bytes = _LARGE_MESSAGE_BYTES[device.type]
    latency = _time_one_way(transport, rank, device, _SMALL_MESSAGE_BYTES)
    large_seconds = _time_one_way(transport, rank, device, large_bytes)
    transfer_seconds = max(large_seconds - latency, large_seconds / 2)
    return LinkSpeed(latency=latency, bytes_per_second=large_bytes / transfer_seconds)


def _time_one_way(transport: Transport, rank: int, device: torch.device, size: int) -> float:
    """Return half the seconds of the fastest round trip of a message of `size` bytes."""
    message = Message({"data": torch.zeros(size, dtype=torch.uint8, device=device)})
    peer = 1 - rank
    round_trip_seconds = []
    for _ in range(_ROUND_TRIPS):
        start = time.perf_counter()
        for sender in (0, 1):
            if rank == sender:
                transport.send(peer, message).result()
            else:
                transport.receive(peer).result()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        round_trip_seconds.append(time.perf_counter() - start)
    return min(round_trip_seconds) / 2
