"""A trial as one row. A column has the same type whichever trials there are, so that tables can be joined."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal

import pyarrow as pa
from pydantic import TypeAdapter

from raypipe.config import Config, LoraConfig, flatten
from raypipe.config.loading import KEYS, default_settings
from raypipe.config.schema import GenerateConfig
from raypipe.io.storage import Location
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import RunTables, TableRow

Status = Literal["done", "failed", "stopped", "skipped"]
STATUSES: tuple[Status, ...] = ("done", "stopped", "failed", "skipped")
USUAL = ("alg", "batch", "agg", "seed")

_FACTS = dict.fromkeys(("trial", "status", "error", "set", "folder"), pa.string())
_FACTS |= dict.fromkeys(("steps_done", "step", "epoch"), pa.int64())
_SCALARS = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_ALWAYS = ("total_time", "loss", "eval_loss")


@cache
def setting_types() -> dict[str, Any]:
    """By dotted key. A setting that may be a list, a mapping or of several kinds is text: JSON, unless a word."""
    options = {
        f"{kind.key}.{name}": each for kind in (LoraConfig, GenerateConfig) for name, each in kind.model_fields.items()
    }
    types = {}
    for key, field in (KEYS | options).items():
        schema = TypeAdapter[Any](field.annotation or Any).json_schema(mode="serialization")
        kinds = {each.get("type") for each in schema.get("anyOf", [schema])} - {"null"}
        types[key] = _SCALARS.get(kinds.pop(), pa.string()) if len(kinds) == 1 else pa.string()
    return types


def metric_columns(columns: Iterable[str]) -> list[str]:
    return [each for each in columns if each not in setting_types() and each not in _FACTS]


def trial_rows(
    name: str, folder: Location, settings: Mapping[str, Any], status: Status | None = None, error: str | None = None
) -> tuple[TableRow, list[TableRow]]:
    """Its row, and its evaluations. What `folder` has recorded overrides `settings`, and gives any missing status."""
    tables = RunTables(folder)
    if status != "skipped" and (folder / "run.json").is_file():
        record, tables = RunFolder.read_record(folder), RunTables.read(folder, names=("steps", "evals"))
        settings = flatten(Config.model_validate(record["config"]).model_dump(mode="json"))
        is_whole = record["finished"] == record["steps"] or (record["command"] == "eval" and bool(tables.evals))
        status = status or ("done" if is_whole else "stopped")
    metrics = tables.metrics if status in ("done", "stopped") else {}
    facts = {"trial": name, "status": status, "error": error, "steps_done": len(tables.steps)}
    return facts | metrics | _cells(settings), tables.evals


def differing(row: TableRow, settings: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Those of `keys` that `settings` fixes, and that `row` has another value of."""
    return [key for key in keys if _cell(settings.get(key), setting_types()[key]) not in (None, row[key])]


def as_table(rows: list[TableRow], leading: Iterable[str]) -> Any:
    """With the `leading` columns, then the metrics, and then the other settings."""
    present = dict.fromkeys(key for row in rows for key in row)
    types = setting_types() | _FACTS
    columns = dict.fromkeys([*leading, *metric_columns(present), *present])
    return pa.Table.from_pylist(rows, pa.schema([(each, types.get(each, pa.float64())) for each in columns]))


def results_table(rows: list[TableRow]) -> Any:
    return as_table(rows, ("trial", "status", "error", *USUAL, *_ALWAYS))


def evals_table(rows: list[TableRow]) -> Any:
    return as_table(rows, ("trial", *USUAL, "step", "epoch", "set", "total_time", "eval_loss"))


def _cells(settings: Mapping[str, Any]) -> TableRow:
    values = {**default_settings(), **settings}
    for key in ("lora", "generate"):
        values |= {f"{key}.{name}": each for name, each in values[key].items()} if isinstance(values[key], dict) else {}
    return {key: _cell(values.get(key), kind) for key, kind in setting_types().items()}


def _cell(value: Any, kind: Any) -> Any:
    """None for a value that was refused because it is not of this kind."""
    if value is None:
        return None
    if kind == pa.string():
        text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
        return text.encode(errors="replace").decode()
    if kind == pa.bool_():
        return value if isinstance(value, bool) else None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if kind == pa.float64():
        return number
    is_whole = math.isfinite(number) and number % 1 == 0 and abs(number) < 2**63
    return (int(value) if isinstance(value, int) else int(number)) if is_whole else None
