"""A command from start to end: prepare, get devices, plan, and train until done, restarting after a lost stage."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import count

from raypipe.checkpoint.manager import SourceCheckpoint
from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.console.summaries import plan_line, result_summary
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import ConfigError, RunError, StageLostError, StageMemoryError
from raypipe.models.plain_module import load_exported
from raypipe.planner.layout import check_layout
from raypipe.results.result import Result
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables
from raypipe.runtime.launcher import Launcher, cluster_launcher
from raypipe.schedules.plan import Plan
from raypipe.trainer.plain_module import prepared_objects
from raypipe.trainer.planning import plan_on
from raypipe.trainer.preparation import PreparedRun, prepare
from raypipe.trainer.python_objects import HubObjects, ModuleObjects
from raypipe.trainer.trainer import Loop, Training, to_the_end


def run_training(
    config: Config, objects: ModuleObjects | HubObjects, folder: RunFolder, display: Display, chatter: LogCapture
) -> Result:
    chatter.capture()
    if isinstance(objects, HubObjects):
        return to_the_end(supervised(prepare(config, display, handed=objects), folder, display, chatter))
    with prepared_objects(config, objects, display) as prepared:
        result = to_the_end(supervised(prepared, folder, display, chatter))
    load_exported(objects.model, folder.model)
    return result


def supervised(
    prepared: PreparedRun,
    folder: RunFolder,
    display: Display,
    chatter: LogCapture,
    open_site: Callable[[], AbstractContextManager[Launcher]] = cluster_launcher,
    origin: SourceCheckpoint | None = None,
) -> Training:
    job, retries = prepared.job, prepared.job.config.retries
    folder.check_settings(job.config)
    folder.check_contents(prepared.contents, job.steps)
    checkpoints = CheckpointStore(folder.path / "checkpoints")
    checkpoints.complete_steps()  # refuses a newer format before anything is written
    if folder.is_finished(job.steps):
        result = RunTables.read(folder.path).result()
        display.conclude(f"This run had already finished.\n{result_summary(result)}")
        return result
    if folder.record is not None:
        folder.lock.ensure_held()  # through any wait for nodes
    display.status("Starting Ray")
    with open_site() as site:
        short_at: list[int] | None = None
        for restarts in count():
            job = _at_site(job, site, folder)
            display.status(f"Starting {job.config.workers} stage{'s' * (job.config.workers != 1)}")
            try:
                with site.pipeline(job.config, display.say) as pipeline:
                    result = yield from training(pipeline, replace(prepared, job=job), folder, display, chatter, origin)
                break
            except StageLostError as error:
                is_short = isinstance(error, StageMemoryError)
                repeats = is_short and short_at == (short_at := checkpoints.complete_steps())
                if restarts == retries or repeats:
                    fix = " with recompute=true or more stages, or start in a new out with a higher agg" * is_short
                    tried = "That has happened twice in a row" if repeats else f"It has had its {restarts} retries"
                    raise RunError(f"{error} {tried}. Resume out={folder.path}{fix}.") from None
                display.warn(f"{error} Restarting from the last checkpoint ({restarts + 1} of {retries}).")
    display.conclude(result_summary(result))
    return result


def training(
    pipeline: Pipeline,
    prepared: PreparedRun,
    folder: RunFolder,
    display: Display,
    chatter: LogCapture,
    origin: SourceCheckpoint | None = None,
) -> Training:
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
    folder.register_eval_sets(replace(prepared, job=job).set_identities)
    load_stages(pipeline, job, plan, folder, is_new, display, chatter)
    display.say(f"Writing to out={folder.path}")
    return (yield from Loop(replace(prepared, job=job), plan, pipeline, folder, display, origin).run())


def load_stages(
    pipeline: Pipeline, job: Job, plan: Plan, folder: RunFolder, is_new: bool, display: Display, chatter: LogCapture
) -> None:
    """If that is refused, a folder that was just started is given up."""
    folder.lock.ensure_held()
    chatter.write_to(folder.logs.local_path("logs/driver.log"))
    display.status("Loading the weights")
    try:
        pipeline.check_visible(folder.path / "run.json")
        pipeline.load(job, plan, folder.path)
    except ConfigError:
        if is_new:
            folder.abandon()
        raise


def _at_site(job: Job, site: Launcher, folder: RunFolder) -> Job:
    """Decide the devices. A resumed run keeps `agg`, and on as many stages as before the rest of its plan too."""
    config = job.config
    before = Config.model_validate(folder.record["config"]) if folder.record else None
    if before is not None:
        config = config.with_changes(agg=before.agg, device=before.device, precision=before.precision)
    config = site.decided(config)
    keys = ("stages", "replicas", "memory")
    same = before is not None and all(getattr(before, key) == getattr(config, key) for key in keys)
    if before is not None and same and config.cuts is None and config.segments == before.segments:
        recompute = before.recompute if config.recompute is None else config.recompute
        schedule = config.schedule or before.schedule
        config = config.with_changes(
            cuts=before.cuts, placement=before.placement, schedule=schedule, recompute=recompute
        )
    check_layout(config, job.graph, config.pipeline_stages)
    return replace(job, config=config)
