"""Early stopping by ASHA, such that a resumed sweep stops the trials that an unbroken one would."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from raypipe.results.metric_names import is_higher_better
from raypipe.results.sweep_tables import SweepTables
from raypipe.results.tables import RunTables
from raypipe.sweep.space import SearchConfig
from raypipe.sweep.trials import Trial

_MAX_RUNGS = 12


class ResumableAsha(ASHAScheduler):
    """Tune's ASHA, counting evaluations, and told of those that the sweep's folder already holds."""

    def __init__(self, search: SearchConfig, tables: SweepTables, trials: list[Trial]) -> None:
        super().__init__(
            time_attr="evaluations",
            metric=search.metric,
            mode="max" if is_higher_better(search.metric) else "min",
            max_t=search.grace * search.reduction**_MAX_RUNGS,
            grace_period=search.grace,
            reduction_factor=search.reduction,
        )
        self._folder = tables.folder
        self._names = [trial.name for trial in trials]
        for row in tables.read_results():
            if row["status"] in ("done", "stopped"):
                self._add_with_history(SimpleNamespace(trial_id=row["trial"]), row["trial"])

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._add_with_history(trial, self._names[trial.config["trial"]])

    def _add_with_history(self, tune_trial: Any, name: str) -> None:
        """Add a trial and replay its stored evaluations. Otherwise its next ones would be entered at their rungs."""
        super().on_trial_add(None, tune_trial)
        stored = RunTables.read(self._folder / name, names=("evals",))
        evaluated_steps = sorted({row["step"] for row in stored.evals} - {0})
        for count, step in enumerate(evaluated_steps, start=1):
            self.on_trial_result(None, tune_trial, stored.up_to_step(step).metrics | {"evaluations": count})
