"""The driver's loop: stretches of steps, with an evaluation or a checkpoint between them, and then the export."""

from functools import partial

from raypipe.checkpoint.store import Checkpoints
from raypipe.data.batching import evaluation_batches
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Progress, Stage
from raypipe.errors import RunError
from raypipe.plan import Plan
from raypipe.results.folder import RunFolder
from raypipe.results.result import Result
from raypipe.results.tables import Tables
from raypipe.run.display import Display
from raypipe.run.exporting import export
from raypipe.run.preparation import Prepared
from raypipe.run.step_log import StepLog
from raypipe.run.summaries import scores

_CHECKPOINT_EVERY = 500


class Loop:
    def __init__(self, prepared: Prepared, plan: Plan, pipeline: Pipeline, folder: RunFolder, display: Display) -> None:
        self.prepared, self.job, self.plan = prepared, prepared.job, plan
        self.pipeline, self.folder, self.display = pipeline, folder, display
        self.checkpoints = Checkpoints(folder.path / "checkpoints")
        self.step = max(self.checkpoints.whole(), default=0)
        self.tables = Tables.read(folder.path, up_to=self.step or -1)
        self.log = StepLog(self.job, plan, self.tables, display)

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
        elif new := sorted({name for names in self.pipeline.each(Stage.initialized) for name in names}):
            listed = ", ".join(new[:3]) + (f" and {len(new) - 3} more" if len(new) > 3 else "")
            self.display.warn(f"The model's checkpoint lacks {listed}. They start from random values.")
            if frozen := [
                name for name in new if name in self.job.graph.weights and not self.job.graph.weights[name].trained
            ]:
                key = (
                    "Take its module out of freeze" if self.job.config.lora is None else "Add its module to lora.train"
                )
                self.display.warn(f"{frozen[0]} is frozen, so it stays random, and is in no adapter. {key}.")

    def _stretch(self) -> None:
        config, epoch = self.job.config, self.job.order.steps_per_epoch
        evaluations = [] if self.job.eval is None else [config.eval_every or epoch]
        saves = [config.checkpoint.every] if config.checkpoint.every else [epoch, _CHECKPOINT_EVERY]
        end = min(self.job.steps, *(self.step - self.step % period + period for period in evaluations + saves))
        self.log.begin_stretch()
        self.pipeline.each(partial(Stage.train, steps=range(self.step + 1, end + 1)), self.log.add)
        self.step = end
        if end == self.job.steps or any(end % period == 0 for period in saves):
            self._save()  # first, so that an evaluation that fails loses nothing
        self._evaluate_if_due()

    def _evaluate_if_due(self) -> None:
        rows, config = self.job.eval, self.job.config
        period = config.eval_every or self.job.order.steps_per_epoch
        due = self.step == self.job.steps or (self.step % period == 0 if self.step else config.eval_at_start)
        if rows is None or not due or any(row["step"] == self.step for row in self.tables.evals):
            return
        total = len(evaluation_batches(rows.lengths, self.job.config.batch, self.plan.agg * self.plan.replicas))

        def watch(progress: list[Progress]) -> None:
            self.display.advance("Evaluating", sum(each.evaluated for each in progress), total)

        self.display.advance("Evaluating", 0, total)
        loss = sum(self.pipeline.each(Stage.evaluate, watch)) / int(rows.labels.sum())
        metrics = {"eval_loss": loss, **self.job.task.metrics(loss)}
        position = {"step": self.step, "epoch": self.job.order.epoch(self.step), "total_time": self.tables.total_time}
        self.tables.evals.append(position | metrics)
        self.tables.write()
        self.display.say(f"Evaluation at step {self.step}: {scores(metrics)}")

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
