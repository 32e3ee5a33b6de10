"""A command from start to end: prepare, get devices, plan, and train until done, restarting after a lost stage."""

import os
from dataclasses import replace
from itertools import count
from pathlib import Path

from raypipe.config import Config
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import RunError, StageLostError
from raypipe.plan import Plan
from raypipe.planner.choose import choose_plan, shortage
from raypipe.planner.layout import given_layout
from raypipe.planner.search import excess
from raypipe.results.folder import RunFolder
from raypipe.results.result import Result
from raypipe.results.tables import Tables
from raypipe.run.chatter import Chatter
from raypipe.run.display import Display
from raypipe.run.loop import Loop
from raypipe.run.preparation import Prepared, prepare
from raypipe.run.summaries import plan_line, plan_table, result_summary
from raypipe.runtime.actors import actor_pipeline
from raypipe.runtime.cluster import Cluster, connect, stage_resources, with_devices


def run_training(config: Config, folder: RunFolder, display: Display, chatter: Chatter) -> Result:
    chatter.capture()
    prepared = prepare(config, display)
    job = prepared.job
    folder.check_settings(job.config)
    folder.check_work(prepared.data_name, job.steps)
    if folder.is_finished(job.steps):
        result = Tables.read(folder.path).result()
        display.conclude(f"This run had already finished.\n{result_summary(result)}")
        return result
    display.status("Starting Ray")
    with connect() as cluster:
        for restarts in count():
            job = _on_cluster(job, cluster, folder)
            display.status(f"Starting {job.config.stages} stage{'s' * (job.config.stages != 1)}")
            try:
                with actor_pipeline(job.config, stage_resources(job.config, cluster), display.say) as pipeline:
                    result = train_on(pipeline, replace(prepared, job=job), folder, display, chatter)
                break
            except StageLostError as error:
                if restarts == config.retries:
                    raise RunError(
                        f"{error} It has had its {restarts} retries; the same command resumes the run."
                    ) from None
                display.warn(f"{error} Restarting from the last checkpoint ({restarts + 1} of {config.retries}).")
    display.conclude(result_summary(result))
    return result


def train_on(pipeline: Pipeline, prepared: Prepared, folder: RunFolder, display: Display, chatter: Chatter) -> Result:
    """Plan, claim the folder and train, on stages that are up."""
    job, plan = _planned(prepared.job, pipeline, display)
    display.say(plan_line(job, plan))
    folder.start(job.config, plan, prepared.data_name, job.steps)
    chatter.write_to(folder.logs / "driver.log")
    return Loop(replace(prepared, job=job), plan, pipeline, folder, display).run()


def run_planning(config: Config, display: Display, chatter: Chatter) -> str:
    chatter.capture()
    job = prepare(config, display).job
    display.status("Starting Ray")
    with connect() as cluster:
        job = _on_cluster(job, cluster, None)
        with actor_pipeline(job.config, stage_resources(job.config, cluster), display.say) as pipeline:
            return plan_table(*_planned(job, pipeline, display))


def _planned(job: Job, pipeline: Pipeline, display: Display) -> tuple[Job, Plan]:
    """The plan, and the job with that plan's choices written into its config."""
    local_model = [Path(job.model.name)] if os.path.isdir(job.model.name) else []
    pipeline.require([rows.path for rows in (job.train, job.eval) if rows is not None] + local_model)
    display.status("Planning")
    plan = choose_plan(job, pipeline)
    if job.config.memory is None and excess(plan, pipeline.memory()):
        display.warn(shortage(plan, job.config, pipeline.memory()))
    config = job.config.updated(cuts=plan.cuts, placement=plan.placement, agg=plan.agg, schedule=plan.schedule)
    return replace(job, config=config), plan


def _on_cluster(job: Job, cluster: Cluster, folder: RunFolder | None) -> Job:
    """Decide the devices. A resumed run keeps `agg`, and on as many stages as before the rest of its plan too."""
    config = job.config
    before = Config.model_validate(folder.record["config"]) if folder and folder.record else None
    if before is not None:
        config = config.updated(agg=before.agg, device=before.device)
    config = with_devices(config, cluster)
    if before is not None and config.cuts is None and (before.stages, before.memory) == (config.stages, config.memory):
        config = config.updated(
            cuts=before.cuts, placement=before.placement, schedule=config.schedule or before.schedule
        )
    assert config.stages is not None
    given_layout(config, job.graph, config.stages)
    return replace(job, config=config)
