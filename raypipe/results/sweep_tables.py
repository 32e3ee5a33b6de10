"""A sweep's two tables: results.parquet with a row for each trial, and evals.parquet with all their evaluations.

A column has the same type whichever trials there are, so that the tables of different sweeps can be joined.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import pyarrow as pa
from pydantic import TypeAdapter

from raypipe.config import json_settings
from raypipe.config.keys import KEYS, default_settings
from raypipe.config.schema import OPTION_CLASSES
from raypipe.io.locks import cache_lock
from raypipe.io.storage import Location
from raypipe.results.run_folder import SHARED_KEY, RunFolder, config_of_record, is_run_folder
from raypipe.results.tables import RunTables, TableRow, read_table, write_table

RESULTS_FILE = "results.parquet"
_EVALS_FILE = "evals.parquet"

TrialStatus = Literal["done", "failed", "stopped", "skipped"]
TRIAL_STATUSES: tuple[TrialStatus, ...] = ("done", "stopped", "failed", "skipped")

MAIN_SETTINGS = ("alg", "batch", "agg", "seed")
"""The settings that lead both tables, whether or not they are swept."""

_BOOKKEEPING_TYPES = {
    "trial": pa.string(),
    "status": pa.string(),
    "error": pa.string(),
    "set": pa.string(),
    "folder": pa.string(),
    "shared": pa.bool_(),
    "steps_done": pa.int64(),
    "best_step": pa.int64(),
    "step": pa.int64(),
    "epoch": pa.int64(),
}
"""The columns that are neither settings nor metrics."""
_ARROW_TYPES_BY_JSON_TYPE = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}


class TrialRows(NamedTuple):
    """What one trial adds to a sweep's tables."""

    result: TableRow
    """Its row of results.parquet: its status, its final metrics and its settings."""
    evals: list[TableRow]
    """Its evaluations, as its own evals.parquet has them."""


@dataclass(frozen=True)
class SweepTables:
    """Reads and updates the tables in a sweep's folder."""

    folder: Location

    def read_results(self) -> list[TableRow]:
        """Return the row of each trial that has ended."""
        return self._read_rows(RESULTS_FILE)

    def read_evals(self) -> list[TableRow]:
        """Return the evaluations of all those trials."""
        return self._read_rows(_EVALS_FILE)

    def record_trials(self, trials: Sequence[TrialRows], swept: Iterable[str]) -> None:
        """Store these trials in place of their earlier rows. Evaluations get a column for each `swept` setting.

        All callers must be on one node, since the lock that orders them is in that node's cache.
        """
        shared_columns = ("trial", *MAIN_SETTINGS, *swept)
        self.folder.mkdir(parents=True, exist_ok=True)
        with cache_lock("sweep tables", str(self.folder)):
            results = {row["trial"]: row for row in self.read_results()}
            replaced_names = {result["trial"] for result, _ in trials}
            evals = [row for row in self.read_evals() if row["trial"] not in replaced_names]
            for result, trial_evals in trials:
                results[result["trial"]] = result
                evals += [row | {"trial": result["trial"]} for row in trial_evals]

            write_table(make_evals_table(_join_settings(evals, results, shared_columns)), self.folder / _EVALS_FILE)
            # This comes last, because it says which trials have ended.
            write_table(make_results_table(list(results.values())), self.folder / RESULTS_FILE)

    def _read_rows(self, file_name: str) -> list[TableRow]:
        path = self.folder / file_name
        if not path.is_file():
            return []
        return read_table(path).to_pylist()


def _join_settings(evals: list[TableRow], results: dict[str, TableRow], columns: Sequence[str]) -> list[TableRow]:
    """Return the evaluations with `columns` copied from their trial's result. One whose trial has none is dropped."""
    joined = []
    for row in evals:
        result = results.get(row["trial"])
        if result is not None:
            joined.append(row | {column: result[column] for column in columns if column in result})
    return joined


def make_trial_rows(
    name: str,
    folder: Location,
    settings: Mapping[str, Any],
    status: TrialStatus | None = None,
    error: str | None = None,
) -> TrialRows:
    """Return the rows of the trial whose run is in `folder`.

    If the run has started, the settings that it recorded replace `settings`, and its record gives a missing `status`.
    """
    tables = RunTables(folder)
    is_shared = False
    if status != "skipped" and is_run_folder(folder):
        record = RunFolder.read_record(folder)
        tables = RunFolder.read_tables(folder, names=("steps", "evals"))
        settings = json_settings(config_of_record(record))
        is_shared = record.get(SHARED_KEY, False)
        if status is None:
            status = _infer_status(record, tables)

    result: TableRow = {"trial": name, "status": status, "error": error, "steps_done": tables.position["step"]}
    result["shared"] = is_shared
    if status in ("done", "stopped"):
        result.update(tables.metrics)
    result.update(_settings_to_cells(settings))
    return TrialRows(result, tables.evals)


