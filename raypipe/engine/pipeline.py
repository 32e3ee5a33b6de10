"""The stages of a run as the driver sees them.

`RemotePipeline` implements this with Ray actors, and `LocalPipeline` in the caller's thread. On stages that
trials share, each trial has a `TrialPipeline`.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from raypipe.config import ResolvedConfig
from raypipe.engine.devices import DeviceInfo, LinkSpeed
from raypipe.engine.job import Job
from raypipe.engine.shared_stage import SharedStage
from raypipe.engine.stage import Stage, StageProgress
from raypipe.io.cache import FileManifest
from raypipe.io.storage import Location
from raypipe.schedules.plan import Plan

T = TypeVar("T")
Notify = Callable[[str], None]
"""Shows one line to the user, such as what the run is waiting for."""
ProgressCallback = Callable[[list[StageProgress]], None]
"""Gets the progress of every worker, from time to time while they are busy."""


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

    def load(self, job: Job, plan: Plan, out: Location | None) -> None:
        """Connect the stages and build them. Their logs go under `out`, if it is given."""

    def run_on_stages(self, function: Callable[[Stage], Any], on_progress: ProgressCallback | None = None) -> list[Any]:
        """Call `function` on all stages at once, and return their results.

        One that uses the links has to be a generator function, and is run to its end. `on_progress` is called
        meanwhile, and once afterwards.
        """

    def run_on_idle_stages(self, function: Callable[[Stage], Any]) -> list[Any]:
        """As `run_on_stages`, for a function that needs the memory that activations take in training."""
        return self.run_on_stages(function)

    def run_on_control_threads(self, function: Callable[[Stage], Any]) -> list[Any]:
        """Call `function` in a second thread of every stage. This works during `run_on_stages`."""

    def train(self, steps: range, on_progress: ProgressCallback) -> None:
        """Run a stretch of steps."""
        self.run_on_stages(partial(Stage.train, steps=steps), on_progress)

    def hold_steps(self) -> int:
        """During `train`, begin no further step until `release_steps`. Return the latest that any stage has begun."""
        last_begun: int = max(self.run_on_control_threads(Stage.hold_steps))
        return last_begun

    def release_steps(self, last_step: float) -> None:
        """Let steps begin again, and end any stretch after `last_step` at the latest."""
        self.run_on_control_threads(partial(Stage.release_steps, last_step=last_step))


class SharablePipeline(Pipeline, Protocol):
    """Workers that can hold the stages of several trials at once."""

    def share(self, config: ResolvedConfig, plans: Sequence[Plan], out: Location | None) -> None:
        """In the place of `load`: open the links of all `plans`, and give each worker a `SharedStage` with no trial."""

    def run_on_shared(self, function: Callable[[SharedStage], Any]) -> list[Any]:
        """Call `function` on every `SharedStage`, while those go on with their work."""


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
