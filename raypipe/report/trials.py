"""The trials that a report is about, and the groups that they fall into."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from raypipe.errors import ConfigError
from raypipe.io.storage import Location
from raypipe.messages import did_you_mean
from raypipe.report.swept_keys import find_swept_keys, read_settings_columns
from raypipe.results.loading import LoadedTrial, load_trials
from raypipe.results.metric_names import choose_primary_metric, is_higher_better
from raypipe.results.sweep_tables import (
    MAIN_SETTINGS,
    TRIAL_STATUSES,
    get_setting_types,
    make_evals_table,
    make_results_table,
    select_metric_columns,
)
from raypipe.results.tables import TableRow, extract_metrics, read_table

LAYOUT_KEYS = ("cuts", "placement", "schedule")
"""The settings that lay out the pipeline. The planner chooses them for each algorithm."""
PER_TRIAL_KEYS = ("trial", "folder", *LAYOUT_KEYS)
"""The columns in which a trial can't be expected to match a trial of another algorithm."""


@dataclass
class TrialSet:
    """The trials and runs in a report's folders, with the user's choice of grouping and metrics."""

    all_trials: pd.DataFrame
    """A row for every trial, whatever its status."""
    trials: pd.DataFrame
    """The rows of the trials that the report compares."""
    evals: pd.DataFrame
    """The evaluations of those trials, on the one evaluation set that `score` refers to."""
    group_keys: list[str]
    """The columns to group by."""
    metrics: list[str]
    """The metrics that the summary describes."""
    score: str
    """The metric that is ranked and plotted."""
    run_folders: dict[str, Location]
    """Each trial's run folder, by its value in the `folder` column."""
    _cached_tables: dict[tuple[str, ...], pd.DataFrame] = field(default_factory=dict)

    @staticmethod
    def load(
        folders: list[Location], group_keys: Sequence[str], metrics: Sequence[str], score: str | None
    ) -> "TrialSet":
        """Load the trials in `folders` and check the user's choices. Empty `metrics` or `score` get their defaults."""
        loaded = load_trials(folders)
        results = make_results_table([trial.result for trial in loaded])
        # By default, pandas turns a column of integers into floats if it has a null.
        all_trials = results.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
        trials = _select_comparable(all_trials)

        available = [metric for metric in select_metric_columns(trials.columns) if trials[metric].notna().any()]
        known_keys = [*get_setting_types(), "trial", "folder"]
        metric_fix = f"These trials have: {', '.join(available)}."
        _check_names("--by", group_keys, known_keys, "Name a setting, as in --by alg,optimizer.lr.")
        _check_names("--metrics", metrics, available, metric_fix)
        if score:
            _check_names("--score", [score], available, metric_fix)
        elif "best" in trials and trials["best"].nunique() == 1 and trials["best"].isin(available).all():
            score = str(trials["best"].iloc[0])
        else:
            score = choose_primary_metric(available, trials["data.preset"].iloc[0])
        if not metrics:
            hidden = {"loss", *_find_duplicate_metrics(loaded)}
            metrics = [score, "total_time"] + [metric for metric in available if metric not in hidden]

        compared_folders = set(trials["folder"])
        evals = []
        for trial in loaded:
            if trial.result["folder"] in compared_folders:
                evals += _select_evals_for_score(trial.evals, score)
        return TrialSet(
            all_trials=all_trials,
            trials=trials,
            evals=make_evals_table(evals).to_pandas(),
            group_keys=list(dict.fromkeys(group_keys)),
            metrics=list(dict.fromkeys(metrics)),
            score=score,
            run_folders={trial.result["folder"]: trial.folder for trial in loaded},
        )

    @property
    def groups(self) -> Any:
        """The compared trials as a pandas `GroupBy` on the group keys."""
        return self.trials.groupby(self.group_keys, dropna=False)

    @cached_property
    def varied_settings(self) -> list[str]:
        """The settings that differ among the trials that ran, apart from `out` and the planner's choices."""
        trials = self.all_trials[self.all_trials["status"].isin(["done", "stopped"])]
        ignored = ("out", "recompute", *PER_TRIAL_KEYS)
        keys = [key for key in get_setting_types() if key in trials and key not in ignored]
        return select_varied_columns(trials, keys)

    @cached_property
    def settings(self) -> pd.DataFrame:
        """The settings of the compared trials and of those that were stopped early, indexed as in `all_trials`."""
        trials = self.all_trials
        is_stopped = (trials["status"] == "stopped") & (trials["steps_done"].fillna(0) > 0)
        return read_settings_columns(trials[trials["folder"].isin(self.trials["folder"]) | is_stopped])

    @cached_property
    def swept_keys(self) -> list[str]:
        """The keys that were swept, other than `alg`, `batch`, `agg` and `seed`."""
        # A sweep gives its evaluations a column for each key under `sweep`.
        return find_swept_keys(self.settings, declared=self.evals.columns)

    @cached_property
    def varied_keys(self) -> list[str]:
        """`swept_keys`, and then those of `alg`, `batch`, `agg` and `seed` that vary."""
        return [*self.swept_keys, *select_varied_columns(self.settings, MAIN_SETTINGS)]

    @cached_property
    def best_trials(self) -> pd.DataFrame:
        """The rows of `all_trials` of the compared trials that tie for the best finite score, lowest loss first."""
        trials = self.all_trials[self.all_trials["folder"].isin(self.trials["folder"])]
        scores = trials[self.score].where(np.isfinite(trials[self.score]))
        best_score = scores.max() if is_higher_better(self.score) else scores.min()
        return trials[scores == best_score].sort_values(["eval_loss", "loss"], kind="stable")

    @property
    def best_trial(self) -> pd.Series | None:
        """The first of `best_trials`, or None if no trial has a finite score."""
        return None if self.best_trials.empty else self.best_trials.iloc[0]

    @property
    def has_score_curves(self) -> bool:
        """Whether the score comes from evaluations, so that it can be followed through training."""
        return self.score != "total_time" and self.score in self.evals.columns and len(self.evals) > 0

    def select_evals(self, trials: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `evals` that belong to `trials`."""
        return self.evals[self.evals["folder"].isin(trials["folder"])]

    def read_run_tables(self, trials: pd.DataFrame, name: str) -> pd.DataFrame:
        """Return the "steps" or the "stages" tables of `trials` as one, with a `folder` column.

        A trial that lacks the table adds no rows. If all do, the result has no columns either.
        """
        cache_key = (name, *trials["folder"])
        if cache_key not in self._cached_tables:
            self._cached_tables[cache_key] = self._concatenate_tables(trials, name)
        return self._cached_tables[cache_key]

    def _concatenate_tables(self, trials: pd.DataFrame, name: str) -> pd.DataFrame:
        tables = []
        for folder in trials["folder"]:
            path = self.run_folders[folder] / f"{name}.parquet"
            if path.is_file():
                table = read_table(path)
                tables.append(table.append_column("folder", pa.repeat(folder, len(table))))
        if not tables:
            return pd.DataFrame()
        return pa.concat_tables(tables, promote_options="default").to_pandas()

    def unfinished_warning(self) -> str | None:
        """Return a warning if the compared trials are unfinished ones."""
        if (self.trials["status"] == "done").any():
            return None
        return "No trial is done, so this reports those that are unfinished."

    def left_out_warning(self) -> str | None:
        """Return a warning that counts the trials that are not compared, if there are any."""
        left_out = Counter(self.all_trials["status"]) - Counter(self.trials["status"])
        if not left_out:
            return None
        compared_status = self.trials["status"].iloc[0]
        reasons = []
        for status in TRIAL_STATUSES:
            if left_out[status]:
                reason = "with no step" if status == compared_status else status
                reasons.append(f"{left_out[status]} {reason}")
        return f"{left_out.total()} of {len(self.all_trials)} trials are left out: {', '.join(reasons)}."


def _select_comparable(all_trials: pd.DataFrame) -> pd.DataFrame:
    """Return the trials that are done, or failing that the stopped ones."""
    trials = all_trials[all_trials["status"] == "done"]
    if trials.empty:
        trials = all_trials[all_trials["status"] == "stopped"]
    if trials.empty:
        reason = next(iter(all_trials["error"].dropna()), "")
        raise ConfigError(f"No trial has results to report. The reason for the first: {reason}")
    # A run without steps is an evaluation, which would win every comparison of time.
    has_trained = trials["steps_done"] > 0
    if has_trained.any():
        trials = trials[has_trained]
    return trials.reset_index(drop=True)


def _check_names(option: str, names: Sequence[str], known: Sequence[str], fix: str) -> None:
    """Refuse any of an option's `names` that is not `known`. For `lr`, the message suggests `optimizer.lr`."""
    for name in names:
        if name not in known:
            dotted_keys = [key for key in known if key.endswith(f".{name}")]
            hint = did_you_mean(dotted_keys[0] if dotted_keys else name, known)
            raise ConfigError(f"{option} can't take {name}.{hint} {fix}")


def _find_duplicate_metrics(trials: list[LoadedTrial]) -> list[str]:
    """Return names such as `dev_acc` that only repeat `acc`, because `dev` is every trial's first evaluation set."""
    first_evals = [trial.evals[0] for trial in trials if trial.evals]
    first_sets = {row["set"] for row in first_evals}
    if len(first_sets) != 1:
        return []
    duplicates = []
    for row in first_evals:
        duplicates += [f"{row['set']}_{metric}" for metric in extract_metrics(row)]
    return duplicates


def _select_evals_for_score(evals: list[TableRow], score: str) -> list[TableRow]:
    """Return one trial's evaluations on the set that `score` refers to.

    A score such as `test_acc` is `acc` on the set `test`, and gets a column of its own. Any other is on the first set.
    """
    if not evals:
        return []
    if score not in evals[0]:
        for set_name in dict.fromkeys(row["set"] for row in evals):
            if score.startswith(f"{set_name}_"):
                metric = score.removeprefix(f"{set_name}_")
                return [row | {score: row.get(metric)} for row in evals if row["set"] == set_name]
    return [row for row in evals if row["set"] == evals[0]["set"]]


def select_varied_columns(trials: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Return those of `columns` that have more than one value among `trials`. A null counts as a value."""
    return [column for column in columns if trials[column].nunique(dropna=False) > 1]


def format_settings(keys: Sequence[str], values: Sequence[Any]) -> str:
    """Return settings as text, such as "alg=gpipe, batch=16"."""
    return ", ".join(f"{key}={format_value(value)}" for key, value in zip(keys, values, strict=True))


def format_first_group(groups: pd.DataFrame) -> str:
    """Return the settings of the first row of a table that is indexed by group."""
    values = groups.index[0]
    if not isinstance(values, tuple):
        values = (values,)
    return format_settings(groups.index.names, values)


def format_value(value: Any) -> str:
    """Return a setting's value as a user would type it."""
    if pd.isna(value):
        return "null"
    if isinstance(value, float):
        return f"{value:.6g}"
    text = str(value)
    if text in ("True", "False"):
        return text.lower()
    return text
