"""One trial in the process that drives it: a run that goes on from one evaluation to the next."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from raypipe.checkpoint.manager import SourceCheckpoint
from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.io.storage import Location
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables
from raypipe.sweep.launcher import TrialLauncher
from raypipe.trainer.loop import SAVE_NOW
from raypipe.trainer.trainer import Trainer

_log = logging.getLogger(__name__)
_log.setLevel(logging.INFO)


class _Logged(Display):
    """Into the trial's logs/driver.log."""

    def __init__(self, on_warning: Callable[[str], None]) -> None:
        self._on_warning = on_warning

    def say(self, text: str) -> None:
        _log.info("%s", text)

    def warn(self, text: str) -> None:
        _log.warning("%s", text)
        self._on_warning(text)


class RunningTrial:
    def __init__(
        self,
        config: Config,
        out: Location,
        site: TrialLauncher,
        origin: SourceCheckpoint | None,
        on_warning: Callable[[str], None],
    ) -> None:
        self.out, self.step, self.is_done = out, 0, False
        self._evaluates = config.data.eval is not None
        with ExitStack() as stack:
            folder, chatter = stack.enter_context(RunFolder(out)), stack.enter_context(LogCapture())
            chatter.capture()
            display = _Logged(on_warning)
            self._training = Trainer(config, folder, display, chatter, launcher=site, start_from=origin).run()
            stack.callback(self._training.close)
            self.close = stack.pop_all().close

    def advance(self) -> dict[str, Any]:
        """Train up to the next evaluation, or with no `data.eval` the next checkpoint, and return Tune's result."""
        try:
            while not (pause := next(self._training)).is_evaluated and self._evaluates:
                pass
            tables = pause.tables
        except StopIteration:
            self.is_done, tables = True, RunTables.read(self.out, names=("steps", "evals"))
        self.step = len(tables.steps)
        position = tables.position
        position["evaluations"] = len({row["step"] for row in tables.evals} - {0})
        return (
            {"loss": math.nan}
            | tables.metrics
            | position
            | {"out": str(self.out), "done": self.is_done, "finished": self.is_done}
        )

    def save(self) -> None:
        """A scheduler may come back to this step at any time, so its checkpoint stays."""
        if not self.is_done:
            self._training.send(SAVE_NOW)
            if self.step in (checkpoints := CheckpointStore(self.out / "checkpoints")).complete_steps():
                checkpoints.pin(self.step)
