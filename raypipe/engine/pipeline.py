"""The stages of a run as the driver sees them, and a form of that in which they all share the caller's thread."""

from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from raypipe.engine.job import Job
from raypipe.engine.stage import Progress, Stage
from raypipe.plan import Plan
from raypipe.transports.base import Pending
from raypipe.transports.local import local_transports

T = TypeVar("T")
Watcher = Callable[[list[Progress]], None]


class Pipeline(Protocol):
    def on_first_device(self, function: Callable[[torch.device], T]) -> T:
        """Call `function` where the first stage runs. This works before `load`."""

    def memory(self) -> int:
        """The bytes that the smallest stage may use."""

    def require(self, paths: list[Path]) -> None:
        """Refuse the run unless every stage can see `paths`."""

    def load(self, job: Job, plan: Plan, logs: Path) -> None:
        """Build the stages and connect them."""

    def each(self, method: Callable[[Stage], Any], watch: Watcher | None = None) -> list[Any]:
        """Call `method` on all stages at once, and return their results.

        A method that gives a generator is run to its end. Meanwhile, and once after, `watch` gets the stages' progress.
        """


def run_to_end(result: Any) -> Any:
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

    def __init__(self, device: str = "cpu") -> None:
        self.device = torch.device(device)
        self.stages: list[Stage] = []

    def on_first_device(self, function: Callable[[torch.device], T]) -> T:
        return function(self.device)

    def memory(self) -> int:
        return 1 << 62

    def require(self, paths: list[Path]) -> None:
        """These stages see what their caller sees."""

    def load(self, job: Job, plan: Plan, logs: Path) -> None:
        transports = local_transports(plan.stages)
        self.stages = [Stage(job, plan, index, self.device, each) for index, each in enumerate(transports)]

    def each(self, method: Callable[[Stage], Any], watch: Watcher | None = None) -> list[Any]:
        results = [method(stage) for stage in self.stages]
        waits: dict[int, Pending | None] = {i: None for i, each in enumerate(results) if isinstance(each, Generator)}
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
