"""A sweep from its checks to its last trial: first the groups that share stages, and then the trials that run alone."""

from tempfile import TemporaryDirectory

from raypipe.console.display import Display
from raypipe.io.storage import cache_folder
from raypipe.messages import first_few
from raypipe.results.sweep_tables import make_trial_rows
from raypipe.runtime.cluster import connect
from raypipe.sweep.folder import SweepFolder
from raypipe.sweep.preflight import TrialChecker
from raypipe.sweep.sharing import group_trials
from raypipe.sweep.sharing_hint import suggest_sharing
from raypipe.sweep.space import SearchSpace
from raypipe.sweep.trials import Trial, check_any_can_run, shared_settings
from raypipe.sweep.tuning import TuneRunner

_MAX_SKIP_WARNINGS = 10
_MAX_NAMES_IN_WARNING = 3


def run_trials(
    space: SearchSpace, trials: list[Trial], pending: list[Trial], folder: SweepFolder, display: Display
) -> None:
    """Check the `pending` ones of `trials`, record those that can't run, and run the others."""
    checker = TrialChecker(pending, display)
    checker.check_models_and_data()
    folder.check_fingerprints(checker.fingerprints)
    check_any_can_run(trials)
    if all(trial.skip_reason is not None for trial in pending):
        _start_sweep(space, trials, pending, folder, display)
        return

    display.start_phase("Starting Ray")
    with connect() as cluster, TemporaryDirectory(dir=cache_folder("tune"), ignore_cleanup_errors=True) as scratch:
        checker.check_devices(cluster)
        checker.check_memory(cluster)
        check_any_can_run(trials)
        _start_sweep(space, trials, pending, folder, display)
        runnable = [trial for trial in pending if trial.skip_reason is None]
        groups, reasons = group_trials(runnable, checker.get_workload)
        runner = TuneRunner(space, runnable, folder, scratch, display)
        if space.search.share:
            _say_why_alone(reasons, display)
            for group in groups:
                left_out = runner.run_shared(group, cluster)
                _say_why_alone(left_out, display)
                reasons |= left_out
            runner.run_alone(reasons)
        else:
            if groups:
                largest = max(groups, key=lambda group: len(group.trials))
                measured = checker.get_measured_devices(largest.trials[0])
                suggest_sharing(largest, space.search.parallel, measured, cluster, display)
            runner.run_alone({trial.name for trial in runnable})


def _say_why_alone(reasons: dict[str, str], display: Display) -> None:
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    for reason, names in names_by_reason.items():
        display.warn(f"{first_few(names, _MAX_NAMES_IN_WARNING)} will run alone. {reason}")


def _start_sweep(
    space: SearchSpace, trials: list[Trial], pending: list[Trial], folder: SweepFolder, display: Display
) -> None:
    """Claim the folder, record the skipped trials, and say what is about to run."""
    folder.start(shared_settings(trials, space))
    skipped = [trial for trial in pending if trial.skip_reason is not None]
    for trial in skipped[:_MAX_SKIP_WARNINGS]:
        display.warn(f"{trial.name} is skipped: {trial.skip_reason}")
    rows = []
    for trial in skipped:
        rows.append(make_trial_rows(trial.name, folder.path / trial.name, trial.settings, "skipped", trial.skip_reason))
    if rows:
        folder.tables.record_trials(rows, space.swept_keys)

    counts = {
        "to run": len(pending) - len(skipped),
        "ended before": len(trials) - len(pending),
        "skipped": len(skipped),
    }
    summary = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
    display.info(f"Trials: {summary}. Writing to out={folder.path}")
