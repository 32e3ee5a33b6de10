"""The Parquet tables of a run."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.errors import ConfigError
from raypipe.io.atomic import atomic_write
from raypipe.io.storage import Location
from raypipe.messages import first_line
from raypipe.results.result import Result

TABLES_FORMAT = 1
_FORMAT_KEY = b"raypipe.format"
TableRow = dict[str, Any]
ACTIVITIES = ("forward", "backward", "update")

# Any other column is a float64 too: tasks add their metrics to the evaluations.
_TYPES = dict.fromkeys(("step", "epoch", "stage", "replica", "tokens", "labels", "peak_memory"), pa.int64())
_TYPES["set"] = pa.string()
_COLUMNS = {
    "steps": ("step", "epoch", "loss", "lr", "grad_norm", "tokens", "labels", "seconds", "loss_scale"),
    "stages": ("step", "stage", "grad_norm", "gap", "idle", "peak_memory", "replica", "staleness", *ACTIVITIES),
    "evals": ("step", "epoch", "total_time", "set", "eval_loss"),
}


class Span(NamedTuple):
    """One instruction, for the trace."""

    op: str
    segment: int | None
    micro: int | None
    start: float
    """Seconds since 1970."""
    seconds: float


class StageReport(NamedTuple):
    """One worker's account of one step."""

    step: int
    worker: int
    loss: float
    """The sum over the step's labels; zero on a stage that computes no loss."""
    norm: float
    """Of the gradients that this stage counts."""
    loss_scale: float
    gap: float | None
    staleness: float
    elapsed: float
    """Seconds from the start of the stretch to the end of this step."""
    idle: float
    shares: dict[str, float]
    """The rest of the step, by activity."""
    peak_memory: int
    spans: list[Span]
    correct: int
    """The labels that this worker saw guessed, in a task that counts them."""


def write_table(table: Any, path: Location) -> None:
    with atomic_write(path) as scratch:
        pq.write_table(table.replace_schema_metadata({_FORMAT_KEY: str(TABLES_FORMAT)}), scratch)


def read_table(path: Location) -> Any:
    content = path.read_bytes()
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is damaged: {first_line(error)}. Restore it, or move it away.") from None
    version = (table.schema.metadata or {}).get(_FORMAT_KEY, b"0")
    if not version.isdigit() or int(version) > TABLES_FORMAT:
        raise ConfigError(f"{path} was written by a newer raypipe. Upgrade raypipe to read it.")
    return table


def metrics_of(evaluation: TableRow) -> dict[str, float]:
    position = ("step", "epoch", "total_time", "set")
    return {key: value for key, value in evaluation.items() if key not in position and value is not None}


@dataclass
class RunTables:
    folder: Location
    steps: list[TableRow] = field(default_factory=list)
    stages: list[TableRow] = field(default_factory=list)
    evals: list[TableRow] = field(default_factory=list)

    @staticmethod
    def read(folder: Location, names: Iterable[str] = _COLUMNS) -> "RunTables":
        paths = {name: folder / f"{name}.parquet" for name in names}
        return RunTables(
            folder, **{name: read_table(path).to_pylist() for name, path in paths.items() if path.exists()}
        )

    def up_to(self, step: int) -> "RunTables":
        """With the rows of that step and of earlier ones."""
        return RunTables(
            self.folder, *([row for row in getattr(self, name) if row["step"] <= step] for name in _COLUMNS)
        )

    @property
    def total_time(self) -> float:
        return math.fsum(row["seconds"] for row in self.steps)

    @property
    def position(self) -> dict[str, int]:
        """How far the run has come."""
        return {"step": len(self.steps), "epoch": self.steps[-1]["epoch"] if self.steps else 0}

    def add_evaluation(self, row: TableRow) -> None:
        """In the place of any of the same step and set."""
        keys = [(each["step"], each["set"]) for each in self.evals]
        at = keys.index(key) if (key := (row["step"], row["set"])) in keys else len(keys)
        self.evals[at : at + 1] = [row]
        self.evals.sort(key=lambda each: each["step"])

    def write(self, names: Iterable[str] = _COLUMNS) -> None:
        for name in names:
            write_table(self._table(name), self.folder / f"{name}.parquet")

    @property
    def metrics(self) -> dict[str, float]:
        """As `Result.metrics` describes them."""
        last = [row for row in self.evals if row["step"] == self.evals[-1]["step"]]
        metrics = {key: value for row in last[:1] for key, value in metrics_of(row).items()}
        if len(last) > 1:
            metrics |= {f"{row['set']}_{key}": value for row in last for key, value in metrics_of(row).items()}
        losses = [row["loss"] for row in self.steps if row["labels"] and math.isfinite(row["loss"])]
        return metrics | {"total_time": self.total_time} | ({"loss": losses[-1]} if losses else {})

    def result(self) -> Result:
        return Result(self.folder, self.metrics, self._table("steps").to_pandas(), self._table("evals").to_pandas())

    def _table(self, name: str) -> Any:
        rows = getattr(self, name)
        columns = dict.fromkeys(
            [*_COLUMNS[name], *(key for row in (rows if name == "evals" else rows[-1:]) for key in row)]
        )
        fields = [(column, _TYPES.get(column, pa.float64())) for column in columns]
        return pa.Table.from_pylist(rows, pa.schema(fields))