def _infer_status(record: dict[str, Any], tables: RunTables) -> TrialStatus:
    if record["finished"] == record["steps"]:
        return "done"
    if record["command"] == "eval" and tables.evals:
        return "done"
    return "stopped"


def find_changed_settings(result: TableRow, settings: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that are set in `settings` and have another value in a trial's row."""
    changed_keys = []
    for key in keys:
        cell = _to_cell(settings.get(key), get_setting_types()[key])
        if cell is not None and cell != result[key]:
            changed_keys.append(key)
    return changed_keys


def make_results_table(rows: list[TableRow]) -> pa.Table:
    """Return trials' rows as an Arrow table with the columns of results.parquet."""
    rows = [row | {"shared": bool(row.get("shared"))} for row in rows]  # a stored table may lack the column
    return _make_table(rows, ("trial", "status", "error", *MAIN_SETTINGS, "total_time", "loss", "eval_loss"))


def make_evals_table(rows: list[TableRow]) -> pa.Table:
    """Return evaluations as an Arrow table with the columns of a sweep's evals.parquet."""
    return _make_table(rows, ("trial", *MAIN_SETTINGS, "step", "epoch", "set", "total_time", "eval_loss"))


def _make_table(rows: list[TableRow], leading_columns: Iterable[str]) -> pa.Table:
    """Return a table with the leading columns first, then the other metrics, and then the other settings."""
    row_columns = dict.fromkeys(column for row in rows for column in row)
    columns = dict.fromkeys([*leading_columns, *select_metric_columns(row_columns), *row_columns])
    types = get_setting_types() | _BOOKKEEPING_TYPES
    schema = pa.schema([(column, types.get(column, pa.float64())) for column in columns])
    return pa.Table.from_pylist(rows, schema)


def select_metric_columns(columns: Iterable[str]) -> list[str]:
    """Return those of `columns` that hold metrics."""
    return [column for column in columns if column not in get_setting_types() and column not in _BOOKKEEPING_TYPES]


@cache
def get_setting_types() -> dict[str, pa.DataType]:
    """Return the Arrow type of each setting's column, by dotted key."""
    fields = dict(KEYS)
    for section in OPTION_CLASSES:
        for name, field in section.model_fields.items():
            fields[f"{section.key}.{name}"] = field
    return {key: _choose_arrow_type(field.annotation) for key, field in fields.items()}


def _choose_arrow_type(annotation: Any) -> pa.DataType:
    """Return the column type for a setting. One that may be a list, a mapping or of several types is stored as text."""
    schema = TypeAdapter[Any](annotation or Any).json_schema(mode="serialization")
    json_types = {option.get("type") for option in schema.get("anyOf", [schema])} - {"null"}
    if len(json_types) != 1:
        return pa.string()
    return _ARROW_TYPES_BY_JSON_TYPE.get(json_types.pop(), pa.string())


def _settings_to_cells(settings: Mapping[str, Any]) -> TableRow:
    """Return a cell for every setting, with the defaults for those that `settings` lacks."""
    values = {**default_settings(), **settings}
    for section in OPTION_CLASSES:
        options = values[section.key]
        if isinstance(options, dict):
            for name, value in options.items():
                values[f"{section.key}.{name}"] = value
    return {key: _to_cell(values.get(key), column_type) for key, column_type in get_setting_types().items()}


def _to_cell(value: Any, column_type: pa.DataType) -> Any:
    """Convert a setting to its column's type. A skipped trial may have one of the wrong type, which gives None."""
    if value is None:
        return None
    if column_type == pa.string():
        text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
        return text.encode(errors="replace").decode()
    if column_type == pa.bool_():
        return value if isinstance(value, bool) else None

    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if column_type == pa.float64():
        return number
    fits_int64 = math.isfinite(number) and number.is_integer() and abs(number) < 2**63
    if not fits_int64:
        return None
    if isinstance(value, int):
        return int(value)  # The float may have rounded it.
    return int(number)
