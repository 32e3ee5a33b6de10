"""The score by the values of one swept key: which trials fall in which row, and the table of those rows."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from raypipe.messages import first_few
from raypipe.report.formats import ReportTable
from raypipe.report.trials import TrialSet, format_value
from raypipe.results.metric_names import is_higher_better
from raypipe.results.sweep_tables import get_setting_types

MAX_LISTED_NUMBERS = 12
"""A numeric key that has more values than this is described by ranges of them."""
_RANGE_COUNT = 8
_MAX_CATEGORIES = 20
_MAX_KEYS_IN_NOTE = 5


def get_file_stem(key: str) -> str:
    """Return the stem of the file names of a swept key's table and plot."""
    return f"sweep_{key.replace('.', '_')}"


def is_numeric_key(key: str) -> bool:
    """Return whether a setting is always a number or null."""
    return get_setting_types()[key] in (pa.int64(), pa.float64())


def list_values(column: pd.Series) -> list[Any]:
    """Return the distinct values of a setting in order, without null. Text is ordered by the numbers in it."""
    values = list(column.dropna().unique())
    if is_numeric_key(str(column.name)):
        return sorted(values)
    return sorted(values, key=_split_at_numbers)


def _split_at_numbers(value: Any) -> list[str | float]:
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", format_value(value))
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


@dataclass(frozen=True)
class KeyScores:
    """The final scores of the trials that ran, by their value of one key."""

    trial_set: TrialSet
    key: str

    @cached_property
    def values(self) -> list[Any]:
        """The key's distinct values in order, without null."""
        return list_values(self.trial_set.settings[self.key])

    @property
    def has_ranges(self) -> bool:
        """Whether each row stands for a range of values, as for a random search."""
        return is_numeric_key(self.key) and len(self.values) > MAX_LISTED_NUMBERS

    @cached_property
    def _values_by_row(self) -> list[list[Any]]:
        """The values that each row stands for. Null has the last row, if any trial has it."""
        if self.has_ranges:
            rows = [list(part) for part in np.array_split(np.array(self.values), _RANGE_COUNT)]
        else:
            rows = [[value] for value in self.values]
        if self.trial_set.settings[self.key].isna().any():
            rows.append([None])
        return rows

    @cached_property
    def trials(self) -> pd.DataFrame:
        """Each trial's name, `value` of the key, `row` of the table and `score`, and whether it was `stopped` early.

        A score that is not finite is NaN. The index is that of `TrialSet.settings`.
        """
        row_by_value: dict[Any, int] = {}
        for row, values in enumerate(self._values_by_row):
            row_by_value |= dict.fromkeys(values, row)
        ran = self.trial_set.all_trials.loc[self.trial_set.settings.index]
        column = self.trial_set.settings[self.key]
        scores = ran[self.trial_set.score].astype(float)
        return pd.DataFrame(
            {
                "trial": ran["trial"],
                "folder": ran["folder"],
                "value": column,
                "row": [row_by_value[None if pd.isna(value) else value] for value in column],
                "score": scores.where(np.isfinite(scores)),
                "stopped": ~ran["folder"].isin(self.trial_set.trials["folder"]),
            }
        )

    @cached_property
    def statistics(self) -> pd.DataFrame:
        """The statistics of each row that is shown, by its number. Of too many categories, the best are shown."""
        trials = self.trials
        ascending = not is_higher_better(self.trial_set.score)
        scored = trials[~trials["stopped"]].dropna(subset="score")
        by_row = scored.sort_values("score", ascending=ascending, kind="stable").groupby("row")
        rows = by_row.agg(
            count=("score", "count"),
            mean=("score", "mean"),
            std=("score", "std"),
            best=("score", "first"),
            best_trial=("trial", "first"),
        ).reindex(range(len(self._values_by_row)))
        rows["count"] = rows["count"].fillna(0).astype(int)
        rows["stopped"] = trials.groupby("row")["stopped"].sum()
        rows["no_score"] = trials.groupby("row").size() - rows["count"] - rows["stopped"]
        return rows.sort_values("best", ascending=ascending, kind="stable").head(_MAX_CATEGORIES).sort_index()

    @property
    def overflow_note(self) -> str:
        """A sentence to append to a note if some values are not shown, or else ""."""
        if len(self.statistics) == len(self._values_by_row):
            return ""
        return f" These are the {len(self.statistics)} best of {len(self._values_by_row):,} values."

    def get_row_value(self, row: int) -> Any:
        """Return the value that a row stands for, or the least of its range."""
        return self._values_by_row[row][0]

    def make_table(self) -> ReportTable:
        """Return the table. It counts the trials that are left out of the statistics only if there are any."""
        score = self.trial_set.score
        # The columns share no heading, so that the mean of a diverged trial does not cost `best` its decimals.
        columns = {f"{score}_{name}": self.statistics[name] for name in ("count", "mean", "std", "best")}
        for name in ("stopped", "no_score"):
            if self.statistics[name].any():
                columns[name] = self.statistics[name]
        columns["best_trial"] = self.statistics["best_trial"]
        frame = pd.DataFrame(columns).set_axis(self._make_index())
        return ReportTable(get_file_stem(self.key), f"{score} by {self.key}", self._make_note(), frame)

    def _make_index(self) -> pd.Index:
        rows = [self._values_by_row[row] for row in self.statistics.index]
        first_values = [values[0] for values in rows]
        if self.has_ranges:
            ends = [pd.Index(first_values, dtype=object), pd.Index([values[-1] for values in rows], dtype=object)]
            return pd.MultiIndex.from_arrays(ends, names=[f"{self.key}_min", f"{self.key}_max"])
        if not is_numeric_key(self.key):
            first_values = [None if value is None else format_value(value) for value in first_values]
        return pd.Index(first_values, dtype=object, name=self.key)

    def _make_note(self) -> str:
        direction = "higher" if is_higher_better(self.trial_set.score) else "lower"
        note = f"Final scores; {direction} is better."
        if self.has_ranges:
            note += f" The {len(self.values):,} values are divided into {_RANGE_COUNT} ranges."
        settings = self.trial_set.settings
        pooled_keys = []
        for key in self.trial_set.varied_keys:
            if key != self.key and (settings[key].groupby(self.trials["row"]).nunique(dropna=False) > 1).any():
                pooled_keys.append(key)
        if pooled_keys:
            note += f" A row pools trials that differ in {first_few(pooled_keys, _MAX_KEYS_IN_NOTE)}."
        if self.statistics[["stopped", "no_score"]].any(axis=None):
            note += " Trials that were stopped early or have no finite score are only counted."
        return note + self.overflow_note
