"""A run inside Ray Train: the same loop and the same folder, with its metrics and checkpoints reported there."""

from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from raypipe.checkpoint.manager import SourceCheckpoint
from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import load_config
from raypipe.config.loading import ConfigSource
from raypipe.console.display import open_display
from raypipe.console.log_capture import LogCapture
from raypipe.errors import ConfigError
from raypipe.io.job_paths import output_location
from raypipe.io.storage import Location, cache_folder, copy_file, copy_tree, is_uri
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables
from raypipe.runtime.train_workers import RayTrainLauncher, work
from raypipe.trainer.preparation import prepare
from raypipe.trainer.python_objects import HubObjects
from raypipe.trainer.session import supervised
from raypipe.trainer.validation import validate_config


def take_part(config: ConfigSource) -> None:
    work(partial(_drive, config))


def _drive(source: ConfigSource, site: RayTrainLauncher) -> None:
    named, handed = HubObjects.out_of(source, {})
    config = load_config(named)
    if config.out and not is_uri(config.out) and not Path(config.out).expanduser().is_absolute():
        raise ConfigError(
            f"out={config.out} is relative, and Ray Train's workers run in a temporary folder. Make it absolute."
        )
    config = validate_config(config, handed=handed)
    site.decided(config)
    path = output_location(config.out) if config.out else site.storage / "raypipe"
    config = config.with_changes(out=str(path), retries=0)  # only Ray Train can replace its workers
    latest = site.checkpoint
    steps = CheckpointStore(latest / "checkpoints").complete_steps() if latest else []
    origin = SourceCheckpoint(latest, steps[-1]) if latest and steps else None
    with RunFolder(path) as folder, open_display(quiet=False) as display, LogCapture() as chatter:
        folder.check_settings(config)
        prepared = prepare(config, display, handed=handed)
        with closing(supervised(prepared, folder, display, chatter, lambda: nullcontext(site), origin)) as training:
            for pause in training:
                if pause.is_saved:
                    training.send(True)  # which waits for it
                _report(site, path, pause.tables, pause.is_saved)
        _report(site, path, RunTables.read(path), is_saved=True, folders=("model", "adapter"))


def _report(
    site: RayTrainLauncher, run: Location, tables: RunTables, is_saved: bool, folders: tuple[str, ...] = ()
) -> None:
    """Ray Train's checkpoint is a run folder with that one step."""
    step = len(tables.steps)
    metrics = tables.metrics | tables.position | {"out": str(run)}
    if not is_saved or step not in CheckpointStore(run / "checkpoints").complete_steps():
        return site.report(metrics, None)
    with TemporaryDirectory(dir=cache_folder("spools")) as scratch:
        SourceCheckpoint(run, step).copy_to(Path(scratch))
        for name in ("run.json", "config.yaml", "plan.json"):
            copy_file(run / name, Path(scratch, name))
        for name in (each for each in folders if (run / each).is_dir()):
            copy_tree(run / name, Path(scratch, name))
        site.report(metrics, Path(scratch))
