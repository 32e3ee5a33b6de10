"""Evaluating without training: a model as it is, or the checkpoints of a run."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.console.summaries import evaluation_summary, plan_line
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.results.result import Result
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables
from raypipe.results.tensorboard import TensorBoardLogger
from raypipe.runtime.launcher import cluster_launcher
from raypipe.trainer.evaluation import Evaluator
from raypipe.trainer.planning import plan_on, with_site
from raypipe.trainer.preparation import PreparedRun, Purpose, prepare
from raypipe.trainer.python_objects import HubObjects
from raypipe.trainer.session import load_stages
from raypipe.trainer.stored_run import StoredRun
from raypipe.trainer.trainer import warn_of_new_weights

Stages = Callable[[Job, Display], AbstractContextManager[tuple[Job, Pipeline]]]
"""Gives a pipeline, and the job with its devices decided."""


@contextmanager
def on_actors(job: Job, display: Display) -> Iterator[tuple[Job, Pipeline]]:
    display.status("Starting Ray")
    with cluster_launcher() as site:
        job = with_site(job, site)
        with site.pipeline(job.config, display.say) as pipeline:
            yield job, pipeline


def score_model(
    config: Config,
    handed: HubObjects,
    folder: RunFolder,
    display: Display,
    chatter: LogCapture,
    stages: Stages = on_actors,
) -> Result:
    chatter.capture()
    prepared = prepare(_forward_only(config).with_changes(lora=None, freeze=[]), display, Purpose.SCORE, handed)
    folder.check_contents(prepared.contents, 0)
    with _evaluator(prepared, config, folder, display, chatter, stages) as evaluator:
        warn_of_new_weights(evaluator.prepared.job, evaluator.pipeline, display, is_training=False)
        for name in evaluator.prepared.job.evals:
            evaluator.evaluate(name, 0, 0, 0.0)
    return _concluded(evaluator, [0])


def score_checkpoints(
    run: StoredRun,
    steps: list[int],
    config: Config,
    folder: RunFolder,
    display: Display,
    chatter: LogCapture,
    stages: Stages = on_actors,
) -> Result:
    """`folder` is the run's own, or one for evaluations alone."""
    chatter.capture()
    prepared, history = prepare(_forward_only(config), display, Purpose.REVISIT), RunTables.read(run.path).steps
    run.check_model(prepared.contents)
    with _evaluator(prepared, config, folder, display, chatter, stages) as evaluator:
        for step in steps:
            evaluator.pipeline.run_on_stages(partial(Stage.adopt, folder=run.checkpoints.folder(step)))
            epoch = max((row["epoch"] for row in history[:step]), default=0)
            for name in evaluator.prepared.job.evals:
                evaluator.evaluate(name, step, epoch, math.fsum(row["seconds"] for row in history[:step]))
    return _concluded(evaluator, steps)


def _forward_only(config: Config) -> Config:
    alg, batch = "ddp" if config.alg == "ddp" else "1f1b", config.eval_batch or config.batch
    agg = config.agg and min(config.agg, batch)
    return config.with_changes(alg=alg, schedule=None, recompute=False, steps=0, batch=batch, agg=agg, trace=0)


@contextmanager
def _evaluator(
    prepared: PreparedRun, given: Config, folder: RunFolder, display: Display, chatter: LogCapture, stages: Stages
) -> Iterator[Evaluator]:
    with stages(replace(prepared.job, graph=prepared.job.graph.frozen()), display) as (job, pipeline):
        job, plan = plan_on(job, pipeline, display)
        display.say(plan_line(job, plan))
        is_new = folder.record is None
        if is_new:
            folder.start(given, plan, prepared.contents, 0)
        names = folder.register_eval_sets(replace(prepared, job=job).set_identities)
        job = replace(job, evals={names[name]: rows for name, rows in job.evals.items()})
        load_stages(pipeline, job, plan, folder, is_new, display, chatter)
        # TensorBoard takes an earlier step for a restart, so each scoring of a run's checkpoints is a run to it.
        scalars = "tensorboard" + f"/checkpoints-{time.strftime('%Y%m%d-%H%M%S')}" * (folder.command == "train")
        board = TensorBoardLogger(folder.logs, scalars, 0)
        yield Evaluator(replace(prepared, job=job), plan, pipeline, RunTables.read(folder.path), display, board)


def _concluded(evaluator: Evaluator, steps: list[int]) -> Result:
    """Of the evaluations just made, and not of any others in the folder."""
    tables, names = evaluator.tables, evaluator.prepared.job.evals
    rows = [row for row in tables.evals if row["step"] in steps and row["set"] in names]
    result = replace(tables, steps=tables.steps[: steps[-1]], evals=rows).result()
    evaluator.display.conclude(evaluation_summary(result))
    return result
