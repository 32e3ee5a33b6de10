"""One trial in its driver process: a `Trainer` that goes on from one evaluation to the next, on the trial's devices."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import ray

from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config, Devices
from raypipe.config.schema import DeviceType
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.engine.pipeline import Notify, Pipeline
from raypipe.errors import RunError
from raypipe.io.storage import Location
from raypipe.results.run_folder import RunFolder
from raypipe.runtime.launcher import start_actors_in_group
from raypipe.runtime.remote_pipeline import RemotePipeline
from raypipe.trainer.loop import SAVE_NOW
from raypipe.trainer.trainer import Trainer

_logger = logging.getLogger(__name__)
_logger.setLevel(logging.INFO)


class TrialLauncher:
    """Starts stages in the trial's placement group, whose first bundle holds the driver and each other one a stage.

    The actors outlast a trial that ends well, so the next trial in the same group need not wait for new ones.
    """

    def __init__(self) -> None:
        self._group: Any = ray.util.get_current_placement_group()
        self.stage_bundles = range(1, self._group.bundle_count)
        self._actors = ExitStack()
        self._pipeline: RemotePipeline | None = None
        self._is_deterministic = False

    def choose_devices(self, config: Config) -> Devices:
        """Return the devices that Tune has reserved."""
        resources = self._group.bundle_specs[1]
        device: DeviceType = "cuda" if "GPU" in resources else "cpu"
        stages = len(self.stage_bundles) // config.replicas
        return Devices.of(config.with_changes(cpus_per_stage=resources["CPU"]), device, stages)

    @contextmanager
    def start(self, config: Config, devices: Devices, notify: Notify) -> Iterator[Pipeline]:
        """Yield the pipeline, with the actors of the trial before if they can serve."""
        try:
            # `deterministic` sets a variable of the actors' environment, which only new ones can get.
            if self._pipeline is None or self._is_deterministic != config.deterministic:
                self.close()
                actors = start_actors_in_group(self._group, self.stage_bundles, config, devices, notify)
                self._pipeline = self._actors.enter_context(actors)
                self._is_deterministic = config.deterministic
            self._pipeline.supervisor.freeze_timeout = config.freeze_timeout
            self._pipeline.links.timeout = config.connect_timeout
            yield self._pipeline
        except (Exception, KeyboardInterrupt):  # the stages may be in the middle of a call
            self.close()
            raise
        finally:
            if self._pipeline is not None:
                try:
                    self._pipeline.unload()
                except RunError:  # the next trial will start other stages
                    self.close()

    def close(self) -> None:
        """End the actors."""
        self._pipeline = None
        self._actors.close()


class _LoggingDisplay(Display):
    """Writes to the trial's logs/driver.log, and passes warnings on."""

    def __init__(self, on_warning: Callable[[str], None]) -> None:
        self._on_warning = on_warning

    def info(self, text: str) -> None:
        _logger.info("%s", text)

    def warn(self, text: str) -> None:
        _logger.warning("%s", text)
        self._on_warning(text)


class TrialRun:
    """A run that Tune advances step by step. It holds its folder until `close`.

    Without `has_own_process`, the caller has to direct log messages to `log_capture`.
    """

    def __init__(
        self,
        out: Location,
        make_trainer: Callable[[RunFolder, Display, LogCapture], Trainer],
        on_warning: Callable[[str], None],
        has_own_process: bool = True,
    ) -> None:
        self._out = out
        self._step = 0
        self._is_done = False
        with ExitStack() as stack:
            folder = stack.enter_context(RunFolder(out))
            self.log_capture = stack.enter_context(LogCapture())
            if has_own_process:
                self.log_capture.capture()
            self._trainer = make_trainer(folder, _LoggingDisplay(on_warning), self.log_capture)
            self._run = stack.enter_context(closing(self._trainer.run()))
            self._resources = stack.pop_all()

    def request_stop(self) -> bool:
        """From another thread, have the run save and raise `Terminated`. Return whether it may have steps to save."""
        return self._trainer.request_stop()

    def advance(self) -> dict[str, Any]:
        """Train up to the next evaluation, or with no `data.eval` the next checkpoint, and return Tune's result."""
        for pause in self._run:
            if pause.is_evaluated or not self._trainer.config.data.has_evaluation:
                tables = pause.tables
                break
        else:
            self._is_done = True
            tables = RunFolder.read_tables(self._out, names=("steps", "evals"))
        self._step = tables.position["step"]

        evaluated_steps = {row["step"] for row in tables.evals} - {0}
        return {
            "loss": math.nan,
            **tables.metrics,
            **tables.position,
            "evaluations": len(evaluated_steps),
            "out": str(self._out),
            "done": self._is_done,
            "finished": self._is_done,  # Tune also sets "done" when its scheduler stops a trial
        }

    def save(self) -> None:
        """Save the current step, and keep that checkpoint for good: a scheduler may come back to it at any time."""
        if self._is_done:
            return
        self._run.send(SAVE_NOW)
        store = CheckpointStore.of_run(self._out)
        if self._step in store.complete_steps():
            store.pin(self._step)

    def close(self) -> None:
        """Stop the run where it is, and release its folder."""
        self._resources.close()
