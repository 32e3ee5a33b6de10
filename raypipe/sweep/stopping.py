"""Early stopping that remembers: a resumed sweep stops trials as an unbroken one would."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from raypipe.results.metric_names import is_higher_better
from raypipe.results.sweep_tables import SweepTables
from raypipe.results.tables import RunTables
from raypipe.sweep.listing import Trial
from raypipe.sweep.space import Search

_RUNGS = 12


class Asha(ASHAScheduler):
    def __init__(self, search: Search, tables: SweepTables, trials: list[Trial]) -> None:
        super().__init__(
            time_attr="evaluations",
            metric=search.metric,
            mode="max" if is_higher_better(search.metric) else "min",
            max_t=search.grace * search.reduction**_RUNGS,
            grace_period=search.grace,
            reduction_factor=search.reduction,
        )
        self._folder, self._names = tables.folder, [each.name for each in trials]
        for name in (row["trial"] for row in tables.results() if row["status"] in ("done", "stopped")):
            self._add(SimpleNamespace(trial_id=name), name)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._add(trial, self._names[trial.config["trial"]])

    def _add(self, trial: Any, name: str) -> None:
        """With the evaluations that its folder has. Or its next ones would be entered at the rungs of those."""
        super().on_trial_add(None, trial)
        past = RunTables.read(self._folder / name, names=("evals",))
        for count, step in enumerate(sorted({row["step"] for row in past.evals} - {0}), start=1):
            self.on_trial_result(None, trial, past.up_to(step).metrics | {"evaluations": count})
