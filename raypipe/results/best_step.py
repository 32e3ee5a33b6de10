"""Finding a run's best step in its evaluations. Nothing else is stored, so `best` and `patience` survive a resume."""

import math

from raypipe.results.metric_names import is_higher_better
from raypipe.results.tables import RunTables


def rank_steps(tables: RunTables, metric: str | None) -> list[int]:
    """Return the evaluated steps from the best to the worst. Of equals the earlier is better, and NaN has no rank."""
    if metric is None:
        return []
    sign = -1 if is_higher_better(metric) else 1
    values = {step: metrics.get(metric, math.nan) for step, metrics in tables.evaluations_by_step().items()}
    return sorted(
        (step for step in values if not math.isnan(values[step])), key=lambda step: (sign * values[step], step)
    )


def find_best_step(tables: RunTables, metric: str | None) -> int | None:
    """Return the evaluated step with the best value of `metric`, if any has one."""
    return next(iter(rank_steps(tables, metric)), None)


def count_evaluations_since_best(tables: RunTables, metric: str | None) -> int:
    """Return how many steps have been evaluated after the best one."""
    best_step = find_best_step(tables, metric)
    return len({row["step"] for row in tables.evals if best_step is None or row["step"] > best_step})
