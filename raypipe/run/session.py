"""A command from start to end: prepare, get devices, plan, and train until done, restarting after a lost stage."""

from dataclasses import replace
from itertools import count

from raypipe.config import Config
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import ConfigError, RunError, StageLostError
from raypipe.models.module import load_exported
from raypipe.plan import Plan
from raypipe.planner.layout import given_layout
from raypipe.results.folder import RunFolder
from raypipe.results.result import Result
from raypipe.results.tables import Tables
from raypipe.run.chatter import Chatter
from raypipe.run.custom import prepared_objects
from raypipe.run.display import Display
from raypipe.run.loop import Loop
from raypipe.run.objects import Handed, Objects
from raypipe.run.planning import plan_on
from raypipe.run.preparation import Prepared, prepare
from raypipe.run.summaries import plan_line, result_summary
from raypipe.runtime.actors import actor_pipeline
from raypipe.runtime.cluster import Cluster, connect, stage_resources, with_devices


def run_training(
    config: Config, objects: Objects | Handed, folder: RunFolder, display: Display, chatter: Chatter
) -> Result:
    chatter.capture()
    if isinstance(objects, Handed):
        return _supervise(prepare(config, display, handed=objects), folder, display, chatter)
    with prepared_objects(config, objects, display) as prepared:
        result = _supervise(prepared, folder, display, chatter)
    load_exported(objects.model, folder.model)
    return result


def _supervise(prepared: Prepared, folder: RunFolder, display: Display, chatter: Chatter) -> Result:
    job, config = prepared.job, prepared.job.config
    folder.check_settings(job.config)
    folder.check_work(prepared.contents, job.steps)
    if folder.is_finished(job.steps):
        result = Tables.read(folder.path).result()
        display.conclude(f"This run had already finished.\n{result_summary(result)}")
        return result
    display.status("Starting Ray")
    with connect() as cluster:
        for restarts in count():
            job = _on_cluster(job, cluster, folder)
            display.status(f"Starting {job.config.workers} stage{'s' * (job.config.workers != 1)}")
            try:
                with actor_pipeline(job.config, stage_resources(job.config, cluster), display.say) as pipeline:
                    result = train_on(pipeline, replace(prepared, job=job), folder, display, chatter)
                break
            except StageLostError as error:
                if restarts == config.retries:
                    raise RunError(
                        f"{error} It has had its {restarts} retries; resume with out={folder.path}."
                    ) from None
                display.warn(f"{error} Restarting from the last checkpoint ({restarts + 1} of {config.retries}).")
    display.conclude(result_summary(result))
    return result


def train_on(pipeline: Pipeline, prepared: Prepared, folder: RunFolder, display: Display, chatter: Chatter) -> Result:
    """Plan, claim the folder and train, on stages that are up."""
    job, plan = plan_on(prepared.job, pipeline, display)
    display.say(plan_line(job, plan))
    is_new = folder.record is None
    if folder.record and folder.record["steps"] < job.steps and job.config.optimizer.schedule != "constant":
        display.warn(
            f"The run grows from {folder.record['steps']} to {job.steps} steps, so its learning rate jumps to the "
            f"longer {job.config.optimizer.schedule} schedule."
        )
    folder.start(job.config, plan, prepared.contents, job.steps, prepared.labels)
    folder.name_sets(replace(prepared, job=job).set_identities)
    load_stages(pipeline, job, plan, folder, is_new, display, chatter)
    display.say(f"Writing to out={folder.path}")
    return Loop(replace(prepared, job=job), plan, pipeline, folder, display).run()


def load_stages(
    pipeline: Pipeline, job: Job, plan: Plan, folder: RunFolder, is_new: bool, display: Display, chatter: Chatter
) -> None:
    """If that is refused, a folder that was just started is given up."""
    chatter.write_to(folder.logs / "driver.log")
    display.status("Loading the weights")
    try:
        pipeline.require([folder.logs])
        pipeline.load(job, plan, folder.logs)
    except ConfigError:
        if is_new:
            folder.abandon()
        raise


def _on_cluster(job: Job, cluster: Cluster, folder: RunFolder) -> Job:
    """Decide the devices. A resumed run keeps `agg`, and on as many stages as before the rest of its plan too."""
    config = job.config
    before = Config.model_validate(folder.record["config"]) if folder.record else None
    if before is not None:
        config = config.updated(agg=before.agg, device=before.device, precision=before.precision)
    config = with_devices(config, cluster)
    keys = ("stages", "replicas", "memory")
    same = before is not None and all(getattr(before, key) == getattr(config, key) for key in keys)
    if before is not None and same and config.cuts is None and config.segments == before.segments:
        recompute = before.recompute if config.recompute is None else config.recompute
        schedule = config.schedule or before.schedule
        config = config.updated(cuts=before.cuts, placement=before.placement, schedule=schedule, recompute=recompute)
    given_layout(config, job.graph, config.pipeline_stages)
    return replace(job, config=config)
