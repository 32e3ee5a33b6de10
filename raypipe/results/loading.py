"""Joining the results of runs and sweeps."""

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from raypipe.errors import ConfigError
from raypipe.io.job_paths import output_location
from raypipe.io.storage import Location, Remote
from raypipe.results.sweep_tables import RESULTS_FILE, SweepTables
from raypipe.results.tables import TableRow
from raypipe.results.trial_rows import USUAL, evals_table, results_table, trial_rows

if TYPE_CHECKING:
    import pandas as pd

Folder = str | os.PathLike[str] | Remote
_DEPTH = 3


def load_results(*folders: Folder | Iterable[Folder]) -> "pd.DataFrame":
    """A row for each trial or run in these folders, or in folders below them, as results.parquet has it.

    The further column `folder` says where each one's run folder is now.
    """
    return results_table([row for row, _, _ in gather(places_of(folders))]).to_pandas()


def load_evals(*folders: Folder | Iterable[Folder]) -> "pd.DataFrame":
    """A row for each evaluation of those trials and runs. It joins `load_results` on `folder`."""
    return evals_table([each for _, evals, _ in gather(places_of(folders)) for each in evals]).to_pandas()


def places_of(folders: Iterable[Folder | Iterable[Folder]]) -> list[Location]:
    lists = ([each] if isinstance(each, str | os.PathLike | Remote) else each for each in folders)
    if not (places := [output_location(each) for some in lists for each in some]):
        raise ConfigError("No folder was named. Name the out of a run or a sweep.")
    return [each.parent if each.name == RESULTS_FILE else each for each in places]


def gather(places: list[Location]) -> list[tuple[TableRow, list[TableRow], Location]]:
    """Each trial once: its row, its evaluations and its run folder."""
    found = {}
    for place in places:
        if not place.is_dir():
            raise ConfigError(f"There is no folder {place}. Name the out of a run or a sweep.")
        if not (trials := list(_trials(place, _DEPTH))):
            raise ConfigError(f"{place} holds no run, and no sweep with a trial that has ended. Name another folder.")
        for row, evals, folder in trials:
            row = row | {"folder": str(folder)}
            shared = {key: row.get(key) for key in ("trial", "folder", *USUAL)}
            found[str(folder)] = row, [each | shared for each in evals], folder
    return list(found.values())


def _trials(place: Location, depth: int) -> Iterator[tuple[TableRow, list[TableRow], Location]]:
    if (place / RESULTS_FILE).is_file():
        tables, evals = SweepTables(place), dict[str, list[TableRow]]()
        for each in tables.evals():
            evals.setdefault(each["trial"], []).append(each)
        yield from (
            (row, evals.get(row["trial"], []), place / row["trial"]) for row in tables.results() if "trial" in row
        )
    elif (place / "run.json").is_file():
        yield *trial_rows(place.name, place, {}), place
    elif depth:
        for child in sorted((each for each in place.iterdir() if each.is_dir()), key=str):
            yield from _trials(child, depth - 1)
