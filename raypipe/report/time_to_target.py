"""How soon each group reaches a target score, its speed-up over a baseline algorithm, and which group to choose."""

import math
from dataclasses import dataclass

import pandas as pd

from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.report.formats import ReportTable
from raypipe.report.trials import PER_TRIAL_KEYS, TrialSet, format_first_group
from raypipe.results.metric_names import get_axis_label, is_higher_better

_DEFAULT_BASELINES = ("gpipe", "1f1b", "sync", "seq")


@dataclass(frozen=True)
class TimeToTarget:
    """Each group's training time, time to the target and final score."""

    trial_set: TrialSet
    baseline: str
    """The algorithm that speed-ups are measured against."""
    target: float | None
    """The score to reach, or None if there are no evaluations to measure it by."""
    groups: pd.DataFrame
    """A row for each group. The index starts with `alg`, even if the user does not group by it."""

    @staticmethod
    def compute(trial_set: TrialSet, target: float | None, baseline: str | None) -> "TimeToTarget":
        """Time the groups of `trial_set`. A `target` or a `baseline` of None gets its default."""
        baseline = _choose_baseline(trial_set, baseline)
        if target is None:
            target = _choose_default_target(trial_set, baseline)
        elif not (trial_set.has_score_curves and math.isfinite(target)):
            raise ConfigError(
                f"--target needs a number, and evaluations that give {trial_set.score}. Leave it out, or set --score."
            )

        trials = trial_set.trials.assign(
            to_target=_compute_seconds_to_target(trial_set, target), score=trial_set.trials[trial_set.score]
        )
        keys = list(dict.fromkeys(["alg", *trial_set.group_keys]))
        groups = trials.groupby(keys, dropna=False).agg(
            trials=("folder", "count"),
            reached=("to_target", "count"),
            time_to_target=("to_target", "mean"),
            total_time=("total_time", "mean"),
            score=("score", "mean"),
            score_std=("score", "std"),
        )
        return TimeToTarget(trial_set, baseline, target, _add_speed_ups(groups, baseline))

    def make_table(self) -> ReportTable:
        """Return the report's `speed` table. It has speed-ups only if there are several algorithms."""
        has_speed_ups = self.trial_set.trials["alg"].nunique() > 1
        columns = ["trials", "total_time"]
        note = "Times are mean seconds of training."
        if has_speed_ups:
            columns.append("speed_up")
            note = f"A speed-up is over {self.baseline} with the same other settings. {note}"
        if self.target is not None:
            columns += ["reached", "time_to_target"]
            note += f" The target is {self._target_text}, at the first evaluation that meets it"
            if has_speed_ups:
                columns.append("speed_up_to_target")
                note += "; all trials must, for a speed-up"
            note += "."
        return ReportTable(name="speed", title="Time to target, and speed-up", note=note, frame=self.groups[columns])

    def make_advice(self) -> list[str]:
        """Return the lines that say which groups did best."""
        if len(self.groups) < 2:
            return []
        lines = [self._describe_soonest_group(), self._describe_best_group(), self._describe_fastest_group()]
        return [line for line in lines if line is not None]

    def easy_target_warning(self) -> str | None:
        """Return a warning if every trial meets the target at once, so that it tells no groups apart."""
        if self.target is None or len(self.groups) < 2:
            return None
        score = self.trial_set.score
        first_scores = self.trial_set.evals.groupby("folder")[score].first()
        if not _meets_target(first_scores, score, self.target).all():
            return None
        warning = f"Every trial has {self._target_text} at its first evaluation, so the time to it says little."
        if self.target <= 1 and "%" in get_axis_label(score):
            warning += " Scores are percentages."
        return f"{warning} Set --target."

    def shared_times_warning(self) -> str | None:
        """Return a warning if the times of trials that shared their stages are compared where they can't be."""
        trials = self.trial_set.trials
        shared = trials[trials["shared"]]
        sentences = []
        if 0 < len(shared) < len(trials):
            sentences.append(
                f"{len(shared)} of {len(trials)} trials shared their stages with others. Such a trial's time is its "
                "share of the pipeline's, so it can't be compared with the time of a trial that ran alone."
            )
        if shared["alg"].nunique() > 1:
            sentences.append(
                "Trials that share their stages all run one combined schedule, so their times say nothing about alg."
            )
        if not sentences:
            return None
        return " ".join([*sentences, "To compare times, sweep with search.share=false."])

    @property
    def _target_text(self) -> str:
        """The target as a condition, such as "acc ≥ 85"."""
        score = self.trial_set.score
        relation = "≥" if is_higher_better(score) else "≤"
        return f"{score} {relation} {self.target:.5g}"

    def _describe_soonest_group(self) -> str | None:
        """Name the group that reached the target first, of those whose trials all reached it."""
        if self.target is None:
            return None
        successful = self.groups[self.groups["reached"] == self.groups["trials"]]
        if successful.empty:
            return f"In no group did every trial reach {self._target_text}."
        ranked = successful.sort_values("time_to_target")
        soonest = ranked.iloc[0]
        line = f"Soonest to {self._target_text}: {format_first_group(ranked)}, in {soonest['time_to_target']:.4g} s"
        is_baseline = ranked.index.get_level_values("alg")[0] == self.baseline
        if not is_baseline and math.isfinite(soonest["speed_up_to_target"]):
            line += f", {soonest['speed_up_to_target']:.2f} times as fast as {self.baseline}"
        return f"{line}."

    def _describe_best_group(self) -> str | None:
        """Name the group with the best mean final score, and say how far that can be trusted."""
        score = self.trial_set.score
        ranked = self.groups.dropna(subset="score").sort_values("score", ascending=not is_higher_better(score))
        if score == "total_time" or ranked.empty:
            return None
        best = ranked.iloc[0]
        line = f"Best final {score}: {format_first_group(ranked)}, with {best['score']:.4g}."
        if math.isnan(best["score_std"]):
            return f"{line} That is one trial, so it may be luck: sweep over seed."

        variance_of_mean = ranked["score_std"] ** 2 / ranked["trials"]
        standard_error = (variance_of_mean + variance_of_mean.iloc[0]) ** 0.5  # Of each difference from the best.
        is_close = (ranked["score"] - best["score"]).abs() <= 2 * standard_error
        close_groups = int(is_close.sum()) - 1
        if close_groups:
            line += f" {close_groups} of the {len(ranked) - 1} other groups are within two standard errors of it."
        return line

    def _describe_fastest_group(self) -> str:
        ranked = self.groups.sort_values("total_time")
        return f"Least training time: {format_first_group(ranked)}, with {ranked['total_time'].iloc[0]:.4g} s."


