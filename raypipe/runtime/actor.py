"""The Ray actor that hosts one stage."""

import gc
import os
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist

from raypipe.engine.generation import generation_links
from raypipe.engine.job import Job
from raypipe.engine.memory import release_memory
from raypipe.engine.pipeline import Device, device_kind, run_to_end
from raypipe.engine.stage import Progress, Stage
from raypipe.plan import Plan
from raypipe.schedules.build import evaluation_program, training_program
from raypipe.transports import TRANSPORTS, object_refs
from raypipe.transports.base import Inbox, Transport, Wiring
from raypipe.transports.local import local_transports
from raypipe.transports.probe import probe

_CUDA_RESERVE = 768 << 20  # for the context and the libraries, which the count of tensors leaves out

CONCURRENCY_GROUPS = {"control": 1, "mail": 1}
"""Threads beside the one that computes, so that progress and messages get through during a stretch of steps."""


Meeting = Path | tuple[str, int]
"""A file, or the address of a TCP store."""


@dataclass(frozen=True)
class Failure:
    """An exception in a stage. It is returned, not raised, so that Ray adds nothing to it and prints nothing."""

    kind: type[BaseException] | None
    """Its class, if that is one of raypipe's own."""
    name: str
    message: str
    trace: str


class StageActor:
    def __init__(self, index: int, device: str, threads: int) -> None:
        # Ray shows an actor only the GPU that it was given.
        self._index, self._device = index, torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        torch.set_num_threads(threads)
        self._inboxes: dict[str, Inbox] = {}
        self._stage: Stage | None = None
        self._stores: list[Any] = []
        self._transport: Transport = local_transports(1)[0]
        gc.freeze()  # the imports' objects, which every full collection would otherwise go through

    def attempt(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self, method)(*args)
        except Exception as error:
            traceback.print_exc()
            kind = type(error) if type(error).__module__.startswith("raypipe.") else None
            return Failure(kind, type(error).__name__, str(error), traceback.format_exc())

    def describe(self) -> tuple[Device, Any]:
        """The device with all its memory, and what is the same for the workers that share that memory."""
        node, kind = ray.get_runtime_context().get_node_id(), device_kind(self._device)
        if self._device.type == "cpu":
            return Device(kind, node, psutil.virtual_memory().total, False), node
        total = torch.cuda.get_device_properties(0).total_memory
        return Device(kind, node, total - _CUDA_RESERVE, torch.cuda.is_bf16_supported(False)), (
            node,
            *ray.get_gpu_ids(),
        )

    def missing(self, paths: list[Path]) -> list[Path]:
        return [path for path in paths if not path.exists()]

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

    def load(self, job: Job, plan: Plan, logs: Path, meeting: Meeting, actors: list[Any]) -> None:
        with (logs / f"stage-{self._index}.log").open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        torch.use_deterministic_algorithms(job.config.deterministic and self._device.type == "cuda")
        self._transport.close()
        self._stage, self._transport = None, local_transports(1)[0]
        gc.collect()  # an earlier stage in this actor makes room
        assert job.config.transport is not None
        medium, (replica, stage) = TRANSPORTS[job.config.transport], divmod(self._index, plan.stages)
        if plan.stages > 1:
            links = training_program(plan).links | evaluation_program(plan).links | generation_links(plan)
            row = actors[replica * plan.stages :][: plan.stages]
            self._transport = medium.transport(self._wiring(f"replica {replica}", stage, row, links, meeting))
        team = None
        if plan.replicas > 1:
            pairs = set(permutations(range(plan.replicas), 2))
            team = medium.team(self._wiring(f"stage {stage}", replica, actors[stage :: plan.stages], pairs, meeting))
        self._stage = Stage(job, plan, self._index, self._device, self._transport, team)
        release_memory(self._device)

    def time_link(self, transport: str, workers: list[int], meeting: Meeting, actors: list[Any]) -> tuple[float, float]:
        end = workers.index(self._index)
        wiring = self._wiring("probe", end, actors, {(0, 1), (1, 0)}, meeting)
        with closing(TRANSPORTS[transport].transport(wiring)) as link:
            return self.on_device(partial(probe, link, end))

    def run(self, method: Callable[[Stage], Any]) -> Any:
        assert self._stage is not None
        return run_to_end(method(self._stage))

    @ray.method(concurrency_group="control")
    def progress(self) -> Progress:
        assert self._stage is not None
        return self._stage.progress()

    @ray.method(concurrency_group="mail")
    def deliver(self, channel: str, *parts: Any) -> None:
        object_refs.deliver(self._inboxes.setdefault(channel, Inbox()), *parts)

    def _wiring(
        self, group: str, rank: int, actors: list[Any], links: set[tuple[int, int]], meeting: Meeting
    ) -> Wiring:
        channel = f"{meeting} {group}"
        store = dist.FileStore(str(meeting), -1) if isinstance(meeting, Path) else dist.TCPStore(*meeting)
        couriers = [partial(actor.deliver.remote, channel) for actor in actors]
        host, inbox = ray.util.get_node_ip_address(), self._inboxes.setdefault(channel, Inbox())
        return Wiring(
            rank, len(actors), frozenset(links), self._device, host, dist.PrefixStore(group, store), inbox, couriers
        )
