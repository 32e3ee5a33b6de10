"""Which group gets there first: the time to a target score, the speed-up over a baseline, and what to choose."""

import math
from dataclasses import dataclass

import pandas as pd

from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.report.formats import Table
from raypipe.report.study import UNSHARED, Study, described
from raypipe.results.metric_names import axis_label, is_higher_better

_BASELINES = ("gpipe", "1f1b", "sync", "seq")


@dataclass(frozen=True)
class Race:
    study: Study
    baseline: str
    target: float | None
    groups: pd.DataFrame
    """By group, and by `alg` even if the study is not."""

    @staticmethod
    def of(study: Study, target: float | None, baseline: str | None) -> "Race":
        trials, algs = study.trials, list(study.trials["alg"].unique())
        if baseline is not None and baseline not in algs:
            raise ConfigError(
                f"--baseline {baseline} was not run.{did_you_mean(baseline, algs)} Choose from: {', '.join(algs)}."
            )
        if target is not None and not (study.has_curves and math.isfinite(target)):
            raise ConfigError(
                f"--target needs a number, and evaluations that give {study.score}. Leave it out, or set --score."
            )
        baseline = baseline or next((each for each in _BASELINES if each in algs), algs[0])
        seconds = pd.Series(dtype=float)
        if study.has_curves:
            sign, evals = 1 if is_higher_better(study.score) else -1, study.evals
            marks = sign * evals[study.score]
            if target is None and (trained := (evals["alg"] == baseline) & (evals["step"] > 0) & marks.notna()).any():
                target = sign * marks[trained].groupby(evals["folder"]).max().min()
            if target is not None:
                seconds = evals[marks >= sign * target].groupby("folder")["total_time"].min()
        keys = list(dict.fromkeys(["alg", *study.by]))
        timed = trials.assign(to_target=trials["folder"].map(seconds).astype(float), score=trials[study.score])
        groups = timed.groupby(keys, dropna=False).agg(
            trials=("folder", "count"),
            reached=("to_target", "count"),
            time_to_target=("to_target", "mean"),
            total_time=("total_time", "mean"),
            score=("score", "mean"),
            spread=("score", "std"),
        )
        return Race(study, baseline, target, _with_speed_ups(groups, baseline))

    def table(self) -> Table:
        has_rivals = self.study.trials["alg"].nunique() > 1
        columns = ["trials", "total_time", *["speed_up"] * has_rivals]
        note = f"A speed-up is over {self.baseline} with the same other settings. " * has_rivals
        note += "Times are mean seconds of training."
        if self.target is not None:
            columns += ["reached", "time_to_target", *["speed_up_to_target"] * has_rivals]
            note += f" The target is {self._goal}, at the first evaluation that meets it"
            note += "; all trials must, for a speed-up." if has_rivals else "."
        return Table("speed", "Time to target, and speed-up", note, self.groups[columns])

    def advice(self) -> list[str]:
        return [*(self._among_groups() if len(self.groups) > 1 else ()), *self._best_trial()]

    def doubt(self) -> str | None:
        """A warning, if the target tells no groups apart."""
        if self.target is None or len(self.groups) < 2:
            return None
        score, first = self.study.score, self.study.evals.groupby("folder")[self.study.score].first()
        if not ((first >= self.target) if is_higher_better(score) else (first <= self.target)).all():
            return None
        unit = " Scores are percentages." * (float(self.target) <= 1 and "%" in axis_label(score))
        return (
            f"Every trial has {self._goal} at its first evaluation, so the time to it says little.{unit} Set --target."
        )

    def _best_trial(self) -> list[str]:
        """Only if the groups don't show all that varies, as in a search for a learning rate."""
        study, score = self.study, self.study.score
        keys = study.varied
        if {*keys} <= {"seed", *study.by} or not len(scored := study.trials.dropna(subset=score)):
            return []
        best = scored.sort_values(score, ascending=not is_higher_better(score)).iloc[0]
        return [f"Best trial: {best['trial']} ({described(keys[:6], best[keys[:6]])}), with {score} {best[score]:.4g}."]

    def _among_groups(self) -> list[str]:
        groups, score, lines = self.groups, self.study.score, []
        if len(arrived := groups[groups["reached"] == groups["trials"]]):
            row = (ranked := arrived.sort_values("time_to_target")).iloc[0]
            gain = f", {row['speed_up_to_target']:.2f} times as fast as {self.baseline}"
            is_news = math.isfinite(row["speed_up_to_target"]) and ranked.index.get_level_values(0)[0] != self.baseline
            lines.append(
                f"Soonest to {self._goal}: {self._first(ranked)}, in {row['time_to_target']:.4g} s{gain * is_news}."
            )
        elif self.target is not None:
            lines.append(f"In no group did every trial reach {self._goal}.")
        ranked = groups.dropna(subset="score").sort_values("score", ascending=not is_higher_better(score))
        if score != "total_time" and len(ranked):
            best = ranked.iloc[0]
            line = f"Best final {score}: {self._first(ranked)}, with {best['score']:.4g}."
            errors = ranked["spread"] ** 2 / ranked["trials"]
            if math.isnan(best["spread"]):
                line += " That is one trial, so it may be luck: sweep over seed."
            elif (
                close := int(((ranked["score"] - best["score"]).abs() <= 2 * (errors + errors.iloc[0]) ** 0.5).sum())
                - 1
            ):
                line += f" {close} of the {len(ranked) - 1} other groups are within two standard errors of it."
            lines.append(line)
        ranked = groups.sort_values("total_time")
        return [*lines, f"Least training time: {self._first(ranked)}, with {ranked['total_time'].iloc[0]:.4g} s."]

    @property
    def _goal(self) -> str:
        return f"{self.study.score} {'≥' if is_higher_better(self.study.score) else '≤'} {self.target:.5g}"

    def _first(self, ranked: pd.DataFrame) -> str:
        values = ranked.index[0]
        return described(ranked.index.names, values if isinstance(values, tuple) else [values])


def _with_speed_ups(groups: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """A mean over only the trials that got there would flatter their group."""
    flat = groups.reset_index()
    flat["to_target"] = flat["time_to_target"].where(flat["reached"] == flat["trials"])
    keys = [flat[key] for key in groups.index.names[1:] if key not in UNSHARED] or [pd.Series(0, flat.index)]
    times, is_baseline = flat[["total_time", "to_target"]], flat["alg"] == baseline
    missed = (is_baseline & flat["to_target"].isna()).groupby(keys, dropna=False).transform("any")
    ratios = times.where(is_baseline).groupby(keys, dropna=False).transform("mean") / times.where(times > 0)
    ratios["to_target"] = ratios["to_target"].mask(missed)
    return groups.assign(speed_up=ratios["total_time"].to_numpy(), speed_up_to_target=ratios["to_target"].to_numpy())
