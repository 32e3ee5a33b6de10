"""What a process does for the stage that it hosts, at the call of the driver."""

import gc
import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any, BinaryIO

import psutil
import ray
import torch
import torch.distributed as dist

from raypipe.engine.job import Job
from raypipe.engine.memory import release_memory
from raypipe.engine.pipeline import DeviceInfo, describe_device, run_blocking
from raypipe.engine.stage import Stage
from raypipe.errors import ConfigError
from raypipe.generation.decoding import generation_links
from raypipe.io.atomic import atomic_write
from raypipe.io.log_files import LogFiles
from raypipe.io.manifest import FileManifest
from raypipe.io.storage import Location
from raypipe.messages import first_line
from raypipe.runtime.actor import CallThread, Line
from raypipe.schedules.build import evaluation_program, training_program
from raypipe.schedules.plan import Plan
from raypipe.transports import TRANSPORTS, object_refs
from raypipe.transports.base import Inbox, Rendezvous, Transport
from raypipe.transports.local import local_transports
from raypipe.transports.probe import measure_link

_CUDA_RESERVE = 768 << 20  # for the context and the libraries, which the count of tensors leaves out

Meeting = Path | tuple[str, int]
"""A file, or the address of a TCP store."""


class StageHost:
    def __init__(self, index: int, device: str, threads: int) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise ConfigError(
                f"Ray gave stage {index} a GPU, but torch {torch.__version__} can't use one on its node. "
                "Install a CUDA build of torch and a driver there, or set device=cpu."
            )
        self._index, self._device = index, _own_gpu() if device == "cuda" else torch.device("cpu")
        torch.set_num_threads(threads)
        self._inboxes: dict[str, Inbox] = {}
        self._stage: Stage | None = None
        self._stores: list[Any] = []
        self._transport: Transport = local_transports(1)[0]
        self._spool: LogFiles | None = None
        self._arrival = ExitStack()
        self._arriving: BinaryIO | None = None
        gc.freeze()  # the imports' objects, which every full collection would otherwise go through

    def describe(self) -> tuple[DeviceInfo, Any]:
        """The device with all its memory, and what is the same for the workers that share that memory."""
        node, kind = ray.get_runtime_context().get_node_id(), describe_device(self._device)
        if self._device.type == "cpu":
            return DeviceInfo(kind, node, psutil.virtual_memory().total, False), node
        total = torch.cuda.get_device_properties(self._device).total_memory
        return DeviceInfo(kind, node, total - _CUDA_RESERVE, torch.cuda.is_bf16_supported(False)), (
            node,
            *ray.get_gpu_ids(),
        )

    def lacking(self, cargo: FileManifest) -> list[str]:
        return cargo.missing_files()

    def receive(self, cargo: FileManifest, name: str, piece: bytes | None) -> None:
        """The next piece of a file. None ends it."""
        if self._arriving is None:
            cargo.local_folder.mkdir(exist_ok=True)
            scratch = self._arrival.enter_context(atomic_write(cargo.local_folder / name))
            self._arriving = self._arrival.enter_context(scratch.open("wb"))
        if piece is None:
            self._arriving = None
            self._arrival.close()
        else:
            self._arriving.write(piece)

    def why_unseen(self, file: Location, content: bytes) -> str | None:
        try:
            return None if file.read_bytes() == content else "it has another folder of that name"
        except OSError as error:
            return error.strerror or first_line(error)

    def on_device(self, function: Callable[[torch.device], Any]) -> Any:
        result = function(self._device)
        release_memory(self._device)
        return result

    def serve_store(self) -> tuple[str, int]:
        """Start the store through which stages on several nodes find each other, on this node's address alone."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._stores.append(
            dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        )
        return host, port

    def load(self, job: Job, plan: Plan, out: Location, meeting: Meeting, lines: list[Line]) -> None:
        self.unload()
        self._spool = LogFiles(out)
        with self._spool.local_path(f"logs/stage-{self._index}.log").open("ab") as log:
            for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
                stream.flush()
                os.dup2(log.fileno(), descriptor)
        torch.use_deterministic_algorithms(job.config.deterministic and self._device.type == "cuda")
        medium, (replica, stage) = TRANSPORTS[job.config.transport], divmod(self._index, plan.stages)
        if plan.stages > 1:
            links = training_program(plan).links | evaluation_program(plan).links | generation_links(plan)
            row = lines[replica * plan.stages :][: plan.stages]
            self._transport = medium.transport(self._wiring(f"replica {replica}", stage, row, links, meeting))
        team = None
        if plan.replicas > 1:
            pairs = set(permutations(range(plan.replicas), 2))
            team = medium.replica_group(
                self._wiring(f"stage {stage}", replica, lines[stage :: plan.stages], pairs, meeting)
            )
        self._stage = Stage(job, plan, self._index, self._device, self._transport, team)
        release_memory(self._device)

    def time_link(self, transport: str, workers: list[int], meeting: Meeting, lines: list[Line]) -> tuple[float, float]:
        end = workers.index(self._index)
        wiring = self._wiring("probe", end, lines, {(0, 1), (1, 0)}, meeting)
        with closing(TRANSPORTS[transport].transport(wiring)) as link:
            return self.on_device(partial(measure_link, link, end))

    def unload(self) -> None:
        """Make room for another stage."""
        if self._stage is not None:
            self._transport.close()
            self._stage, self._transport = None, local_transports(1)[0]
            release_memory(self._device)

    def run(self, method: Callable[[Stage], Any]) -> Any:
        assert self._stage is not None and self._spool is not None
        try:
            return run_blocking(method(self._stage))
        finally:
            self._spool.upload()

    def answer(self, method: Callable[[Stage], Any]) -> Any:
        """In a thread beside the one that runs."""
        assert self._stage is not None
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            return method(self._stage)

    def deliver(self, channel: str, *parts: Any) -> None:
        object_refs.deliver(self._inboxes.setdefault(channel, Inbox()), *parts)

    def _wiring(
        self, group: str, rank: int, lines: list[Line], links: set[tuple[int, int]], meeting: Meeting
    ) -> Rendezvous:
        channel = f"{meeting} {group}"
        store = dist.FileStore(str(meeting), -1) if isinstance(meeting, Path) else dist.TCPStore(*meeting)
        couriers = [partial(line, CallThread.MAIL, "deliver", channel) for line in lines]
        host, inbox = ray.util.get_node_ip_address(), self._inboxes.setdefault(channel, Inbox())
        return Rendezvous(
            rank, len(lines), frozenset(links), self._device, host, dist.PrefixStore(group, store), inbox, couriers
        )


def _own_gpu() -> torch.device:
    """Ray shows an actor its own GPU alone. Ray Train shows its workers all of theirs on the node."""
    visible, own = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","), [str(each) for each in ray.get_gpu_ids()]
    device = torch.device("cuda", visible.index(own[0]) if own and own[0] in visible else 0)
    torch.cuda.set_device(device)
    return device
