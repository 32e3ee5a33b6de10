"""Scoring the weights that the stages hold now, on the job's evaluation sets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from raypipe.config import UNNAMED_SET
from raypipe.console.display import Display
from raypipe.console.summaries import format_metrics
from raypipe.data.batching import MicroBatcher
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage, StageProgress
from raypipe.io.cache import cached_json
from raypipe.preflight.capabilities import supports_segment_caches
from raypipe.results.predictions import write_predictions
from raypipe.results.tables import RunTables
from raypipe.results.tensorboard import TensorBoardLogger
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import EvalOutput
from raypipe.trainer.preparation import PreparedRun
from raypipe.version import VERSION


@dataclass
class Evaluator:
    prepared: PreparedRun
    plan: Plan
    pipeline: Pipeline
    tables: RunTables
    display: Display
    board: TensorBoardLogger
    meanwhile: Callable[[], None] = lambda: None

    def evaluate(self, name: str, step: int, epoch: int, total_time: float) -> None:
        """Add a row to the tables, and write the predictions."""
        task, rows = self.prepared.job.task, self.prepared.job.evals[name]
        outcome = EvalOutput()
        for part in self._run("Evaluating", name, partial(Stage.evaluate, name=name)):
            outcome = EvalOutput(
                outcome.loss + part.loss, outcome.correct + part.correct, outcome.outputs | part.outputs
            )
        if task.generates(rows):
            for part in self._run("Generating", name, partial(Stage.generate, name=name, with_cache=self._caches_work)):
                outcome.generated |= part
        found, files = task.score(rows, outcome, self.prepared.processor)
        metrics = {"eval_loss": outcome.loss / int(rows.label_counts.sum()), **found}
        write_predictions(self.tables.folder, step, name, files)
        row = {"step": step, "epoch": epoch, "total_time": total_time, "set": name} | metrics
        self.tables.add_evaluation(row)
        self.tables.write(["evals"])
        self.board.add_evaluation(row)
        self.display.say(f"Evaluation{f' of {name}' * (name != UNNAMED_SET)} at step {step}: {format_metrics(metrics)}")

    def _run(self, phase: str, name: str, method: Callable[[Stage], Any]) -> list[Any]:
        job = self.prepared.job
        total = len(MicroBatcher(job.config, job.evals[name], self.plan.agg * self.plan.replicas).split_evaluation())

        def watch(progress: list[StageProgress]) -> None:
            self.display.advance(phase, sum(each.evaluated for each in progress), total)
            self.meanwhile()

        self.pipeline.run_on_stages(Stage.reset_progress)
        self.display.advance(phase, 0, total)
        return self.pipeline.run_on_stages(method, watch)

    @cached_property
    def _caches_work(self) -> bool:
        job, plan = self.prepared.job, self.plan
        key = "caches", VERSION, job.model.identity, job.config.lora, plan.cuts, plan.placement
        if not (works := cached_json(key, lambda: supports_segment_caches(job, plan))):
            self.display.warn(
                "This model's cache can't be divided, so each new token repeats the work on all before it."
            )
        return bool(works)
