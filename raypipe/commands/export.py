"""`raypipe export`: writing a run's checkpoint as a Hugging Face folder, in this process and without Ray."""

from raypipe.checkpoint.export import Exporter
from raypipe.commands.stored_run import StoredRun
from raypipe.console.display import Display
from raypipe.io.storage import Location, is_local
from raypipe.trainer.preparation import Purpose, prepare


def export_step(
    run: StoredRun, step: int, destination: Location, display: Display, precision: str | None = None
) -> None:
    """Export the checkpoint of `step` to `destination`. A `precision` replaces the run's `export_precision`."""
    config = run.config_for_export()
    if precision is not None:
        config = config.with_changes(export_precision=precision)
    prepared = prepare(config, display, Purpose.LOAD_CHECKPOINTS)
    run.check_model(prepared.fingerprints)
    if is_local(destination):
        destination = destination.resolve()  # the folder is replaced by a rename, which would replace a link instead
    destination.parent.mkdir(parents=True, exist_ok=True)
    exporter = Exporter(prepared.workload, prepared.skeleton, prepared.processor, prepared.class_names)
    exporter.export_checkpoint(run.checkpoints.folder(step), destination, display)
    display.show_summary(f"Step {step} is in {destination}")
