"""The tables that describe a report's groups, settings and trials, and the warnings about unequal settings."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from raypipe.config import Trait, keys_with
from raypipe.config.keys import OPTION_KEYS
from raypipe.messages import first_few
from raypipe.report.formats import ReportTable
from raypipe.report.key_scores import KeyScores
from raypipe.report.trials import (
    LAYOUT_KEYS,
    PER_TRIAL_KEYS,
    TrialSet,
    format_first_group,
    format_value,
    select_varied_columns,
)
from raypipe.results.sweep_tables import get_setting_types

STATISTICS = ("count", "mean", "std", "min", "25%", "50%", "median", "75%", "max")
_PLANNER_KEYS = {*LAYOUT_KEYS, "recompute"}
_MAX_LISTED_VALUES = 12


def make_summary_table(trial_set: TrialSet, statistics: Sequence[str]) -> ReportTable:
    """Return these statistics of each metric in each group, as pandas' `describe` would give them."""
    # `describe` itself is slow with many groups, so each statistic is computed for all groups at once.
    groups = trial_set.groups[trial_set.metrics]
    values_by_statistic = {}
    with np.errstate(all="ignore"):
        for statistic in statistics:
            if statistic.endswith("%"):
                values_by_statistic[statistic] = groups.quantile(int(statistic.removesuffix("%")) / 100)
            else:
                values_by_statistic[statistic] = groups.agg(statistic)

    columns = {}
    for metric in trial_set.metrics:
        for statistic in statistics:
            columns[metric, statistic] = values_by_statistic[statistic][metric]
    note = "Over the trials of each group: final scores (acc and its like in percent), and seconds of training."
    return ReportTable(name="summary", title="Summary", note=note, frame=pd.DataFrame(columns))


def make_settings_table(trial_set: TrialSet, varied_only: bool) -> ReportTable:
    """Return the distinct values of each setting, with those that vary first. One that no trial sets is left out."""
    varied_rows = []
    constant_rows = []
    for key in get_setting_types():
        if key == "out" or key not in trial_set.trials:
            continue
        values = [format_value(value) for value in trial_set.trials[key].drop_duplicates().sort_values()]
        row = (key, len(values), first_few(values, _MAX_LISTED_VALUES))
        if len(values) > 1:
            varied_rows.append(row)
        elif not varied_only and values != ["null"]:
            constant_rows.append(row)
    frame = pd.DataFrame(varied_rows + constant_rows, columns=["setting", "distinct", "values"]).set_index("setting")
    title = "Settings that vary" if varied_only else "Settings"
    return ReportTable(name="settings", title=title, note="", frame=frame)


def make_trials_table(trial_set: TrialSet) -> ReportTable:
    """Return a row for every trial, compared or not, with its status, its varied settings and its metrics."""
    settings = [*trial_set.group_keys, "seed", *trial_set.varied_settings]
    shared = ["shared"] if trial_set.all_trials["shared"].any() else []
    columns = dict.fromkeys(["status", *shared, *settings, "steps_done", *trial_set.metrics, "error"])
    columns.pop("trial", None)
    frame = trial_set.all_trials.set_index("trial")[list(columns)]
    return ReportTable(name="trials", title="Trials", note="", frame=frame)


def mixed_groups_warning(trial_set: TrialSet) -> str | None:
    """Return a warning if the spread within a group comes from more than the seed."""
    mixed = _find_differences(trial_set.trials, trial_set.group_keys)
    if mixed.empty:
        return None
    # The plan follows from the other settings, so it is named only if nothing else differs.
    causes = [key for key in mixed.columns if key not in _PLANNER_KEYS and not _repeats_option(trial_set, key)]
    causes = causes or list(mixed.columns)
    warning = (
        f"{len(mixed)} of {trial_set.groups.ngroups} groups mix trials that differ in more than the seed, first "
        f"{format_first_group(mixed)}. They differ in {', '.join(causes)}."
    )
    by_option = f"--by {','.join([*trial_set.group_keys, *causes])}"
    swept_causes = [key for key in causes if key in trial_set.swept_keys]
    if not swept_causes:
        return f"{warning} To keep them apart, use {by_option}."
    warning += f" The summary pools them, so see the {trial_set.score} by each swept key."
    if any(KeyScores(trial_set, key).has_ranges for key in swept_causes):
        return warning  # Grouping by a random key would give each trial a row.
    return f"{warning} To keep them apart, use {by_option}."


def _repeats_option(trial_set: TrialSet, key: str) -> bool:
    """Return whether `key` only repeats a swept key, as `lora` repeats `lora.r`, or `lora.r` a swept `lora`."""
    return key.partition(".")[0] in OPTION_KEYS and key not in trial_set.swept_keys


def unfair_comparison_warning(trial_set: TrialSet) -> str | None:
    """Return a warning if the algorithms that are compared differ in more than the planner's choices."""
    trials = trial_set.trials
    if trials["alg"].nunique() < 2:
        return None
    other_keys = [key for key in trial_set.group_keys if key not in ("alg", *PER_TRIAL_KEYS)]
    already_warned_of = _find_differences(trials, trial_set.group_keys).columns
    expected = {"alg", *_PLANNER_KEYS, *already_warned_of}
    causes = [key for key in _find_differences(trials, other_keys).columns if key not in expected]
    if not causes:
        return None
    return f"The trials that are compared also differ in {', '.join(causes)}, so no comparison is of alg alone."


def unlike_eval_data_warning(trial_set: TrialSet) -> str | None:
    """Return a warning if the trials that are compared were scored on different data."""
    trials = trial_set.trials
    keys = ["data.eval", "data.eval_split"]
    if "data.eval_split" in trials and trials["data.eval_split"].notna().any():
        keys.append("data.train")
    causes = select_varied_columns(trials, [key for key in keys if key in trials])
    if not causes:
        return None
    return (
        f"The trials differ in what chooses their evaluation rows: {', '.join(causes)}. "
        "Their scores can be compared only if those rows are the same."
    )


def _find_differences(trials: pd.DataFrame, group_keys: list[str]) -> pd.DataFrame:
    """Return a table of booleans that says, by group and setting, whether the setting differs within the group.

    Only the groups and the settings that have a difference are in it. With no `group_keys`, all trials are one group.
    """
    ignored = {*set(keys_with(Trait.POOLED_IN_REPORTS)), *group_keys}
    keys = [key for key in get_setting_types() if key in trials and key not in ignored]
    varied_keys = select_varied_columns(trials, keys)
    if not varied_keys:
        return pd.DataFrame()
    groups = trials.groupby(group_keys or (lambda _: 0), dropna=False)
    differs = groups[varied_keys].nunique(dropna=False) > 1
    return differs.loc[differs.any(axis=1), differs.any()]
