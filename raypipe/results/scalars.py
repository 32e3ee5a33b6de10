"""The rows of a run's tables as the named numbers that trackers plot."""

import math
from collections import defaultdict
from collections.abc import Mapping

from raypipe.results.tables import SPEED_COLUMNS, RunTables, TableRow, extract_metrics

Scalars = dict[str, float]

_PREFERENCE_COLUMNS = ("margin", "chosen_reward", "rejected_reward", "kl")
_STEP_COLUMNS = ("loss", "acc", *_PREFERENCE_COLUMNS, "lr", "grad_norm", "seconds", *SPEED_COLUMNS)
_STAGE_COLUMNS = ("grad_norm", "gap", "idle", "peak_memory")


def describe_step(step_row: TableRow, stage_rows: list[TableRow]) -> Scalars:
    """Return a step's row of the `steps` table, and the first replica's rows of the `stages` table."""
    scalars = {f"train/{column}": step_row.get(column) for column in _STEP_COLUMNS}
    for stage_row in stage_rows:
        if stage_row["replica"] == 0:
            for column in _STAGE_COLUMNS:
                scalars[f"{column}/stage_{stage_row['stage']}"] = stage_row[column]
    return _keep_finite(scalars)


def describe_evaluation(row: TableRow) -> Scalars:
    """Return a row of the `evals` table, under the name of its evaluation set."""
    return _keep_finite({f"{row['set']}/{metric}": value for metric, value in extract_metrics(row).items()})


def describe_best(tables: RunTables) -> Scalars:
    """Return the number and the scores of the step that `best` has chosen."""
    assert tables.best_step is not None
    scores = tables.evaluations_by_step()[tables.best_step] | {"step": tables.best_step}
    return _keep_finite({f"best/{metric}": value for metric, value in scores.items()})


def describe_history(tables: RunTables) -> list[tuple[int, Scalars]]:
    """Return every step that the tables have, in order, with its scalars."""
    stage_rows = defaultdict(list)
    for row in tables.stages:
        stage_rows[row["step"]].append(row)
    history = [(row["step"], describe_step(row, stage_rows[row["step"]])) for row in tables.steps]
    history += [(row["step"], describe_evaluation(row)) for row in tables.evals]
    return sorted(history, key=lambda entry: entry[0])


def _keep_finite(scalars: Mapping[str, float | None]) -> Scalars:
    return {name: value for name, value in scalars.items() if value is not None and math.isfinite(value)}
