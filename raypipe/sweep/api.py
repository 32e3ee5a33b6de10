"""The Python entry points for sweeps. Mistakes that can be seen without torch are reported before it is imported."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from raypipe.config.keys import check_key
from raypipe.config.loading import ConfigSource, merge_settings, read_overrides, read_settings
from raypipe.console.display import Display, open_display
from raypipe.console.log_capture import LogCapture
from raypipe.errors import ConfigError, RunError
from raypipe.imports import gc_disabled
from raypipe.io.ray_job_paths import locate_output
from raypipe.results.loading import load_results
from raypipe.results.output_folder import DAMAGE_KEY
from raypipe.results.run_folder import new_folder_name
from raypipe.results.sweep_tables import RESULTS_FILE, TRIAL_STATUSES, find_changed_settings
from raypipe.results.tables import TableRow
from raypipe.sweep.folder import SweepFolder
from raypipe.sweep.space import SearchSpace, read_search_space
from raypipe.sweep.trials import Trial, check_any_can_run, hash_in_name, list_trials, shared_settings
from raypipe.trainer.python_objects import extract_objects

if TYPE_CHECKING:
    import pandas as pd


def run_sweep(config: ConfigSource = None, overrides: Iterable[str] = (), *, quiet: bool = False) -> "pd.DataFrame":
    """Run every trial of a sweep on Ray Tune, and return its results. The same call again resumes the sweep in `out`.

    `config` is a run's config with a `sweep` section, whose values may also be Tune's own, such as `tune.loguniform`.
    Raises `ConfigError` if no trial is possible, and `RunError` if none got done. The table's `attrs["out"]` names the
    folder.
    """
    space = read_search_space(config, overrides)
    _refuse_objects(space.base)
    trials = list_trials(space)
    check_any_can_run(trials)
    out = next(trial.config.out for trial in trials if trial.config is not None)

    path = locate_output(out or new_folder_name())
    with SweepFolder(path) as folder, open_display(quiet, warns_once=True) as display:
        if folder.record is not None and DAMAGE_KEY in folder.record:
            display.warn(folder.record[DAMAGE_KEY])
        if folder.implied_settings:
            trials = list_trials(space, folder.implied_settings)
        folder.check_settings(shared_settings(trials, space))
        stored_rows = {hash_in_name(row["trial"]): row for row in folder.tables.read_results()}
        pending = _find_pending_trials(trials, stored_rows, space, display)

        # A trial that was skipped before, and would be skipped again, is no reason to start Ray.
        if any(trial.skip_reason is None or trial.settings_hash not in stored_rows for trial in pending):
            display.start_phase("Loading torch and transformers")
            with gc_disabled():
                from raypipe.sweep.running import run_trials
            try:
                with LogCapture() as log_capture:
                    log_capture.capture()
                    run_trials(space, trials, pending, folder, display)
            except KeyboardInterrupt as interrupt:
                if folder.record is not None:
                    interrupt.add_note(f"The same command, with out={folder.path}, resumes the sweep.")
                raise
        return _summarize(folder, display)


def trainable(config: ConfigSource = None, overrides: Iterable[str] = ()) -> type:
    """Return a trainable for a `ray.tune.Tuner` of your own. The keys of its `param_space` override those of `config`.

    Each trial reserves all its stages, and reports at each evaluation. Its run folder, and results.parquet, go under
    `out`, or else into the folder of Tune's experiment.
    """
    base = merge_settings(read_settings(config), read_overrides(overrides))
    _refuse_objects(base)
    for key in base:
        check_key(key)
    out = base.pop("out", None)
    if out is not None:
        out = str(locate_output(out))

    from raypipe.sweep.templates import TrialTemplate
    from raypipe.sweep.trainable import make_trainable

    return make_trainable(TrialTemplate(base, out))


def _refuse_objects(settings: ConfigSource) -> None:
    _, objects = extract_objects(settings)
    if objects.datasets or objects.task:
        raise ConfigError("A sweep takes no Python objects as data or task. Write the rows to a file, and name that.")


def _find_pending_trials(
    trials: list[Trial], stored_rows: dict[str, TableRow], space: SearchSpace, display: Display
) -> list[Trial]:
    """Return the trials that have yet to end. Each that the folder already knows gets the name that it has there."""
    final_statuses = ("done", "stopped") if space.search.scheduler else ("done",)
    pending = []
    for trial in trials:
        row = stored_rows.get(trial.settings_hash)
        if row is not None:
            trial.name = row["trial"]
        if row is None or row.get("status") not in final_statuses:
            pending.append(trial)
            continue
        for key in find_changed_settings(row, trial.settings, ("stages", "replicas", "cuts", "placement")):
            display.warn(f"Trials that have ended are kept, though they ran with another {key}.")
    return pending


def _summarize(folder: SweepFolder, display: Display) -> "pd.DataFrame":
    """Show how the trials ended, and return their table. Raise `RunError` if none got done."""
    results = load_results(folder.path)
    results.attrs["out"] = str(folder.path)
    counts = Counter(results["status"])
    if counts["done"] == 0:
        first_error = next(iter(results["error"].dropna()), "")
        raise RunError(f"No trial got done; {folder.path / RESULTS_FILE} has the reasons. The first: {first_error}")
    endings = [f"{counts[status]} {status}" for status in TRIAL_STATUSES if counts[status]]
    display.show_summary(
        f"Trials: {', '.join(endings)}\n"
        f"Results: {folder.path / RESULTS_FILE}\n"
        f"For tables and plots: raypipe report {folder.path}"
    )
    return results
