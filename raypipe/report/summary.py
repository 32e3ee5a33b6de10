"""The tables of a report that describe its groups and its settings."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from raypipe.messages import first_few
from raypipe.report.formats import Table
from raypipe.report.study import PLANNED, UNSHARED, Study, described, shown
from raypipe.results.trial_rows import setting_types

STATISTICS = ("count", "mean", "std", "min", "25%", "50%", "median", "75%", "max")
_NO_EFFECT = {"seed", "out", "retries", "freeze_timeout", "step_timeout", "trace", "data.workers", "checkpoint.keep"}
_PLANNED = {*PLANNED, "recompute"}
_LISTED_VALUES = 12


def summary(study: Study, statistics: Sequence[str]) -> Table:
    """What `describe()` gives. That is slow with many groups, so each statistic is taken for all at once."""
    groups = study.groups[study.metrics]
    with np.errstate(all="ignore"):
        parts = {
            each: groups.quantile(int(each[:-1]) / 100) if "%" in each else groups.agg(each) for each in statistics
        }
    columns = {(metric, each): parts[each][metric] for metric in study.metrics for each in statistics}
    note = "Over the trials of each group: final scores (acc and its like in percent), and seconds of training."
    return Table("summary", "Summary", note, pd.DataFrame(columns))


def settings(study: Study, varied_only: bool) -> Table:
    values = {key: _distinct(study.trials[key]) for key in setting_types() if key in study.trials and key != "out"}
    rows = [
        (key, len(each), first_few(each, _LISTED_VALUES))
        for key, each in sorted(values.items(), key=lambda item: len(item[1]) == 1)
        if len(each) > 1 or not (varied_only or each == ["null"])
    ]
    frame = pd.DataFrame(rows, columns=["setting", "distinct", "values"]).set_index("setting")
    return Table("settings", "Settings that vary" if varied_only else "Settings", "", frame)


def trial_list(study: Study) -> Table:
    keys = dict.fromkeys(["status", *study.by, "seed", *study.varied, "steps_done", *study.metrics, "error"])
    frame = study.everything.set_index("trial")[[each for each in keys if each != "trial"]]
    return Table("trials", "Trials", "", frame)


def mixing(study: Study) -> str | None:
    """A warning, if a group's spread comes from more than the seed."""
    if (mixed := _differences(study, study.by)).empty:
        return None
    causes = [key for key in mixed if key not in _PLANNED] or list(mixed)  # the plan follows from the others
    first = mixed.index[0]
    return (
        f"{len(mixed)} of {study.groups.ngroups} groups mix trials that differ in more than the seed, first "
        f"{described(study.by, first if isinstance(first, tuple) else [first])}. They differ in {', '.join(causes)}. "
        f"To keep them apart, use --by {','.join([*study.by, *causes])}."
    )


def unfairness(study: Study) -> str | None:
    """A warning, if algorithms that are compared differ in more than the planner's choices."""
    if study.trials["alg"].nunique() < 2:
        return None
    others = [key for key in study.by if key not in ("alg", *UNSHARED)]
    known = {"alg", *_PLANNED, *_differences(study, study.by)}
    if causes := [key for key in _differences(study, others) if key not in known]:
        return f"The trials that are compared also differ in {', '.join(causes)}, so no comparison is of alg alone."
    return None


def _differences(study: Study, by: list[str]) -> pd.DataFrame:
    """The groups within which settings differ, by those settings."""
    trials = study.trials
    keys = [key for key in setting_types() if key in trials and key not in _NO_EFFECT and key not in by]
    if not (varied := [key for key in keys if trials[key].nunique(dropna=False) > 1]):
        return pd.DataFrame()
    differs = trials.groupby(by or (lambda _: 0), dropna=False)[varied].nunique(dropna=False) > 1
    return differs.loc[differs.any(axis=1), differs.any()]


def _distinct(column: pd.Series) -> list[str]:
    return [shown(each) for each in column.drop_duplicates().sort_values()]
