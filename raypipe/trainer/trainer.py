"""The driver's loop: stretches of steps, with an evaluation or a checkpoint between them, and then the export."""

import math
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from raypipe.checkpoint.export import export
from raypipe.checkpoint.manager import CheckpointManager, SourceCheckpoint
from raypipe.console.display import Display
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage, StageProgress
from raypipe.errors import RaypipeError, StageLostError
from raypipe.messages import first_few
from raypipe.results.result import Result
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables
from raypipe.results.tensorboard import TensorBoardLogger
from raypipe.schedules.plan import Plan
from raypipe.trainer.evaluation import Evaluator
from raypipe.trainer.preparation import PreparedRun
from raypipe.trainer.signals import Signals
from raypipe.trainer.step_log import StepLog

_CHECKPOINT_EVERY = 500


class Pause(NamedTuple):
    """The run between two stretches."""

    tables: RunTables
    is_evaluated: bool
    is_saved: bool
    """Whether a checkpoint of this step has been begun."""


Training = Generator[Pause, bool | None, Result]
"""Sending True has that step saved, and gives the same pause again. Closing it stops the run."""


def to_the_end(training: Training) -> Result:
    try:
        while True:
            next(training)
    except StopIteration as end:
        result: Result = end.value
        return result


class Loop:
    def __init__(
        self,
        prepared: PreparedRun,
        plan: Plan,
        pipeline: Pipeline,
        folder: RunFolder,
        display: Display,
        origin: SourceCheckpoint | None,
    ) -> None:
        self.prepared, self.job = prepared, prepared.job
        self.pipeline, self.folder, self.display = pipeline, folder, display
        self.saving, self.signals = CheckpointManager(self.job.config, pipeline, folder, display), Signals()
        self.step = self.saving.restore(origin)
        if not self.step:
            warn_of_new_weights(self.job, pipeline, display, is_training=True)
        self.tables = RunTables.read(folder.path).up_to(self.step) if self.step else RunTables(folder.path)
        board = TensorBoardLogger(folder.logs, "tensorboard", self.step + bool(self.step))
        self.log = StepLog(self.job, plan, self.tables, display, board)
        self.evaluator = Evaluator(prepared, plan, pipeline, self.tables, display, board, self._during_evaluation)
        self._end, self._is_cut = self.step, True
        """Of the latest stretch: its last step, and whether it ended before the one that the config fixes."""

    def run(self) -> Training:
        try:
            with self.signals.deferred():
                is_evaluated = self._evaluate_if_due()
            while self.step < self.job.steps:
                is_news = self.step and (is_evaluated or not self._is_cut)
                while is_news and (yield Pause(self.tables, is_evaluated, self.step == self.saving.step)):
                    self.saving.begin(self.step, self.tables, in_background=False)
                    self.saving.finish()
                with self.signals.deferred():
                    self._stretch()
                    is_evaluated = self._evaluate_if_due()
            self.saving.finish()
        except BaseException as error:
            with suppress(RaypipeError, OSError):  # the first error is the one to report
                if not isinstance(error, StageLostError | KeyboardInterrupt):
                    self.saving.finish()
                self._write_tables()
            raise
        self._write_tables()
        self.display.status("Writing the model")
        export(self.prepared, self.pipeline, self.folder)
        self.folder.finish()
        return self.tables.result()

    def _stretch(self) -> None:
        config, epoch = self.job.config, self.job.order.steps_per_epoch
        evaluations = [config.eval_every or epoch] if self.job.evals else []
        periods = config.checkpoint.every, epoch * (config.checkpoint.every_epochs or 0)
        saves = [each for each in periods if each] or [epoch, _CHECKPOINT_EVERY]
        self._end = min(self.job.steps, *(self.step - self.step % period + period for period in evaluations + saves))
        self._is_cut = False
        self.log.begin_stretch()
        self.pipeline.run_on_stages(partial(Stage.train, steps=range(self.step + 1, self._end + 1)), self._during_steps)
        if self._is_cut:
            self.pipeline.query_stages(lambda stage: stage.gate.release(math.inf))
        self.step = self._end
        if self.step == self.job.steps or self._is_cut or any(self.step % period == 0 for period in saves):
            self._save()  # first, so that an evaluation that fails loses nothing
        self._heed_signal()

    def _during_steps(self, progress: list[StageProgress]) -> None:
        self.log.add(progress)
        self.saving.poll()
        if self.job.config.is_asynchronous:  # draining at a moment that the config does not fix would change the result
            self._heed_signal()
        elif not self._is_cut and (self.signals.caught or self.saving.is_overdue):
            self._is_cut = True
            self._end = last = max(self.step + 1, *self.pipeline.query_stages(lambda stage: stage.gate.hold()))
            self.pipeline.query_stages(lambda stage: stage.gate.release(last))
            if self.signals.caught:
                self.display.say(f"Stopping after step {last}, to save it. A second signal stops at once.")

    def _during_evaluation(self) -> None:
        self.saving.poll()
        self._heed_signal()

    def _heed_signal(self) -> None:
        if self.signals.caught:
            if self.step and not self.job.config.is_asynchronous:
                self._save()
            self.saving.finish()
            raise self.signals.caught

    def _evaluate_if_due(self) -> bool:
        config = self.job.config
        period = config.eval_every or self.job.order.steps_per_epoch
        due = self.step == self.job.steps or (self.step % period == 0 if self.step else config.eval_at_start)
        done = {row["set"] for row in self.tables.evals if row["step"] == self.step}
        for name in (missing := [name for name in self.job.evals if due and name not in done]):
            self._write_tables()
            self.evaluator.evaluate(name, self.step, self.job.order.epoch(self.step), self.tables.total_time)
        self._heed_signal()
        return bool(missing)

    def _save(self) -> None:
        is_last = self.step == self.job.steps
        # After a skipped step these weights may be the cause, and must not push good ones out.
        if is_last or not self.log.in_trouble or not all(self.pipeline.query_stages(Stage.is_finite)):
            self.saving.begin(self.step, self.tables, in_background=not is_last and not self.signals.caught)

    def _write_tables(self) -> None:
        self.folder.lock.ensure_held()
        self.tables.write()
        self.log.trace.write(self.folder.path / "trace.json")


def warn_of_new_weights(job: Job, pipeline: Pipeline, display: Display, is_training: bool) -> None:
    if not (new := sorted({name for names in pipeline.run_on_stages(Stage.initialized) for name in names})):
        return
    effect = "They are random, so the scores mean little"
    if is_training:
        effect = "They start from random values, as is usual for a new head"
    display.warn(f"The model's checkpoint lacks {first_few(new, 3)}. {effect}.")
    frozen = [name for name in new if name in job.graph.weights and not job.graph.weights[name].trained]
    if frozen and is_training:
        fix = "Take its module out of freeze" if job.config.lora is None else "Add its module to lora.train"
        display.warn(f"{frozen[0]} is frozen, so it stays random, and is in no adapter. {fix}.")
