"""The Ray actor that hosts one stage."""

import os
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
import torch
import torch.distributed as dist

from raypipe.engine.job import Job
from raypipe.engine.pipeline import run_to_end
from raypipe.engine.stage import Progress, Stage
from raypipe.plan import Plan
from raypipe.schedules.build import evaluation_program, training_program
from raypipe.transports import TRANSPORTS, object_refs
from raypipe.transports.base import Inbox, Wiring
from raypipe.transports.local import local_transports

CONCURRENCY_GROUPS = {"control": 1, "mail": 1}
"""Threads beside the one that computes, so that progress and messages get through during a stretch of steps."""


class Place(NamedTuple):
    node: str
    device: str
    """The same for stages that share their memory."""
    memory: int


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
        self._inbox = Inbox()
        self._stage: Stage | None = None
        self._store: Any = None

    def attempt(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self, method)(*args)
        except Exception as error:
            traceback.print_exc()
            kind = type(error) if type(error).__module__.startswith("raypipe.") else None
            return Failure(kind, type(error).__name__, str(error), traceback.format_exc())

    def place(self) -> Place:
        node = ray.get_runtime_context().get_node_id()
        if self._device.type == "cpu":
            return Place(node, node, psutil.virtual_memory().total)
        return Place(node, f"{node} {ray.get_gpu_ids()}", torch.cuda.get_device_properties(0).total_memory)

    def missing(self, paths: list[Path]) -> list[Path]:
        return [path for path in paths if not path.exists()]

    def on_device(self, function: Callable[[torch.device], Any]) -> Any:
        result = function(self._device)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return result

    def serve_store(self) -> tuple[str, int]:
        """Start the store through which stages on several nodes find each other, on this node's address alone."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def load(self, job: Job, plan: Plan, logs: Path, meeting: Path | tuple[str, int], actors: list[Any]) -> None:
        with (logs / f"stage-{self._index}.log").open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        self._stage = Stage(job, plan, self._index, self._device, self._connect(job, plan, meeting, actors))

    def run(self, method: Callable[[Stage], Any]) -> Any:
        assert self._stage is not None
        return run_to_end(method(self._stage))

    @ray.method(concurrency_group="control")
    def progress(self) -> Progress:
        assert self._stage is not None
        return self._stage.progress()

    @ray.method(concurrency_group="mail")
    def deliver(self, *parts: Any) -> None:
        object_refs.deliver(self._inbox, *parts)

    def _connect(self, job: Job, plan: Plan, meeting: Path | tuple[str, int], actors: list[Any]) -> Any:
        if plan.stages == 1:
            return local_transports(1)[0]
        assert job.config.transport is not None
        store = dist.FileStore(str(meeting), -1) if isinstance(meeting, Path) else dist.TCPStore(*meeting)
        links = frozenset(training_program(plan).links | evaluation_program(plan).links)
        self._inbox = Inbox()
        couriers = [actor.deliver.remote for actor in actors]
        host = ray.util.get_node_ip_address()
        wiring = Wiring(self._index, plan.stages, links, self._device, host, store, self._inbox, couriers)
        return TRANSPORTS[job.config.transport](wiring)
