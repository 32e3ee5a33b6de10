"""`raypipe eval`: scoring a model as it is, or the checkpoints of a run, without training."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from raypipe.checkpoint.shards import load_stage_for_evaluation
from raypipe.commands.stored_run import StoredRun
from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.console.summaries import format_evaluation_summary
from raypipe.engine.job import Job, Workload
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import ConfigError, LinkSetupError
from raypipe.results.changes import describe_change
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import Result, RunTables
from raypipe.runtime.launcher import Launcher
from raypipe.schedules.plan import Plan
from raypipe.trainer.evaluation import Evaluator
from raypipe.trainer.planning import describe_plan_briefly, make_plan
from raypipe.trainer.preparation import PreparedRun, Purpose, prepare
from raypipe.trainer.python_objects import HubObjects
from raypipe.trainer.reference_pass import give_reference
from raypipe.trainer.reporting import Reporter
from raypipe.trainer.stages import fall_back_to_gloo, load_stages, open_launcher, start_stages, warn_of_new_weights


def evaluate_model(
    config: Config,
    objects: HubObjects,
    folder: RunFolder,
    display: Display,
    log_capture: LogCapture,
    launcher: Launcher | None = None,
) -> Result:
    """Score the pretrained `config.model`, and record the result in `folder` as step 0."""
    config = folder.keep_stored_choices(config)
    without_adapters = forward_only(config).with_changes(lora=None, freeze=["*"])
    prepared = prepare(without_adapters, display, Purpose.EVALUATE_MODEL, objects)
    folder.check_fingerprints(prepared.fingerprints)
    with _start_evaluator(prepared, config, folder, display, log_capture, launcher) as evaluator:
        warn_of_new_weights(evaluator.job, evaluator.pipeline, display, is_training=False)
        if evaluator.job.task.needs_reference:
            display.warn(
                f"With task={config.task}, a model that is scored alone is its own reference, so every reward is 0. "
                "To score it against the model that it began as, name its run folder: raypipe eval RUN."
            )
        for name in evaluator.job.evals:
            evaluator.evaluate(name, step=0, epoch=0, total_time=0.0)
    return _summarize(evaluator, [0])


def evaluate_checkpoints(
    run: StoredRun,
    steps: list[int],
    config: Config,
    folder: RunFolder,
    display: Display,
    log_capture: LogCapture,
    launcher: Launcher | None = None,
) -> Result:
    """Score the checkpoints of `steps`. `folder` is the run's own, or one that holds only evaluations."""
    prepared = prepare(forward_only(config), display, Purpose.LOAD_CHECKPOINTS)
    run_tables = RunTables.read(run.path)
    run.check_model(prepared.fingerprints)
    if config.data.eval_split and describe_change(run.record["contents"], {"data": prepared.fingerprints["data"]}):
        raise ConfigError(
            f"data.train has changed since {run.path} was trained, so the rows that it held out can't be found. "
            "Restore the data, or set data.eval to other rows."
        )
    with _start_evaluator(prepared, config, folder, display, log_capture, launcher) as evaluator:
        for step in steps:
            evaluator.pipeline.run_on_stages(partial(load_stage_for_evaluation, folder=run.checkpoints.folder(step)))
            tables = run_tables.up_to_step(step)
            for name in evaluator.job.evals:
                evaluator.evaluate(name, step, tables.position["epoch"], tables.total_time)
    return _summarize(evaluator, steps)


def forward_only(config: Config) -> Config:
    """Return the config to plan an evaluation with. Only forward passes run, so one plain schedule serves all."""
    batch = config.eval_batch or config.batch
    return config.with_changes(
        alg="ddp" if config.alg == "ddp" else "1f1b",
        schedule=None,
        recompute=False,
        steps=0,
        batch=batch,
        agg=None if config.agg is None else min(config.agg, batch),
        trace=0,
    )


@contextmanager
def _start_evaluator(
    prepared: PreparedRun,
    request: Config,
    folder: RunFolder,
    display: Display,
    log_capture: LogCapture,
    launcher: Launcher | None,
) -> Iterator[Evaluator]:
    """Start and load the stages, with every weight frozen. A new folder records `request` as its config."""
    workload = replace(prepared.workload, graph=prepared.workload.graph.with_frozen_weights())
    with open_launcher(launcher, display) as launcher, ExitStack() as stages:

        def start_and_load(workload: Workload) -> tuple[Job, Plan, Pipeline]:
            devices = launcher.choose_devices(workload.config)
            job, pipeline = stages.enter_context(start_stages(launcher, workload, devices, display))
            plan = make_plan(job, pipeline, display)
            display.info(describe_plan_briefly(job, plan))

            if folder.record is None:
                folder.start(request, plan, prepared.fingerprints, steps=0)
            recorded_names = folder.register_eval_sets(prepared.eval_set_fingerprints(job.config))
            job = replace(job, evals={recorded_names[name]: examples for name, examples in job.evals.items()})
            load_stages(pipeline, job, plan, folder, display, log_capture)
            return job, plan, pipeline

        try:
            job, plan, pipeline = start_and_load(workload)
        except LinkSetupError as error:
            stages.close()
            job, plan, pipeline = start_and_load(fall_back_to_gloo(error, workload, display))
        give_reference(job, plan, pipeline, prepared.fingerprints, folder, display)

        if set(request.report_to) - {"tensorboard"}:
            display.warn("Of report_to, an evaluation uses only tensorboard. The other trackers follow training runs.")
        events_folder = "tensorboard"
        if folder.command == "train":
            # TensorBoard takes an earlier step for a restart, so each scoring of checkpoints is a run of its own.
            events_folder += f"/checkpoints-{time.strftime('%Y%m%d-%H%M%S')}"
        tables = RunTables.read(folder.path)
        with closing(Reporter(job.config, folder.logs, events_folder, first_step=0)) as reporter:
            yield Evaluator(job, plan, pipeline, prepared.processor, tables, display, reporter)


def _summarize(evaluator: Evaluator, steps: list[int]) -> Result:
    """Show and return the evaluations just made, without any others that the folder holds."""
    tables = evaluator.tables
    rows = [row for row in tables.evals if row["step"] in steps and row["set"] in evaluator.job.evals]
    result = replace(tables.up_to_step(steps[-1]), evals=rows).to_result()
    evaluator.display.show_summary(format_evaluation_summary(result))
    return result
