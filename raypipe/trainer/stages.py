"""Starting the stages and loading the model onto them, for training and for evaluation alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from raypipe.config import Devices
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.engine.job import Job, Workload
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.errors import ConfigError, LinkSetupError
from raypipe.messages import first_few, plural
from raypipe.planner.layout import check_layout
from raypipe.results.run_folder import RECORD_FILE, RunFolder
from raypipe.runtime.launcher import Launcher, open_cluster_launcher
from raypipe.schedules.plan import Plan


@contextmanager
def open_launcher(launcher: Launcher | None, display: Display) -> Iterator[Launcher]:
    """Yield `launcher`, or if it is None, one for the Ray cluster."""
    if launcher is not None:
        yield launcher
        return
    display.start_phase("Starting Ray")
    with open_cluster_launcher() as default_launcher:
        yield default_launcher


@contextmanager
def start_stages(
    launcher: Launcher, workload: Workload, devices: Devices, display: Display
) -> Iterator[tuple[Job, Pipeline]]:
    """Start a process for each stage, and send it the workload's files. Yield the job for them, and their pipeline."""
    check_layout(workload.config, workload.graph, devices.stages)  # before any wait for nodes
    display.start_phase(f"Starting {plural(devices.workers, 'stage')}")
    with launcher.start(workload.config, devices, display.info) as pipeline:
        yield send_workload(workload, devices, pipeline, display), pipeline


def send_workload(workload: Workload, devices: Devices, pipeline: Pipeline, display: Display) -> Job:
    """Send a workload's files to stages that have started, and return its job for them."""
    pipeline.send_files(workload.files_to_send, display.info)
    gpus_have_bf16 = all(device.has_bf16 for device in pipeline.devices)
    return workload.to_job(resolve(workload.config, devices, gpus_have_bf16))


def fall_back_to_gloo(error: LinkSetupError, workload: Workload, display: Display) -> Workload:
    """Return the workload with `transport=gloo`, for new stages. Raise `error` unless raypipe chose NCCL itself."""
    if error.transport != "nccl" or workload.config.transport is not None:
        raise error
    display.warn(f"{error.problem} The stages start again with transport=gloo, which is slower. {error.advice}")
    return replace(workload, config=workload.config.with_changes(transport="gloo"))


def load_stages(
    pipeline: Pipeline, job: Job, plan: Plan, folder: RunFolder, display: Display, log_capture: LogCapture
) -> None:
    """Have every stage load its weights. If the user's input is at fault, a folder that was just started is removed."""
    folder.lock.ensure_held()
    log_capture.write_to(folder.logs.local_path("logs/driver.log"))
    display.start_phase("Loading the weights")
    try:
        pipeline.check_visible(folder.path / RECORD_FILE)
        pipeline.load(job, plan, folder.path)
    except ConfigError:
        folder.abandon_if_new()
        raise


def warn_of_new_weights(job: Job, pipeline: Pipeline, display: Display, is_training: bool) -> None:
    """Warn if the pretrained model lacks some weights, which are then random."""
    new_weights: set[str] = set()
    for stage_names in pipeline.run_on_stages(Stage.newly_initialized_weights):
        new_weights.update(stage_names)
    if not new_weights:
        return

    names = sorted(new_weights)
    lack = f"The model's checkpoint lacks {first_few(names, 3)}."
    if not is_training:
        display.warn(f"{lack} They are random, so its results mean little.")
        return
    display.warn(f"{lack} They start from random values, as is usual for a new head.")
    frozen = [name for name in names if name in job.graph.weights and not job.graph.weights[name].trained]
    if frozen:
        fix = "Take its module out of freeze" if job.config.lora is None else "Add its module to lora.train"
        display.warn(f"{frozen[0]} is frozen, so it stays random, and is in no adapter. {fix}.")
