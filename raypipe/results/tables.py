"""A run's Parquet tables (steps, stages and evals), and the `Result` that is built from them."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.errors import ConfigError
from raypipe.io.atomic import atomic_write
from raypipe.io.storage import Location
from raypipe.messages import first_line, plural
from raypipe.results.stage_reports import ACTIVITIES

if TYPE_CHECKING:
    import pandas as pd

TABLES_FORMAT = 1
_FORMAT_KEY = b"raypipe.format"

TableRow = dict[str, Any]
"""A row of a table, by column name."""

_EVAL_KEY_COLUMNS = ("step", "epoch", "total_time", "set")
SPEED_COLUMNS = ("tokens_per_second", "mfu")
"""The columns of the steps' table that follow from `seconds`."""
_COLUMNS = {
    "steps": ("step", "epoch", "loss", "lr", "grad_norm", "tokens", "labels", "seconds", "loss_scale", *SPEED_COLUMNS),
    "stages": ("step", "stage", "grad_norm", "gap", "idle", "peak_memory", "replica", "staleness", *ACTIVITIES),
    "evals": (*_EVAL_KEY_COLUMNS, "eval_loss"),
}
"""The columns that each table always has. Tasks add their metrics after these."""
STEP_SECONDS_COLUMN = "step_seconds"
"""The column of the stages' table that repeats `seconds`, so that the time outlasts the loss of either table."""
TABLE_NAMES = tuple(_COLUMNS)
_COLUMN_TYPES = {
    "step": pa.int64(),
    "epoch": pa.int64(),
    "stage": pa.int64(),
    "replica": pa.int64(),
    "tokens": pa.int64(),
    "labels": pa.int64(),
    "peak_memory": pa.int64(),
    "set": pa.string(),
}
"""Every other column, such as a task's metric, is a float64."""


@dataclass(frozen=True)
class Result:
    """What `raypipe.train` and `raypipe.evaluate` return."""

    path: Location
    """The run folder. The trained model is in `path / "model"`.

    It is a `pathlib.Path`, unless `out` is a URI. Then it is a `upath.UPath`, which has the same methods.
    """
    metrics: dict[str, float]
    """The last evaluation's `eval_loss` and task metrics, the last finite training `loss`, and `total_time`.

    With several evaluation sets, those names hold the first set's metrics, and every set's are also there under a
    prefix, such as `test_acc`. With `best`, the evaluation is that of `best_step`, which is the step that was exported.
    """
    steps: "pd.DataFrame" = field(repr=False)
    """The content of steps.parquet: a row for each optimizer step."""
    evals: "pd.DataFrame" = field(repr=False)
    """The content of evals.parquet: a row for each evaluation and set."""


