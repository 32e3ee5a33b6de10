"""Loading the results of any number of runs and sweeps into one table."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

from raypipe.errors import ConfigError
from raypipe.io.ray_job_paths import locate_output
from raypipe.io.storage import Location, LocationName, is_location_name
from raypipe.results.run_folder import is_run_folder
from raypipe.results.sweep_tables import (
    MAIN_SETTINGS,
    RESULTS_FILE,
    SweepTables,
    make_evals_table,
    make_results_table,
    make_trial_rows,
)
from raypipe.results.tables import TableRow

if TYPE_CHECKING:
    import pandas as pd

_MAX_SEARCH_DEPTH = 3
"""How many levels below a named folder are searched for runs and sweeps."""


class LoadedTrial(NamedTuple):
    """A trial of a sweep, or a single run, as its files describe it."""

    result: TableRow
    """Its row, as results.parquet has it."""
    evals: list[TableRow]
    """Its evaluations."""
    folder: Location
    """Its run folder."""


def load_results(*folders: LocationName | Iterable[LocationName]) -> "pd.DataFrame":
    """Return a row for each trial or run in these folders, or in folders below them, as results.parquet has it.

    One more column, `folder`, says where each run folder is now.
    """
    trials = load_trials(locate_folders(folders))
    return make_results_table([trial.result for trial in trials]).to_pandas()


def load_evals(*folders: LocationName | Iterable[LocationName]) -> "pd.DataFrame":
    """Return a row for each evaluation of the trials and runs that `load_results` finds. They join on `folder`."""
    evals = []
    for trial in load_trials(locate_folders(folders)):
        evals += trial.evals
    return make_evals_table(evals).to_pandas()


def locate_folders(arguments: Iterable[LocationName | Iterable[LocationName]]) -> list[Location]:
    """Return the folders that a user named, singly or in lists. A sweep's results.parquet stands for its folder."""
    names: list[LocationName] = []
    for argument in arguments:
        if is_location_name(argument):
            names.append(argument)
        else:
            names.extend(cast(Iterable[LocationName], argument))
    if not names:
        raise ConfigError("No folder was named. Name the out of a run or a sweep.")

    folders = []
    for name in names:
        location = locate_output(name)
        folders.append(location.parent if location.name == RESULTS_FILE else location)
    return folders


def load_trials(folders: list[Location]) -> list[LoadedTrial]:
    """Return the trials and runs in or below `folders`, each once, with the `folder` column in all their rows."""
    trials_by_folder = {}
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(f"There is no folder {folder}. Name the out of a run or a sweep.")
        trials = list(_find_trials(folder, _MAX_SEARCH_DEPTH))
        if not trials:
            raise ConfigError(f"{folder} holds no run, and no sweep with a trial that has ended. Name another folder.")
        for trial in trials:
            trials_by_folder[str(trial.folder)] = _add_join_columns(trial)
    return list(trials_by_folder.values())


def _add_join_columns(trial: LoadedTrial) -> LoadedTrial:
    """Add `folder` to the trial's row, and copy it to the evaluations with the trial's name and main settings."""
    result = trial.result | {"folder": str(trial.folder)}
    shared_cells = {column: result.get(column) for column in ("trial", "folder", *MAIN_SETTINGS)}
    return LoadedTrial(result, [row | shared_cells for row in trial.evals], trial.folder)


def _find_trials(folder: Location, depth: int) -> Iterator[LoadedTrial]:
    """Yield the trials of the sweep or the run in `folder`, or else of those up to `depth` levels below it."""
    if (folder / RESULTS_FILE).is_file():
        yield from _read_sweep(folder)
    elif is_run_folder(folder):
        rows = make_trial_rows(folder.name, folder, settings={})
        yield LoadedTrial(rows.result, rows.evals, folder)
    elif depth > 0:
        subfolders = [child for child in folder.iterdir() if child.is_dir()]
        for subfolder in sorted(subfolders, key=str):
            yield from _find_trials(subfolder, depth - 1)


def _read_sweep(folder: Location) -> Iterator[LoadedTrial]:
    tables = SweepTables(folder)
    evals_by_trial: dict[str, list[TableRow]] = {}
    for row in tables.read_evals():
        evals_by_trial.setdefault(row["trial"], []).append(row)
    for result in tables.read_results():
        if "trial" in result:  # A results.parquet without this column is some other program's.
            name = result["trial"]
            yield LoadedTrial(result, evals_by_trial.get(name, []), folder / name)
