"""The trials that a report is about, and how they fall into groups."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa

from raypipe.errors import ConfigError
from raypipe.io.storage import Location
from raypipe.messages import did_you_mean
from raypipe.results.loading import gather
from raypipe.results.metric_names import headline
from raypipe.results.tables import metrics_of, read_table
from raypipe.results.trial_rows import STATUSES, evals_table, metric_columns, results_table, setting_types

PLANNED = ("cuts", "placement", "schedule")
UNSHARED = ("trial", "folder", *PLANNED)
"""What a trial can't be expected to share with one of another algorithm."""
_WHOLE_NUMBERS = {"int64": pd.Int64Dtype()}


@dataclass
class Study:
    everything: pd.DataFrame
    trials: pd.DataFrame
    """Those that count."""
    evals: pd.DataFrame
    """Theirs, on the first set of each."""
    by: list[str]
    metrics: list[str]
    score: str
    folders: dict[str, Location]
    _tables: dict[tuple[str, ...], pd.DataFrame] = field(default_factory=dict)

    @staticmethod
    def of(places: list[Location], by: Sequence[str], metrics: Sequence[str], score: str | None) -> "Study":
        found = gather(places)
        everything = results_table([row for row, _, _ in found]).to_pandas(
            types_mapper=lambda each: _WHOLE_NUMBERS.get(str(each))
        )
        status = next((each for each in ("done", "stopped") if (everything["status"] == each).any()), None)
        if status is None:
            reason = next(iter(everything["error"].dropna()), "")
            raise ConfigError(f"No trial has results to report. The reason for the first: {reason}")
        trials = everything[everything["status"] == status].reset_index(drop=True)
        if (trained := trials["steps_done"] > 0).any():  # the others are evaluations, which would win every race
            trials = trials[trained].reset_index(drop=True)
        available = [each for each in metric_columns(trials.columns) if trials[each].notna().any()]
        _check("--by", by, [*setting_types(), "trial", "folder"], "Name a setting, as in --by alg,optimizer.lr.")
        for option, names in (("--metrics", metrics), ("--score", [score] if score else [])):
            _check(option, names, available, f"These trials have: {', '.join(available)}.")
        score = score or headline(available, trials["data.preset"].iloc[0])
        twins = _twins([own for _, own, _ in found if own])
        usual = [score, "total_time", *(each for each in available if each not in ("loss", *twins))]
        counted = set(trials["folder"])
        evals = [each for row, own, _ in found if row["folder"] in counted for each in _on_set_of(score, own)]
        folders = {row["folder"]: folder for row, _, folder in found}
        chosen = list(dict.fromkeys(metrics or usual))
        return Study(
            everything, trials, evals_table(evals).to_pandas(), list(dict.fromkeys(by)), chosen, score, folders
        )

    @property
    def groups(self) -> Any:
        return self.trials.groupby(self.by, dropna=False)

    @cached_property
    def varied(self) -> list[str]:
        """The settings that differ among the trials that ran, apart from the planner's choices."""
        ran = self.everything[self.everything["status"].isin(["done", "stopped"])]
        keys = [key for key in setting_types() if key in ran and key not in ("out", "recompute", *UNSHARED)]
        return [key for key in keys if ran[key].nunique(dropna=False) > 1]

    @property
    def left_out(self) -> str | None:
        counts = Counter(self.everything["status"]) - Counter(self.trials["status"])
        listed = ", ".join(
            f"{counts[each]} {'with no step' if each == self.trials['status'][0] else each}"
            for each in STATUSES
            if counts[each]
        )
        return f"{counts.total()} of {len(self.everything)} trials are left out: {listed}." if counts else None

    @property
    def has_curves(self) -> bool:
        """Whether the score is one that evaluations give."""
        return self.score != "total_time" and self.score in self.evals.columns and bool(len(self.evals))

    def table(self, trials: pd.DataFrame, name: str) -> pd.DataFrame:
        """steps.parquet or stages.parquet of those trials, with their `folder`. A trial that lacks it adds nothing."""
        if (key := (name, *trials["folder"])) not in self._tables:
            paths = {each: self.folders[each] / f"{name}.parquet" for each in trials["folder"]}
            parts = {each: read_table(path) for each, path in paths.items() if path.is_file()}
            named = [part.append_column("folder", pa.repeat(each, len(part))) for each, part in parts.items()]
            self._tables[key] = (
                pa.concat_tables(named, promote_options="default").to_pandas() if named else pd.DataFrame()
            )
        return self._tables[key]


def described(keys: Sequence[str], values: Sequence[Any]) -> str:
    return ", ".join(f"{key}={shown(value)}" for key, value in zip(keys, values, strict=True))


def shown(value: Any) -> str:
    """A setting as a user would type it."""
    if pd.isna(value):
        return "null"
    return (
        f"{value:.6g}"
        if isinstance(value, float)
        else str(value).lower()
        if str(value) in ("True", "False")
        else str(value)
    )


def _twins(evals: list[list[dict[str, Any]]]) -> list[str]:
    """The first set's metrics go by their plain names, and also by that set's."""
    if len({own[0]["set"] for own in evals}) != 1:
        return []
    return [f"{own[0]['set']}_{name}" for own in evals for name in metrics_of(own[0])]


def _on_set_of(score: str, evals: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A score such as `test_acc` is `acc` on the set `test`."""
    for name in {each["set"] for each in evals}:
        if score.startswith(f"{name}_") and score not in evals[0]:
            return [each | {score: each.get(score.removeprefix(f"{name}_"))} for each in evals if each["set"] == name]
    return [each for each in evals if each["set"] == evals[0]["set"]]


def _check(option: str, names: Sequence[str], known: Sequence[str], fix: str) -> None:
    for name in (each for each in names if each not in known):
        hint = did_you_mean(next((each for each in known if each.endswith(f".{name}")), name), known)
        raise ConfigError(f"{option} can't take {name}.{hint} {fix}")
