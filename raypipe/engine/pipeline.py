"""The stages of a run as the driver sees them, and a form of that in which they all share the caller's thread."""

import platform
import re
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from raypipe.engine.job import Job
from raypipe.engine.stage import Stage, StageProgress
from raypipe.io.manifest import FileManifest
from raypipe.io.storage import Location
from raypipe.ops.matmul import fast_library
from raypipe.schedules.plan import Plan
from raypipe.transports.base import PendingTransfer
from raypipe.transports.local import local_transports
from raypipe.transports.replica_groups import MessageReplicaGroup

T = TypeVar("T")
Watcher = Callable[[list[StageProgress]], None]


class DeviceInfo(NamedTuple):
    """Where one worker runs."""

    kind: str
    """The same for devices of the same speed."""
    node: str
    memory: int
    """This worker's share of the device's bytes."""
    has_bf16: bool


class LinkSpeed(NamedTuple):
    latency: float
    bytes_per_second: float

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bytes_per_second


def device_kind(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    facts = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    kind = f"{name[1] if name else platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{kind}, {torch.get_num_threads()} threads, {fast_library() or 'MKL'}, torch {torch.__version__}"


class Pipeline(Protocol):
    """All workers of a run: the stages of the first replica, then those of the second, and so on."""

    devices: list[DeviceInfo]

    def on_device(self, worker: int, function: Callable[[torch.device], T]) -> T:
        """Call `function` where that worker runs. This works before `load`."""

    def time_link(self, transport: str, first: int, second: int) -> LinkSpeed:
        """Measure the way between two workers. This works before `load`."""

    def send_files(self, cargo: list[FileManifest], say: Callable[[str], None]) -> None:
        """Send these files to each node that lacks them. Do this before any call that takes the job."""

    def check_visible(self, file: Location) -> None:
        """Refuse the run unless every stage reads the same there as the driver."""

    def load(self, job: Job, plan: Plan, out: Location) -> None:
        """Build the stages and connect them. Their logs go under `out`."""

    def query_stages(self, method: Callable[[Stage], Any]) -> list[Any]:
        """As `each`, but in a second thread of each stage. So `watch` may call it."""

    def run_on_stages(self, method: Callable[[Stage], Any], watch: Watcher | None = None) -> list[Any]:
        """Call `method` on all stages at once, and return their results.

        A method that gives a generator is run to its end. Meanwhile, and once after, `watch` gets the stages' progress.
        """


def run_blocking(result: Any) -> Any:
    """The value of a stage's method, for a stage with a thread to itself, which blocks wherever it has to wait."""
    if not isinstance(result, Generator):
        return result
    try:
        while True:
            next(result).result()
    except StopIteration as end:
        return end.value


class LocalPipeline:
    """For tests and debuggers: no Ray, no threads between the stages, and the rules of NCCL."""

    def __init__(self, device: str = "cpu", workers: int = 64) -> None:
        self.device = torch.device(device)
        self.devices = [DeviceInfo(f"one thread: {device_kind(self.device)}", "", 1 << 60, device == "cuda")] * workers
        self.stages: list[Stage] = []

    def on_device(self, worker: int, function: Callable[[torch.device], T]) -> T:
        return function(self.device)

    def time_link(self, transport: str, first: int, second: int) -> LinkSpeed:
        return LinkSpeed(0.0, 1e10)  # a copy in memory

    def send_files(self, cargo: list[FileManifest], say: Callable[[str], None]) -> None:
        """These stages see what their caller sees."""

    def check_visible(self, file: Location) -> None:
        """The same holds here."""

    def query_stages(self, method: Callable[[Stage], Any]) -> list[Any]:
        return [method(stage) for stage in self.stages]

    def load(self, job: Job, plan: Plan, out: Location) -> None:
        rows = [local_transports(plan.stages) for _ in range(plan.replicas)]
        columns = [local_transports(plan.replicas) for _ in range(plan.stages)]
        self.stages = []
        for worker in range(plan.workers):
            replica, stage = divmod(worker, plan.stages)
            team = MessageReplicaGroup(columns[stage][replica], replica, plan.replicas) if plan.replicas > 1 else None
            self.stages.append(Stage(job, plan, worker, self.device, rows[replica][stage], team))

    def run_on_stages(self, method: Callable[[Stage], Any], watch: Watcher | None = None) -> list[Any]:
        results = [method(stage) for stage in self.stages]
        waits: dict[int, PendingTransfer | None] = {
            i: None for i, each in enumerate(results) if isinstance(each, Generator)
        }
        while waits:
            index = next((index for index, pending in waits.items() if pending is None or pending.done()), None)
            if index is None:
                raise RuntimeError(f"Deadlock: stages {list(waits)} all wait")
            try:
                waits[index] = next(results[index])
            except StopIteration as end:
                results[index] = end.value
                del waits[index]
        if watch is not None:
            watch([stage.progress() for stage in self.stages])
        return results
