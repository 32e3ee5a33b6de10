"""A sweep's two tables: results.parquet with a row for each trial, and evals.parquet with all their evaluations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from raypipe.io.cache import cache_lock
from raypipe.io.storage import Location
from raypipe.results.tables import TableRow, read_table, write_table
from raypipe.results.trial_rows import USUAL, evals_table, results_table

RESULTS_FILE = "results.parquet"
_EVALS = "evals.parquet"


@dataclass(frozen=True)
class SweepTables:
    folder: Location

    def results(self) -> list[TableRow]:
        return self._rows(RESULTS_FILE)

    def evals(self) -> list[TableRow]:
        return self._rows(_EVALS)

    def record(self, trials: Sequence[tuple[TableRow, list[TableRow]]], swept: Iterable[str]) -> None:
        """Each trial with its evaluations, in the place of what it had. All who call this are on one node."""
        names, keys = {row["trial"] for row, _ in trials}, ("trial", *USUAL, *swept)
        self.folder.mkdir(parents=True, exist_ok=True)
        with cache_lock("sweep tables", str(self.folder)):
            rows = {row["trial"]: row for row in (*self.results(), *(row for row, _ in trials))}
            evals = [each for each in self.evals() if each["trial"] not in names]
            evals += [each | {"trial": row["trial"]} for row, own in trials for each in own]
            evals = [each | _chosen(rows[each["trial"]], keys) for each in evals if each["trial"] in rows]
            write_table(evals_table(evals), self.folder / _EVALS)
            write_table(
                results_table(list(rows.values())), self.folder / RESULTS_FILE
            )  # last, as it says who has finished

    def _rows(self, name: str) -> list[TableRow]:
        return list(read_table(self.folder / name).to_pylist()) if (self.folder / name).is_file() else []


def _chosen(row: TableRow, keys: Iterable[str]) -> TableRow:
    return {key: row[key] for key in keys if key in row}