def _choose_baseline(trial_set: TrialSet, requested: str | None) -> str:
    """Return the requested baseline after checking it, or else the first of the usual ones that was run."""
    algs = list(trial_set.trials["alg"].unique())
    if requested is not None:
        if requested not in algs:
            raise ConfigError(
                f"--baseline {requested} was not run.{did_you_mean(requested, algs)} Choose from: {', '.join(algs)}."
            )
        return requested
    for alg in _DEFAULT_BASELINES:
        if alg in algs:
            return alg
    return algs[0]


def _choose_default_target(trial_set: TrialSet, baseline: str) -> float | None:
    """Return the best score that every trial of the baseline reaches in training, or None if it has no such scores."""
    if not trial_set.has_score_curves:
        return None
    evals = trial_set.evals
    score = trial_set.score
    baseline_evals = evals[(evals["alg"] == baseline) & (evals["step"] > 0) & evals[score].notna()]
    if baseline_evals.empty:
        return None
    scores_by_trial = baseline_evals.groupby("folder")[score]
    if is_higher_better(score):
        return scores_by_trial.max().min()
    return scores_by_trial.min().max()


def _meets_target(values: pd.Series, score: str, target: float) -> pd.Series:
    if is_higher_better(score):
        return values >= target
    return values <= target


def _compute_seconds_to_target(trial_set: TrialSet, target: float | None) -> pd.Series:
    """Return each trial's training time at its first evaluation that meets the target, or NaN if none does."""
    seconds_by_folder = pd.Series(dtype=float)
    if target is not None:
        evals = trial_set.evals
        successful = evals[_meets_target(evals[trial_set.score], trial_set.score, target)]
        seconds_by_folder = successful.groupby("folder")["total_time"].min()
    return trial_set.trials["folder"].map(seconds_by_folder).astype(float)


def _add_speed_ups(groups: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Return `groups` with each one's speed-ups over the baseline's groups that have the same other settings."""
    rows = groups.reset_index()
    # A mean over only those trials that reached the target would flatter their group, so all must have.
    rows["to_target"] = rows["time_to_target"].where(rows["reached"] == rows["trials"])
    other_settings = [rows[key] for key in groups.index.names[1:] if key not in PER_TRIAL_KEYS]
    if not other_settings:
        other_settings = [pd.Series(0, rows.index)]  # Then every group is compared with every baseline group.

    times = rows[["total_time", "to_target"]]
    is_baseline = rows["alg"] == baseline
    baseline_times = times.where(is_baseline).groupby(other_settings, dropna=False).transform("mean")
    baseline_missed = (is_baseline & rows["to_target"].isna()).groupby(other_settings, dropna=False).transform("any")
    speed_ups = baseline_times / times.where(times > 0)
    return groups.assign(
        speed_up=speed_ups["total_time"].to_numpy(),
        speed_up_to_target=speed_ups["to_target"].mask(baseline_missed).to_numpy(),
    )
