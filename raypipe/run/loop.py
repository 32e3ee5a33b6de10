"""The driver's loop: stretches of steps, with an evaluation or a checkpoint between them, and then the export."""

from functools import partial

from raypipe.checkpoint.store import Checkpoints
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.errors import RunError
from raypipe.plan import Plan
from raypipe.results.folder import RunFolder
from raypipe.results.result import Result
from raypipe.results.tables import Tables
from raypipe.run.display import Display
from raypipe.run.evaluation import Evaluator
from raypipe.run.exporting import export
from raypipe.run.preparation import Prepared
from raypipe.run.step_log import StepLog

_CHECKPOINT_EVERY = 500


class Loop:
    def __init__(self, prepared: Prepared, plan: Plan, pipeline: Pipeline, folder: RunFolder, display: Display) -> None:
        self.prepared, self.job, self.plan = prepared, prepared.job, plan
        self.pipeline, self.folder, self.display = pipeline, folder, display
        self.checkpoints = Checkpoints(folder.path / "checkpoints")
        self.step = max(self.checkpoints.whole(), default=0)
        self.tables = Tables.read(folder.path, up_to=self.step or -1)
        self.log = StepLog(self.job, plan, self.tables, display)
        self.evaluator = Evaluator(prepared, plan, pipeline, self.tables, display)

    def run(self) -> Result:
        self._restore()
        try:
            self._evaluate_if_due()
            while self.step < self.job.steps:
                self._stretch()
        finally:
            self.tables.write()  # of a failed or interrupted run too
            self.log.trace.write(self.folder.path / "trace.json")
        self.display.status("Writing the model")
        export(self.prepared, self.pipeline, self.folder)
        self.folder.finish()
        return self.tables.result()

    def _restore(self) -> None:
        for step in self.checkpoints.damaged():
            self.display.warn(f"{self.checkpoints.folder(step)} is damaged, and is not used.")
        if self.step:
            self.display.say(f"Resuming after step {self.step}")
            self.pipeline.each(partial(Stage.restore, folder=self.checkpoints.folder(self.step)))
        else:
            warn_of_new_weights(self.job, self.pipeline, self.display, is_training=True)

    def _stretch(self) -> None:
        config, epoch = self.job.config, self.job.order.steps_per_epoch
        evaluations = [config.eval_every or epoch] if self.job.evals else []
        periods = config.checkpoint.every, epoch * (config.checkpoint.every_epochs or 0)
        saves = [each for each in periods if each] or [epoch, _CHECKPOINT_EVERY]
        end = min(self.job.steps, *(self.step - self.step % period + period for period in evaluations + saves))
        self.log.begin_stretch()
        self.pipeline.each(partial(Stage.train, steps=range(self.step + 1, end + 1)), self.log.add)
        self.step = end
        if end == self.job.steps or any(end % period == 0 for period in saves):
            self._save()  # first, so that an evaluation that fails loses nothing
        self._evaluate_if_due()

    def _evaluate_if_due(self) -> None:
        config = self.job.config
        period = config.eval_every or self.job.order.steps_per_epoch
        due = self.step == self.job.steps or (self.step % period == 0 if self.step else config.eval_at_start)
        done = {row["set"] for row in self.tables.evals if row["step"] == self.step}
        for name in [name for name in self.job.evals if due and name not in done]:
            self.tables.write()
            self.evaluator.evaluate(name, self.step, self.job.order.epoch(self.step), self.tables.total_time)

    def _save(self) -> None:
        if not all(self.pipeline.each(Stage.is_finite)):
            raise RunError(
                f"By step {self.step} some weights are not finite, so they were not saved. "
                "Start in a new out with a lower optimizer.lr."
            )
        if self.log.in_trouble and self.step < self.job.steps:
            return  # these weights may be the cause, and must not push good ones out
        self.display.status(f"Saving step {self.step}")
        files = self.pipeline.each(partial(Stage.save, folder=self.checkpoints.begin(self.step)))
        self.tables.write()
        self.checkpoints.commit(self.step, files, self.job.config.checkpoint.keep)


def warn_of_new_weights(job: Job, pipeline: Pipeline, display: Display, is_training: bool) -> None:
    if not (new := sorted({name for names in pipeline.each(Stage.initialized) for name in names})):
        return
    listed = ", ".join(new[:3]) + (f" and {len(new) - 3} more" if len(new) > 3 else "")
    effect = "They start from random values" if is_training else "They are random, so the scores mean little"
    display.warn(f"The model's checkpoint lacks {listed}. {effect}.")
    frozen = [name for name in new if name in job.graph.weights and not job.graph.weights[name].trained]
    if frozen and is_training:
        fix = "Take its module out of freeze" if job.config.lora is None else "Add its module to lora.train"
        display.warn(f"{frozen[0]} is frozen, so it stays random, and is in no adapter. {fix}.")
