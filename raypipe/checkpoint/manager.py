"""The driver's side of checkpoints: restoring the latest sound one, and committing one once every stage has written."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from raypipe.checkpoint.shards import (
    find_corrupt_shards,
    load_stage_for_evaluation,
    poll_shard,
    restore_stage,
    start_shard_write,
)
from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.errors import RunError, StageLostError
from raypipe.io.storage import Location
from raypipe.messages import first_line
from raypipe.results.best_step import find_best_step, rank_steps
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables

_POLL_SECONDS = 0.02


class SourceCheckpoint(NamedTuple):
    """A checkpoint in another run's folder, from which a run may start."""

    folder: Location
    """That run's folder."""
    step: int

    def copy_to(self, target: Location, config: Config) -> None:
        """Copy the checkpoint, the best one before it, and the tables up to its step, into the run folder `target`."""
        tables = RunTables.read(self.folder).up_to_step(self.step)
        replace(tables, folder=target).write()
        store = CheckpointStore.of_run(self.folder)
        target_store = CheckpointStore.of_run(target)
        best_step = find_best_step(tables, config, among=store.complete_steps())
        if best_step is not None and best_step != self.step:
            store.copy(best_step, target_store)
        store.copy(self.step, target_store)  # last, since a resume takes it as the sign of a whole copy


class CheckpointManager:
    """Saves and restores the stages of one pipeline.

    `save` has every stage start to write its file. Training may then go on, while `poll` is called from time to time.
    When all files are written, `poll` commits the checkpoint by writing its manifest.
    """

    def __init__(
        self,
        config: Config,
        pipeline: Pipeline,
        folder: RunFolder,
        display: Display,
        on_commit: Callable[[Location], None],
    ) -> None:
        """`on_commit` is given the folder of each checkpoint once it is complete."""
        self._config = config.checkpoint
        self._run_config = config
        self._on_commit = on_commit
        self._tables = RunTables(folder.path)
        self._pipeline = pipeline
        self._folder = folder
        self._display = display
        self._store = CheckpointStore.of_run(folder.path)
        self._is_writing = False
        self._last_save_time = time.monotonic()
        self.latest_step = 0
        """The step of the latest checkpoint that was restored or begun, or 0."""

    def restore(self, source: SourceCheckpoint | None = None) -> int:
        """Load the latest checkpoint that passes its checksums. Return its step, or 0 if there is none.

        `source` is copied in first, unless the run has already come as far.
        """
        if source is not None and max(self._store.complete_steps(), default=0) < source.step:
            source.copy_to(self._folder.path, self._run_config)
        for step in self._store.damaged_steps():
            self._display.warn(f"{self._store.folder(step)} is damaged, and is not used.")
        for step in reversed(self._store.complete_steps()):
            if self._passes_checksums(step):
                self._display.info(f"Resuming after step {step}")
                self._pipeline.run_on_stages(partial(restore_stage, folder=self._store.folder(step)))
                self.latest_step = step
                break
        self._last_save_time = time.monotonic()
        return self.latest_step

    def save(self, step: int, tables: RunTables, in_background: bool) -> None:
        """Write the tables, and begin the checkpoint of `step`. No stage may be training during this call."""
        self.wait()
        if step == self.latest_step and (step != 0 or 0 in self._store.complete_steps()):
            return
        if not all(self._pipeline.run_on_control_threads(Stage.has_finite_weights)):
            raise RunError(
                f"By step {step} some weights are not finite, so they were not saved. "
                "Start in a new out with a lower optimizer.lr."
            )
        self._display.start_phase(f"Saving step {step}")
        self._folder.lock.ensure_held()
        with self._discarding_on_failure(step):
            tables.write()
            folder = self._store.begin(step)
            self._pipeline.run_on_control_threads(
                partial(start_shard_write, folder=folder, in_background=in_background)
            )
        self.latest_step = step
        self._tables = tables
        self._is_writing = True
        self._last_save_time = time.monotonic()
        self.poll()

    def poll(self) -> None:
        """Commit the checkpoint that is being written, if every stage has finished its file."""
        if not self._is_writing:
            return
        self._is_writing = False  # it stays so if anything below fails
        with self._discarding_on_failure(self.latest_step):
            files = []
            for stage_files in self._pipeline.run_on_control_threads(poll_shard):
                if stage_files is None:
                    self._is_writing = True
                    return
                files += stage_files
            self._folder.lock.ensure_held()
            best_step = self.find_best(self._tables, self.latest_step)
            self._store.commit(self.latest_step, files, self._config.keep, best_step)
        self._folder.logs.upload()
        self._on_commit(self._store.folder(self.latest_step))

    def find_best(self, tables: RunTables, step: int) -> int | None:
        """Return the best of `step` and the earlier steps that have a checkpoint, or whose checkpoint is begun."""
        if self._run_config.best_metric is None:
            return None
        begun = [self.latest_step] * self._is_writing
        saved_steps = [saved for saved in (*self._store.complete_steps(), *begun) if saved <= step]
        return find_best_step(tables, self._run_config, among={*saved_steps, step})

    def load_best(self, tables: RunTables, current_step: int) -> int | None:
        """Give the stages the best step's weights to export, and return that step. They can't train after this."""
        metric = self._run_config.best_metric
        ranked = rank_steps(tables, self._run_config)
        saved_steps = self._store.complete_steps()
        for step in ranked:
            if step != current_step and (step not in saved_steps or not self._passes_checksums(step)):
                continue
            if step != current_step:
                self._pipeline.run_on_stages(partial(load_stage_for_evaluation, folder=self._store.folder(step)))
            if step != ranked[0]:
                self._display.warn(
                    f"Step {ranked[0]} had the best {metric}, but its checkpoint is missing or damaged. "
                    f"Step {step} is the best saved step, and is exported."
                )
            self._folder.lock.ensure_held()
            self._store.prune(current_step, self._config.keep, step)
            return step
        if metric is not None:
            self._display.warn(f"No saved step has a value of {metric}, so the last step is exported.")
        return None

    def wait(self) -> None:
        """Return once no checkpoint is being written."""
        self.poll()
        while self._is_writing:
            time.sleep(_POLL_SECONDS)
            self.poll()

    @property
    def is_overdue(self) -> bool:
        """Whether `checkpoint.minutes` have passed since the last checkpoint."""
        if self._config.minutes is None or self._is_writing:
            return False
        return time.monotonic() - self._last_save_time > 60 * self._config.minutes

    def _passes_checksums(self, step: int) -> bool:
        for corrupt in self._pipeline.run_on_stages(partial(find_corrupt_shards, store=self._store, step=step)):
            if corrupt:
                self._display.warn(
                    f"{self._store.folder(step)} is damaged ({corrupt[0]} fails its checksum), and is not used."
                )
                return False
        return True

    @contextmanager
    def _discarding_on_failure(self, step: int) -> Iterator[None]:
        """If writing fails, remove the unfinished checkpoint, and tell the user how to go on."""
        try:
            yield
        except StageLostError:
            raise
        except (OSError, RunError) as error:
            with suppress(OSError):
                self._folder.lock.ensure_held()
                if step not in self._store.complete_steps():
                    self._store.discard(step)  # on a full disk, this makes room for the tables
            raise RunError(
                f"Step {step} could not be saved: {first_line(error)}. Any earlier checkpoint is intact. "
                f"Put that right, and resume with out={self._folder.path}."
            ) from None
