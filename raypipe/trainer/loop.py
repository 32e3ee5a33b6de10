"""The training loop: stretches of steps, with an evaluation or a checkpoint between them."""

import math
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from raypipe.checkpoint.manager import CheckpointManager
from raypipe.console.display import Display
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage, StageProgress
from raypipe.errors import ConfigError, RaypipeError, StageLostError, Terminated
from raypipe.results.best_step import count_evaluations_since_best, list_own_evaluations
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables
from raypipe.schedules.plan import Plan
from raypipe.trainer.callbacks import CallbackList
from raypipe.trainer.evaluation import Evaluator
from raypipe.trainer.reporting import Reporter
from raypipe.trainer.step_log import StepLog
from raypipe.trainer.tracking import RunTrackers

_DEFAULT_CHECKPOINT_STEPS = 500


class Pause(NamedTuple):
    """The state of a run between two stretches of steps."""

    tables: RunTables
    is_evaluated: bool
    """Whether this step has just been evaluated."""
    is_saved: bool
    """Whether a checkpoint of this step has been begun."""


T = TypeVar("T")
PausableRun = Generator[Pause, bool | None, T]
"""A run that yields at each pause. Closing the generator stops the run."""
SAVE_NOW = True
"""Send this to a paused run to have its step saved. It yields the same pause again once the checkpoint is complete."""


