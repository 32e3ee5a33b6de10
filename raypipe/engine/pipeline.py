"""The stages of a run as the driver sees them. `LocalPipeline` runs them all in the caller's thread, without Ray."""

import platform
import re
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from raypipe.engine.job import Job
from raypipe.engine.stage import Stage, StageProgress
from raypipe.io.cache import FileManifest
from raypipe.io.storage import Location
from raypipe.ops.cpu import fast_library
from raypipe.schedules.plan import Plan
from raypipe.transports.base import PendingTransfer
from raypipe.transports.local import local_transports
from raypipe.transports.replica_groups import MessageReplicaGroup

T = TypeVar("T")
Notify = Callable[[str], None]
"""Shows one line to the user, such as what the run is waiting for."""
ProgressCallback = Callable[[list[StageProgress]], None]
"""Gets the progress of every worker, from time to time while they are busy."""


class DeviceInfo(NamedTuple):
    """The device of one worker."""

    description: str
    """A description that is the same for devices of the same speed."""
    node: str
    memory: int
    """This worker's share of the device's memory, in bytes."""
    has_bf16: bool


class LinkSpeed(NamedTuple):
    """The speed of the link between two workers."""

    latency: float
    """Seconds for a message of no size."""
    bytes_per_second: float

    def seconds(self, size: float) -> float:
        """Return the time that a message of `size` bytes takes."""
        return self.latency + size / self.bytes_per_second


class Pipeline(Protocol):
    """All workers of a run: the stages of the first replica, then those of the second, and so on."""

    devices: list[DeviceInfo]

    def on_device(self, worker: int, function: Callable[[torch.device], T]) -> T:
        """Call `function` in the process of one worker, and return its result. This works before `load`."""

    def time_link(self, transport: str, first: int, second: int) -> LinkSpeed:
        """Measure the link between two workers. This works before `load`."""

    def send_files(self, manifests: list[FileManifest], notify: Notify) -> None:
        """Send files to each node that lacks them. Do this before any call that takes the job."""

    def check_visible(self, file: Location) -> None:
        """Raise `ConfigError` unless every stage reads the same content from `file` as the driver."""

    def load(self, job: Job, plan: Plan, out: Location) -> None:
        """Build the stages and connect them. Their logs go under `out`."""

    def run_on_stages(self, function: Callable[[Stage], Any], on_progress: ProgressCallback | None = None) -> list[Any]:
        """Call `function` on all stages at once, and return their results.

        If it returns a generator, that is run to its end. `on_progress` is called meanwhile, and once afterwards.
        """

    def run_on_control_threads(self, function: Callable[[Stage], Any]) -> list[Any]:
        """Call `function` in a second thread of every stage. This works during `run_on_stages`."""


class LocalPipeline:
    """A pipeline for tests and debuggers: the stages take turns in one thread, under the rules of NCCL."""

    def __init__(self, device: str = "cpu", workers: int = 64) -> None:
        self.device = torch.device(device)
        kind = f"one thread: {describe_device(self.device)}"
        self.devices = [DeviceInfo(kind, node="", memory=1 << 60, has_bf16=device == "cuda")] * workers
        self.stages: list[Stage] = []

    def on_device(self, worker: int, function: Callable[[torch.device], T]) -> T:
        return function(self.device)

    def time_link(self, transport: str, first: int, second: int) -> LinkSpeed:
        return LinkSpeed(latency=0.0, bytes_per_second=1e10)  # a copy in memory

    def send_files(self, manifests: list[FileManifest], notify: Notify) -> None:
        """Do nothing: the stages see the caller's files."""

    def check_visible(self, file: Location) -> None:
        """Do nothing: the stages see the caller's files."""

    def load(self, job: Job, plan: Plan, out: Location) -> None:
        within_replica = [local_transports(plan.stages) for _ in range(plan.replicas)]
        across_replicas = [local_transports(plan.replicas) for _ in range(plan.stages)]
        self.stages = []
        for worker in range(plan.workers):
            replica, stage = divmod(worker, plan.stages)
            group = None
            if plan.replicas > 1:
                group = MessageReplicaGroup(across_replicas[stage][replica], replica, plan.replicas)
            self.stages.append(Stage(job, plan, worker, self.device, within_replica[replica][stage], group))

    def run_on_stages(self, function: Callable[[Stage], Any], on_progress: ProgressCallback | None = None) -> list[Any]:
        results = [function(stage) for stage in self.stages]
        waiting_for: dict[int, PendingTransfer | None] = {}
        for worker, result in enumerate(results):
            if isinstance(result, Generator):
                waiting_for[worker] = None

        while waiting_for:
            worker = _first_ready(waiting_for)
            try:
                waiting_for[worker] = next(results[worker])
            except StopIteration as end:
                results[worker] = end.value
                del waiting_for[worker]

        if on_progress is not None:
            on_progress([stage.progress() for stage in self.stages])
        return results

    def run_on_control_threads(self, function: Callable[[Stage], Any]) -> list[Any]:
        return [function(stage) for stage in self.stages]


def _first_ready(waiting_for: dict[int, PendingTransfer | None]) -> int:
    for worker, transfer in waiting_for.items():
        if transfer is None or transfer.done():
            return worker
    raise RuntimeError(f"Deadlock: stages {list(waiting_for)} all wait")


def run_blocking(result: Any) -> Any:
    """Return the value of a call to a stage. If that is a generator, run it, and block on each transfer it yields."""
    if not isinstance(result, Generator):
        return result
    try:
        while True:
            transfer = next(result)
            transfer.result()
            del transfer  # or it would keep its tensors alive through the next pass
    except StopIteration as end:
        return end.value


def describe_device(device: torch.device) -> str:
    """Return a description that changes with anything that changes the device's speed."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    processor = platform.machine()
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
        if match:
            processor = match[1]
    return (
        f"{processor} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads, "
        f"{fast_library() or 'MKL'}, torch {torch.__version__}"
    )
