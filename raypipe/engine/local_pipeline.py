"""A pipeline that runs all stages in the caller's thread, without Ray."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import torch

from raypipe.config import ResolvedConfig
from raypipe.engine.devices import DeviceInfo, LinkSpeed, describe_device
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Notify, ProgressCallback, SharablePipeline
from raypipe.engine.shared_stage import SharedStage
from raypipe.engine.stage import Stage
from raypipe.io.cache import FileManifest
from raypipe.io.storage import Location
from raypipe.schedules.plan import Plan
from raypipe.transports.base import PendingTransfer, Transport
from raypipe.transports.local import local_transports
from raypipe.transports.replica_groups import MessageReplicaGroup, ReplicaGroup

T = TypeVar("T")


class LocalPipeline(SharablePipeline):
    """A pipeline for tests and debuggers: the stages take turns in one thread, under the rules of NCCL."""

    def __init__(self, device: str = "cpu", workers: int = 64) -> None:
        self.device = torch.device(device)
        kind = f"one thread: {describe_device(self.device)}"
        self.devices = [DeviceInfo(kind, node="", memory=1 << 60, has_bf16=device == "cuda")] * workers
        self.stages: list[Stage] = []
        self.shared_stages: list[SharedStage] = []

    def on_device(self, worker: int, function: Callable[[torch.device], T]) -> T:
        return function(self.device)

    def time_link(self, transport: str, first: int, second: int) -> LinkSpeed:
        return LinkSpeed(latency=0.0, bytes_per_second=1e10)  # a copy in memory

    def send_files(self, manifests: list[FileManifest], notify: Notify) -> None:
        """Do nothing: the stages see the caller's files."""

    def check_visible(self, file: Location) -> None:
        """Do nothing: the stages see the caller's files."""

    def load(self, job: Job, plan: Plan, out: Location | None) -> None:
        self.stages = []
        for worker, (transport, group) in enumerate(_connect_workers(plan)):
            self.stages.append(Stage(job, plan, worker, self.device, transport, group))

    def run_on_stages(self, function: Callable[[Stage], Any], on_progress: ProgressCallback | None = None) -> list[Any]:
        results = _run_in_turns([function(stage) for stage in self.stages])
        if on_progress is not None:
            on_progress([stage.progress() for stage in self.stages])
        return results

    def run_on_control_threads(self, function: Callable[[Stage], Any]) -> list[Any]:
        return [function(stage) for stage in self.stages]

    def share(self, config: ResolvedConfig, plans: Sequence[Plan], out: Location | None) -> None:
        self.shared_stages = []
        for worker, (transport, group) in enumerate(_connect_workers(plans[0])):
            self.shared_stages.append(SharedStage(worker, plans[0].stages, self.device, transport, group))

    def run_on_shared(self, function: Callable[[SharedStage], Any]) -> list[Any]:
        results = [function(stage) for stage in self.shared_stages]
        _run_in_turns([stage.work() for stage in self.shared_stages])
        return results


def _connect_workers(plan: Plan) -> Iterator[tuple[Transport, ReplicaGroup | None]]:
    """Yield each worker's links to the other stages of its replica, and to its own copies."""
    within_replica = [local_transports(plan.stages) for _ in range(plan.replicas)]
    across_replicas = [local_transports(plan.replicas) for _ in range(plan.stages)]
    for worker in range(plan.workers):
        replica, stage = divmod(worker, plan.stages)
        group = None
        if plan.replicas > 1:
            group = MessageReplicaGroup(across_replicas[stage][replica], replica, plan.replicas)
        yield within_replica[replica][stage], group


def _run_in_turns(results: list[Any]) -> list[Any]:
    """Run the generators among the workers' `results` to their ends, and put their values in their places."""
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
    return results


def _first_ready(waiting_for: dict[int, PendingTransfer | None]) -> int:
    for worker, transfer in waiting_for.items():
        if transfer is None or transfer.done():
            return worker
    raise RuntimeError(f"Deadlock: stages {list(waiting_for)} all wait")