@dataclass
class RunTables:
    """A run's three tables, held in memory as lists of rows until `write` stores them."""

    folder: Location
    """The run folder."""
    steps: list[TableRow] = field(default_factory=list)
    """A row for each optimizer step."""
    stages: list[TableRow] = field(default_factory=list)
    """A row for each step and worker."""
    evals: list[TableRow] = field(default_factory=list)
    """A row for each evaluation and set, in the order of their steps."""
    best_step: int | None = None
    """The step that `best` has chosen, once the run has exported it."""

    @staticmethod
    def read(folder: Location, names: Collection[str] = TABLE_NAMES) -> "RunTables":
        """Read the tables with these names from `folder`. The others, and any that has no file, are empty.

        If steps are missing from their table, that of the stages is read as well, for their times.
        """
        rows_by_name = {}
        for name in names:
            path = folder / f"{name}.parquet"
            if path.exists():
                rows_by_name[name] = read_table(path).to_pylist()
        tables = RunTables(folder, **rows_by_name)
        lacks_steps = not tables.steps or len(tables.steps) < tables.steps[-1]["step"]
        if lacks_steps and "steps" in names and "stages" not in names:
            tables.stages = RunTables.read(folder, ["stages"]).stages
        return tables

    def write(self, names: Iterable[str] = TABLE_NAMES) -> None:
        """Write the tables with these names to the run folder."""
        for name in names:
            write_table(self._to_arrow(name), self.folder / f"{name}.parquet")

    def up_to_step(self, step: int) -> "RunTables":
        """Return a copy without the rows of the steps after `step`."""

        def drop_later(rows: list[TableRow]) -> list[TableRow]:
            return [row for row in rows if row["step"] <= step]

        return RunTables(
            self.folder, steps=drop_later(self.steps), stages=drop_later(self.stages), evals=drop_later(self.evals)
        )

    def add_evaluation(self, row: TableRow) -> None:
        """Add a row to `evals`, in place of an earlier one for the same step and set."""
        for index, earlier in enumerate(self.evals):
            if earlier["step"] == row["step"] and earlier["set"] == row["set"]:
                self.evals[index] = row
                break
        else:
            self.evals.append(row)
        self.evals.sort(key=lambda evaluation: evaluation["step"])

    @property
    def total_time(self) -> float:
        """The seconds spent in training steps so far.

        It goes on from the latest evaluation's, so that it never runs backwards, whichever rows have been lost.
        """
        known_time, known_step = max(((row["total_time"], row["step"]) for row in self.evals), default=(0.0, 0))
        seconds_by_step = {row["step"]: row.get(STEP_SECONDS_COLUMN) or 0.0 for row in self.stages}
        seconds_by_step |= {row["step"]: row["seconds"] for row in self.steps}
        return float(known_time) + math.fsum(seconds for step, seconds in seconds_by_step.items() if step > known_step)

    @property
    def position(self) -> dict[str, int]:
        """The `step` and the `epoch` that the run has reached."""
        step = max((rows[-1]["step"] for rows in (self.steps, self.stages) if rows), default=0)
        epoch = max((rows[-1]["epoch"] for rows in (self.steps, self.evals) if rows), default=0)
        return {"step": step, "epoch": epoch}

    def describe_gap(self, last_step: int) -> str | None:
        """Return a warning if any step up to `last_step` has no row in steps.parquet."""
        missing = set(range(1, last_step + 1)) - {row["step"] for row in self.steps}
        if not missing:
            return None
        text = f"{self.folder / 'steps.parquet'} has lost {plural(len(missing), 'row')}"
        text += f", from step {min(missing)} to step {max(missing)}."
        untimed = missing - {row["step"] for row in self.stages if row.get(STEP_SECONDS_COLUMN) is not None}
        last_evaluated = max((row["step"] for row in self.evals), default=0)
        if max(untimed, default=0) > last_evaluated:
            return f"{text} total_time leaves out those after step {max(last_evaluated, min(untimed) - 1)}."
        return f"{text} total_time goes on from what the other tables hold."

    @property
    def metrics(self) -> dict[str, float]:
        """The run's metrics, as `Result.metrics` describes them."""
        evaluations = self.evaluations_by_step()
        metrics = evaluations.get(max(evaluations, default=0) if self.best_step is None else self.best_step, {})
        if self.best_step is not None:
            metrics["best_step"] = self.best_step
        metrics["total_time"] = self.total_time
        for row in reversed(self.steps):
            if row["labels"] and math.isfinite(row["loss"]):
                metrics["loss"] = row["loss"]
                break
        return metrics

    def to_result(self) -> Result:
        """Return the `Result` of the run as far as these tables go."""
        return Result(
            path=self.folder,
            metrics=self.metrics,
            steps=self._to_arrow("steps").to_pandas(),
            evals=self._to_arrow("evals").to_pandas(),
        )

    def evaluations_by_step(self) -> dict[int, dict[str, float]]:
        """Return the metrics of each evaluated step on all of its sets, named as in `Result.metrics`."""
        by_step = {}
        for step, group in groupby(self.evals, key=lambda row: row["step"]):
            rows = list(group)
            metrics = extract_metrics(rows[0])
            if len(rows) > 1:
                for row in rows:
                    metrics |= {f"{row['set']}_{name}": value for name, value in extract_metrics(row).items()}
            by_step[step] = metrics
        return by_step

    def _to_arrow(self, name: str) -> pa.Table:
        rows = getattr(self, name)
        # Evaluation sets may differ in their metrics. In the other tables, the last row has every column.
        rows_with_all_columns = rows if name == "evals" else rows[-1:]
        columns = dict.fromkeys(_COLUMNS[name])
        for row in rows_with_all_columns:
            columns.update(dict.fromkeys(row))
        schema = pa.schema([(column, _COLUMN_TYPES.get(column, pa.float64())) for column in columns])
        return pa.Table.from_pylist(rows, schema)


def extract_metrics(evaluation: TableRow) -> dict[str, float]:
    """Return the metrics in a row of the `evals` table, without those that are null."""
    return {name: value for name, value in evaluation.items() if name not in _EVAL_KEY_COLUMNS and value is not None}


def write_table(table: pa.Table, path: Location) -> None:
    """Write a Parquet file atomically, with the format version in its metadata."""
    with atomic_write(path) as scratch:
        pq.write_table(table.replace_schema_metadata({_FORMAT_KEY: str(TABLES_FORMAT)}), scratch)


def read_table(path: Location) -> pa.Table:
    """Read a Parquet file. Raise a `ConfigError` if it is damaged, or if its format is newer than ours."""
    content = path.read_bytes()
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(
            f"{path} is damaged: {first_line(error)}. Restore it, or move it away to go on without its rows."
        ) from None
    metadata = table.schema.metadata or {}
    version = metadata.get(_FORMAT_KEY, b"0")
    if not version.isdigit() or int(version) > TABLES_FORMAT:
        raise ConfigError(f"{path} was written by a newer raypipe. Upgrade raypipe to read it.")
    return table
