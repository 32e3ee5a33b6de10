"""The driver's part in checkpoints: finding one that is sound, and committing one once every stage has written."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.errors import RunError, StageLostError
from raypipe.io.storage import Location
from raypipe.messages import first_line
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables


class SourceCheckpoint(NamedTuple):
    """A checkpoint of another run folder, from which a new one sets out."""

    folder: Location
    step: int

    def copy_to(self, target: Location) -> None:
        replace(RunTables.read(self.folder).up_to(self.step), folder=target).write()
        CheckpointStore(self.folder / "checkpoints").copy(self.step, CheckpointStore(target / "checkpoints"))


class CheckpointManager:
    def __init__(self, config: Config, pipeline: Pipeline, folder: RunFolder, display: Display) -> None:
        self._config, self._pipeline, self._folder, self._display = config, pipeline, folder, display
        self.checkpoints = CheckpointStore(folder.path / "checkpoints")
        self.step = 0
        """Of the latest checkpoint that was begun."""
        self._is_writing, self._began = False, time.monotonic()

    @property
    def is_overdue(self) -> bool:
        minutes = self._config.checkpoint.minutes
        return minutes is not None and not self._is_writing and time.monotonic() - self._began > 60 * minutes

    def restore(self, origin: SourceCheckpoint | None) -> int:
        """Load the latest checkpoint that passes its checksums, and return its step, or 0."""
        if origin is not None and max(self.checkpoints.complete_steps(), default=0) < origin.step:
            origin.copy_to(self._folder.path)
        for step in self.checkpoints.damaged_steps():
            self._display.warn(f"{self.checkpoints.folder(step)} is damaged, and is not used.")
        for step in reversed(self.checkpoints.complete_steps()):
            shares = self._pipeline.run_on_stages(partial(Stage.altered, checkpoints=self.checkpoints, step=step))
            if altered := [name for share in shares for name in share]:
                self._display.warn(
                    f"{self.checkpoints.folder(step)} is damaged ({altered[0]} fails its checksum), and is not used."
                )
                continue
            self._display.say(f"Resuming after step {step}")
            self._pipeline.run_on_stages(partial(Stage.restore, folder=self.checkpoints.folder(step)))
            self.step = step
            break
        self._began = time.monotonic()
        return self.step

    def begin(self, step: int, tables: RunTables, in_background: bool) -> None:
        """No stage may be training. Once this returns they may, and `poll` commits the checkpoint in due course."""
        self.finish()
        if step == self.step and step:
            return
        if not all(self._pipeline.query_stages(Stage.is_finite)):
            raise RunError(
                f"By step {step} some weights are not finite, so they were not saved. "
                "Start in a new out with a lower optimizer.lr."
            )
        self._display.status(f"Saving step {step}")
        self._folder.lock.ensure_held()
        with self._explaining(step):
            tables.write()
            self._pipeline.query_stages(
                partial(Stage.save, folder=self.checkpoints.begin(step), in_background=in_background)
            )
        self.step, self._is_writing, self._began = step, True, time.monotonic()
        self.poll()

    def poll(self) -> None:
        if not self._is_writing:
            return
        self._is_writing = False  # for good, if anything below fails
        with self._explaining(self.step):
            parts = self._pipeline.query_stages(lambda stage: stage.writer.written())
            if None in parts:
                self._is_writing = True
                return
            self._folder.lock.ensure_held()
            self.checkpoints.commit(self.step, [each for part in parts for each in part], self._config.checkpoint.keep)
        self._folder.logs.upload()

    def finish(self) -> None:
        while self._is_writing:
            self.poll()
            time.sleep(0.02 * self._is_writing)

    @contextmanager
    def _explaining(self, step: int) -> Iterator[None]:
        try:
            yield
        except StageLostError:
            raise
        except (OSError, RunError) as error:
            with suppress(OSError):
                self._folder.lock.ensure_held()
                if step not in self.checkpoints.complete_steps():
                    self.checkpoints.discard(step)  # on a full disk, this makes room for the tables
            raise RunError(
                f"Step {step} could not be saved: {first_line(error)}. Any earlier checkpoint is intact. "
                f"Put that right, and resume with out={self._folder.path}."
            ) from error
