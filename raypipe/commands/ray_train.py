"""`raypipe.train_loop`: the same `Trainer` and run folder inside Ray Train, which gets the metrics and checkpoints."""

from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from raypipe.checkpoint.manager import SourceCheckpoint
from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config, load_config
from raypipe.config.loading import ConfigSource
from raypipe.console.display import open_display
from raypipe.console.log_capture import LogCapture
from raypipe.errors import ConfigError
from raypipe.io.ray_job_paths import locate_output
from raypipe.io.storage import Location, cache_folder, copy_file, copy_tree, is_uri
from raypipe.results.run_folder import RECORD_FILE, RunFolder
from raypipe.results.tables import RunTables
from raypipe.runtime.train_workers import RayTrainLauncher, serve_as_stage
from raypipe.trainer.loop import SAVE_NOW
from raypipe.trainer.python_objects import extract_objects
from raypipe.trainer.trainer import Trainer
from raypipe.trainer.validation import validate_config


def run_train_worker(config: ConfigSource) -> None:
    """Serve as one stage. The worker of rank 0 also runs the trainer, in a thread of its own."""
    serve_as_stage(partial(_run_trainer, config))


def _run_trainer(source: ConfigSource, launcher: RayTrainLauncher) -> None:
    settings, objects = extract_objects(source)
    config = load_config(settings)
    if config.out and not is_uri(config.out) and not Path(config.out).expanduser().is_absolute():
        raise ConfigError(
            f"out={config.out} is relative, and Ray Train's workers run in a temporary folder. Make it absolute."
        )
    config = validate_config(config, objects).with_changes(retries=0)  # only Ray Train can replace its workers
    devices = launcher.choose_devices(config)  # refuses a wrong number of workers before the data is prepared
    config = config.with_changes(transport=devices.transport)  # falling back to gloo would take new workers too
    path = locate_output(config.out) if config.out else launcher.storage / "raypipe"
    start_from = _latest_checkpoint(launcher)

    with RunFolder(path) as folder, open_display(quiet=False) as display, LogCapture() as log_capture:
        folder.check_settings(config)
        trainer = Trainer(
            config, folder, display, log_capture, objects=objects, launcher=launcher, start_from=start_from
        )
        with closing(trainer.run()) as run:
            for pause in run:
                if pause.is_saved:
                    run.send(SAVE_NOW)  # waits until the checkpoint is complete
                _report(launcher, config, path, pause.tables, pause.is_saved)
        _report(launcher, config, path, RunFolder.read_tables(path), is_saved=True, with_model=True)


def _latest_checkpoint(launcher: RayTrainLauncher) -> SourceCheckpoint | None:
    """Return the checkpoint from which Ray Train wants the run to go on, if it has one."""
    folder = launcher.checkpoint
    if folder is None:
        return None
    steps = CheckpointStore.of_run(folder).complete_steps()
    if not steps:
        return None
    return SourceCheckpoint(folder, steps[-1])


def _report(
    launcher: RayTrainLauncher,
    config: Config,
    run_folder: Location,
    tables: RunTables,
    is_saved: bool,
    with_model: bool = False,
) -> None:
    """Report the metrics to Ray Train, and if the step is saved, a copy of the run folder from which to go on."""
    step = tables.position["step"]
    metrics = tables.metrics | tables.position | {"out": str(run_folder)}
    if not is_saved or step not in CheckpointStore.of_run(run_folder).complete_steps():
        launcher.report(metrics, None)
        return
    with TemporaryDirectory(dir=cache_folder("uploads")) as scratch:
        copy = Path(scratch)
        SourceCheckpoint(run_folder, step).copy_to(copy, config)
        for name in (RECORD_FILE, "config.yaml", "plan.json"):
            copy_file(run_folder / name, copy / name)
        for name in ("model", "adapter"):
            if with_model and (run_folder / name).is_dir():
                copy_tree(run_folder / name, copy / name)
        launcher.report(metrics, copy)