class TrainingLoop:
    """Trains loaded stages from their restored step to the last one.

    The stages run a whole stretch of steps on one call, and the driver only collects their reports meanwhile. A stretch
    ends at the next evaluation or checkpoint. A synchronous run may end one early, for a signal or a timed checkpoint.
    """

    def __init__(
        self,
        job: Job,
        plan: Plan,
        pipeline: Pipeline,
        checkpoints: CheckpointManager,
        processor: Any | None,
        folder: RunFolder,
        display: Display,
        signals: "DeferredSignals",
        callbacks: CallbackList,
        trackers: RunTrackers,
        should_leave: Callable[[], bool],
    ) -> None:
        self.job = job
        self.pipeline = pipeline
        self.checkpoints = checkpoints
        self.folder = folder
        self.display = display
        self.signals = signals
        self.callbacks = callbacks
        self.should_leave = should_leave
        """This is asked after each checkpoint. If it returns True, the loop ends, for the run to go on elsewhere."""

        self.step = checkpoints.latest_step
        """The last step that every stage has finished."""
        self.is_in_stretch = False
        """Whether the stages are training, and not evaluating or saving. It stays true if they fail meanwhile."""
        self._early_stop_step: int | None = None
        """The step at which the current stretch was told to end, if that is before its planned end."""

        if self.step == 0:
            self.tables = RunTables(folder.path)
            first_new_step = 0
        else:
            self.tables = RunTables.read(folder.path).up_to_step(self.step)
            first_new_step = self.step + 1
        trackers.start(job.config.with_plan(plan), self.tables)
        self.reporter = Reporter(job.config, folder.logs, "tensorboard", first_new_step, trackers.senders, callbacks)
        self.step_log = StepLog(job, plan, self.tables, display, self.reporter)
        self.evaluator = Evaluator(
            job, plan, pipeline, processor, self.tables, display, self.reporter, self._during_evaluation
        )

    def run(self) -> PausableRun[None]:
        """Train to the last step, or until the run is stopped early. Whatever ends it, the tables are written first."""
        with closing(self.reporter):
            try:
                yield from self._train()
            except BaseException as error:
                with suppress(RaypipeError, OSError):  # the first error is the one to report
                    if not isinstance(error, StageLostError | KeyboardInterrupt):
                        self.checkpoints.wait()
                    self._write_tables()
                raise
            self._write_tables()

    @property
    def has_ended(self) -> bool:
        """Whether the run is to be exported, and not trained further."""
        return self.step >= self.job.steps or self._was_stopped or self.is_out_of_patience

    @property
    def _was_stopped(self) -> bool:
        """Whether a callback has stopped the run. After a restart, that holds once the run is as far again."""
        stop_step = self.callbacks.run.stop_step
        return stop_step is not None and self.step >= stop_step

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `patience` evaluations have passed since the best one."""
        config = self.job.config
        return config.patience is not None and count_evaluations_since_best(self.tables, config) >= config.patience

    def _train(self) -> PausableRun[None]:
        self.callbacks.run.step, self.callbacks.run.steps = self.step, self.job.steps
        with self.signals.deferred():
            if not self.callbacks.has_started:
                self.callbacks.has_started = True
                self.callbacks.call("on_start")
            is_evaluated = self._evaluate_if_due()
        should_pause = is_evaluated and self.step > 0

        while not self.has_ended:
            if should_pause:
                yield from self._pause(is_evaluated)
            with self.signals.deferred():
                ended_early = self._train_stretch()
                if ended_early or self._is_checkpoint_due():
                    self._save()  # first, so that an evaluation that fails loses nothing
                self._stop_if_signalled()
                is_evaluated = self._evaluate_if_due()
            should_pause = is_evaluated or not ended_early
            if self.step == self.checkpoints.latest_step and not self.has_ended and self.should_leave():
                break
        if self.has_ended and self.step < self.job.steps:
            self._end_early()
        self.checkpoints.wait()
        if self.has_ended:
            self.callbacks.raise_error()

    def _end_early(self) -> None:
        """Save and evaluate this step, as the last step is."""
        with self.signals.deferred():
            self._save()
            if self.callbacks.error is not None:
                return
            self._evaluate_if_due()
        config = self.job.config
        reason = "a callback has asked for that"
        if self.is_out_of_patience:
            reason = f"{config.best_metric} has not improved within patience={config.patience} evaluations"
        self.display.info(f"Stopping after step {self.step} of {self.job.steps}, since {reason}.")

    def _pause(self, is_evaluated: bool) -> PausableRun[None]:
        while True:
            request = yield Pause(self.tables, is_evaluated, is_saved=self.step == self.checkpoints.latest_step)
            if request != SAVE_NOW:
                return
            self.checkpoints.save(self.step, self.tables, in_background=False)
            self.checkpoints.wait()

    def _train_stretch(self) -> bool:
        """Train up to the next evaluation or checkpoint. Return whether the stretch was told to end early."""
        last_step = self._next_stop()
        self._early_stop_step = None
        self.step_log.begin_stretch()
        self.is_in_stretch = True
        self.pipeline.train(range(self.step + 1, last_step + 1), self._during_steps)
        self.is_in_stretch = False

        if self._early_stop_step is None:
            self.step = last_step
            return False
        self.pipeline.release_steps(math.inf)
        self.step = self._early_stop_step
        return True

    def _during_steps(self, progress: list[StageProgress]) -> None:
        self.step_log.add(progress)
        self.checkpoints.poll()
        if self.job.config.is_asynchronous:
            # Draining the pipeline at a moment that the config does not fix would change the result.
            self._stop_if_signalled()
        elif self._early_stop_step is None and (self.signals.caught or self.checkpoints.is_overdue):
            self._end_stretch_early()

    def _end_stretch_early(self) -> None:
        """Hold every stage before its next step, then let all finish the latest step that any has begun."""
        self._early_stop_step = max(self.step + 1, self.pipeline.hold_steps())
        self.pipeline.release_steps(self._early_stop_step)
        if self.signals.caught:
            self.display.info(
                f"Stopping after step {self._early_stop_step}, to save it. A second signal stops at once."
            )

    def _during_evaluation(self) -> None:
        self.checkpoints.poll()
        self._stop_if_signalled()

    def _stop_if_signalled(self) -> None:
        """After Ctrl-C or SIGTERM, save what can be saved, and raise the interrupt."""
        if self.signals.caught is None:
            return
        if self.step > 0 and not self.job.config.is_asynchronous:
            self._save()
        self.checkpoints.wait()
        raise self.signals.caught

    def _evaluate_if_due(self) -> bool:
        """Evaluate the sets that are due at this step and have no row for it yet. Return whether there were any."""
        names = []
        if self._is_evaluation_due():
            evaluated = {row["set"] for row in self.tables.evals if row["step"] == self.step}
            names = [name for name in self.job.evals if name not in evaluated]
        for name in names:
            self._write_tables()
            self.evaluator.evaluate(name, self.step, self.job.order.epoch(self.step), self.tables.total_time)
        if self.job.config.best_metric is not None and self._is_evaluation_due():
            self._save_if_best(self.job.config.best_metric)
        self._stop_if_signalled()
        return bool(names)

    def _save_if_best(self, metric: str) -> None:
        """Save this step if it is the best so far. If the task has no such metric, save it and raise `ConfigError`."""
        metrics = list_own_evaluations(self.tables, self.job.config).get(self.step, {})
        is_best = self.checkpoints.find_best(self.tables, self.step) == self.step
        if is_best or (self.step > 0 and metric not in metrics):
            self.checkpoints.save(self.step, self.tables, in_background=self.step < self.job.steps)
        if metric not in metrics:
            raise ConfigError(
                f"best={metric} is not among this run's metrics. Choose from: {', '.join(metrics)}. The run resumes "
                f"with out={self.folder.path}."
            )

    def _save(self) -> None:
        is_last_step = self.has_ended
        if not is_last_step and self.step_log.last_step_was_skipped:
            # These weights may be the cause, and must not push good checkpoints out. If they are not even finite,
            # `save` ends the run with that message.
            are_finite = all(self.pipeline.run_on_control_threads(Stage.has_finite_weights))
            if are_finite:
                return
        self.checkpoints.save(self.step, self.tables, in_background=not is_last_step and not self.signals.caught)

    def _write_tables(self) -> None:
        self.folder.lock.ensure_held()
        self.tables.write()
        self.step_log.trace.write(self.folder.path / "trace.json")

    def _next_stop(self) -> int:
        """Return the next step that has an evaluation or a checkpoint, or after which a callback may stop the run."""
        if self.callbacks.follows_steps and not self.job.config.is_asynchronous:
            return self.step + 1
        periods = self._checkpoint_periods()
        if self.job.evals:
            periods.append(self._evaluation_period())
        next_multiples = [(self.step // period + 1) * period for period in periods]
        return min(self.job.steps, *next_multiples)

    def _is_checkpoint_due(self) -> bool:
        return self.step == self.job.steps or any(self.step % period == 0 for period in self._checkpoint_periods())

    def _is_evaluation_due(self) -> bool:
        if self.step >= self.job.steps:  # with corrected labels, a resumed run may be past its new end
            return True
        if self._was_stopped:
            return self.callbacks.error is None
        if self.step == 0:
            return self.job.config.eval_at_start
        return self.step % self._evaluation_period() == 0

    def _evaluation_period(self) -> int:
        return self.job.config.eval_every or self.job.order.steps_per_epoch

    def _checkpoint_periods(self) -> list[int]:
        config = self.job.config.checkpoint
        steps_per_epoch = self.job.order.steps_per_epoch
        periods = []
        if config.every is not None:
            periods.append(config.every)
        if config.every_epochs is not None:
            periods.append(config.every_epochs * steps_per_epoch)
        return periods or [steps_per_epoch, _DEFAULT_CHECKPOINT_STEPS]


class DeferredSignals:
    """Notes the first Ctrl-C or SIGTERM, so that the run can stop at a safe moment. A second one is raised at once."""

    def __init__(self) -> None:
        self.caught: KeyboardInterrupt | None = None
        """The interrupt to raise as soon as the run is saved."""

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Handle the signals within this block, and raise the one that was caught at its end."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # only that thread may set handlers
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous_handler = signal.getsignal(number)
                    if previous_handler not in (None, signal.SIG_IGN):
                        signal.signal(number, self._handle)
                        stack.callback(signal.signal, number, previous_handler)
            try:
                yield
            except Exception as error:
                if self.caught is None:
                    raise
                self.caught.add_note(f"It could not save first. {error}")  # the signal may have reached the stages too
        if self.caught is not None:
            raise self.caught

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.caught is not None:
            raise self.caught
        self.caught = KeyboardInterrupt() if number == signal.SIGINT else Terminated()
