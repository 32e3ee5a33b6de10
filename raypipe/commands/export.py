"""`raypipe export`: writing a run's checkpoint as a Hugging Face folder, in this process and without Ray."""

from raypipe.checkpoint.export import Exporter
from raypipe.checkpoint.model_card import ModelCard
from raypipe.commands.stored_run import StoredRun
from raypipe.console.display import Display
from raypipe.errors import ConfigError
from raypipe.io.storage import Location, is_local
from raypipe.results.run_folder import RunFolder, config_of_record
from raypipe.results.tables import RunTables
from raypipe.trainer.preparation import Purpose, prepare


def export_step(
    run: StoredRun,
    step: int,
    destination: Location,
    display: Display,
    precision: str | None = None,
    merge: bool | None = None,
) -> None:
    """Export a checkpoint. `precision` and `merge` replace the run's `export_precision` and `lora.merge`."""
    config = run.config_for_export()
    if precision is not None:
        config = config.with_changes(export_precision=precision)
    if merge is not None:
        if config.lora is None:
            raise ConfigError(f"{run.path} was trained without lora, so it has no adapter. Leave lora.merge out.")
        config = config.with_changes(lora=config.lora.with_changes(merge=merge))
    try:
        tables = RunFolder.read_tables(run.path, ["evals"])
    except ConfigError as error:
        display.warn(f"The model card will have no scores. {error}")
        tables = RunTables(run.path)
    card = ModelCard(config_of_record(run.record), tables, step)
    prepared = prepare(config, display, Purpose.LOAD_CHECKPOINTS)
    run.check_model(prepared.fingerprints)
    if is_local(destination):
        destination = destination.resolve()  # the folder is replaced by a rename, which would replace a link instead
    destination.parent.mkdir(parents=True, exist_ok=True)
    exporter = Exporter(prepared.workload, prepared.skeleton, prepared.processor, prepared.class_names, card)
    exporter.export_checkpoint(run.checkpoints.folder(step), destination, display)
    display.show_summary(f"Step {step} is in {destination}")
