"""Scoring the weights that the stages hold now, on the job's evaluation sets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from raypipe.config import UNNAMED_SET
from raypipe.console.display import Display
from raypipe.console.summaries import format_metrics
from raypipe.data.batching import MicroBatcher
from raypipe.data.examples import Array
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage, StageProgress
from raypipe.generation.decoding import PipelinedDecoder
from raypipe.io.cache import cached_json
from raypipe.preflight.caching import supports_segment_caches
from raypipe.results.predictions import write_predictions
from raypipe.results.tables import RunTables
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import EvalOutput
from raypipe.trainer.reporting import Reporter
from raypipe.transports.base import StageCoroutine
from raypipe.version import VERSION


@dataclass
class Evaluator:
    """Runs an evaluation set through the pipeline, has the task score it, and records the result."""

    job: Job
    plan: Plan
    pipeline: Pipeline
    processor: Any | None
    """The tokenizer, with which generated tokens become text."""
    tables: RunTables
    display: Display
    reporter: Reporter
    on_progress: Callable[[], None] | None = None
    """Called from time to time while the stages work."""

    def evaluate(self, name: str, step: int, epoch: int, total_time: float) -> None:
        """Score the set `name`, add its row to evals.parquet, and write its predictions."""
        task = self.job.task
        examples = self.job.evals[name]

        output = EvalOutput()
        for stage_output in self._run_with_progress("Evaluating", name, partial(Stage.evaluate, name=name)):
            output.loss += stage_output.loss
            output.correct += stage_output.correct
            output.outputs |= stage_output.outputs
        if task.generates(examples):
            generate = partial(
                generate_on_stage, name=name, use_cache=self._can_use_kv_cache, seed=self.job.config.seed
            )
            for generated in self._run_with_progress("Generating", name, generate):
                output.generated |= generated

        task_metrics, prediction_files = task.compute_scores(examples, output, self.processor)
        metrics = {"eval_loss": output.loss / int(examples.label_counts.sum()), **task_metrics}
        write_predictions(self.tables.folder, step, name, prediction_files)
        row = {"step": step, "epoch": epoch, "total_time": total_time, "set": name, **metrics}
        self.tables.add_evaluation(row)
        self.tables.write(["evals"])

        title = "Evaluation" if name == UNNAMED_SET else f"Evaluation of {name}"
        self.display.info(f"{title} at step {step}: {format_metrics(metrics)}")
        self.reporter.add_evaluation(row)

    def _run_with_progress(self, phase: str, name: str, function: Callable[[Stage], Any]) -> list[Any]:
        batcher = MicroBatcher(self.job.config, self.job.evals[name], self.plan.agg * self.plan.replicas)
        micro_batch_count = len(batcher.split_evaluation())

        def show_progress(progress: list[StageProgress]) -> None:
            self.display.show_progress(phase, sum(stage.evaluated for stage in progress), micro_batch_count)
            if self.on_progress is not None:
                self.on_progress()

        self.pipeline.run_on_stages(Stage.reset_progress)
        self.display.show_progress(phase, 0, micro_batch_count)
        return self.pipeline.run_on_stages(function, show_progress)

    @cached_property
    def _can_use_kv_cache(self) -> bool:
        return can_use_kv_cache(self.job, self.plan, self.display)


def can_use_kv_cache(job: Job, plan: Plan, display: Display) -> bool:
    """Return whether the model generates correctly when each segment keeps a key-value cache of its own."""
    key = ("caches", VERSION, job.model.identity, job.config.lora, plan.cuts, plan.placement)
    is_supported = bool(cached_json(key, partial(supports_segment_caches, job, plan)))
    if not is_supported:
        display.warn("This model's cache can't be divided, so each new token repeats the work on all before it.")
    return is_supported


def generate_on_stage(
    stage: Stage, name: str, use_cache: bool, seed: int, micro_batches: list[Array] | None = None
) -> StageCoroutine:
    """Generate for the set `name`, or for its `micro_batches`. The stage that chose the tokens returns them."""
    stage.model.eval()
    examples = stage.job.evals[name]
    own_micro_batches = stage.loader.generation_micro_batches(examples, micro_batches)
    decoder = PipelinedDecoder(stage.job, stage.plan, stage.executor, examples, own_micro_batches, use_cache, seed)
    return (yield from decoder.run())
