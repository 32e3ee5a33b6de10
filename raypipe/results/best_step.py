"""Finding a run's best step in its evaluations. Nothing else is stored, so `best` and `patience` survive a resume."""

import math
from collections.abc import Container
from dataclasses import replace

from raypipe.config import Config
from raypipe.results.metric_names import is_higher_better
from raypipe.results.tables import RunTables


def list_own_evaluations(tables: RunTables, config: Config) -> dict[int, dict[str, float]]:
    """Return the metrics by step, without those that `raypipe eval RUN` has added for other data or settings."""
    names = config.data.evaluation_names
    rows = sorted(
        (row for row in tables.evals if row["set"] in names), key=lambda row: (row["step"], names.index(row["set"]))
    )
    return replace(tables, evals=rows).evaluations_by_step()


def rank_steps(tables: RunTables, config: Config) -> list[int]:
    """Return the evaluated steps from the best to the worst. Of equals the earlier is better, and NaN has no rank."""
    metric = config.best_metric
    if metric is None:
        return []
    sign = -1 if is_higher_better(metric) else 1
    values = {step: metrics.get(metric, math.nan) for step, metrics in list_own_evaluations(tables, config).items()}
    return sorted(
        (step for step in values if not math.isnan(values[step])), key=lambda step: (sign * values[step], step)
    )


def find_best_step(tables: RunTables, config: Config, among: Container[int]) -> int | None:
    """Return the best of the steps `among`, if any of them has a value."""
    return next((step for step in rank_steps(tables, config) if step in among), None)


def count_evaluations_since_best(tables: RunTables, config: Config) -> int:
    """Return how many steps have been evaluated after the best one."""
    best_step = next(iter(rank_steps(tables, config)), -1)
    return sum(step > best_step for step in list_own_evaluations(tables, config))
