"""The entry points of sweeps. Mistakes that can be seen without torch are reported before its slow import."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from raypipe.config.keys import check_key
from raypipe.config.loading import ConfigSource, merge_settings, read_overrides, read_settings
from raypipe.console.display import open_display
from raypipe.console.log_capture import LogCapture
from raypipe.errors import ConfigError, RunError
from raypipe.imports import quick_imports
from raypipe.io.job_paths import output_location
from raypipe.results.loading import load_results
from raypipe.results.run_folder import new_folder_name
from raypipe.results.sweep_tables import RESULTS_FILE
from raypipe.results.trial_rows import STATUSES, differing
from raypipe.sweep.folder import SweepFolder
from raypipe.sweep.listing import identity_of, list_trials, refuse_if_none_is_possible, shared_settings
from raypipe.sweep.space import read_space
from raypipe.trainer.python_objects import extract_objects

if TYPE_CHECKING:
    import pandas as pd


def run_sweep(config: ConfigSource = None, overrides: Iterable[str] = (), *, quiet: bool = False) -> "pd.DataFrame":
    """Run every trial of a sweep on Ray Tune, and return its results. The same call again resumes the sweep in `out`.

    `config` is a run's config with a `sweep` section, whose values may also be Tune's own, such as `tune.loguniform`.
    Raises `ConfigError` if no trial is possible, and `RunError` if none got done. The table's `attrs["out"]` names the
    folder.
    """
    space = read_space(config, overrides)
    _refuse_objects(space.base)
    trials = list_trials(space)
    refuse_if_none_is_possible(trials)
    out = next(each.config.out for each in trials if each.config is not None)
    with (
        SweepFolder(output_location(out or new_folder_name())) as folder,
        open_display(quiet, warns_once=True) as display,
    ):
        folder.check(shared_settings(trials, space))
        before = {identity_of(row["trial"]): row for row in folder.tables.results()}
        ended = ("done", "stopped") if space.search.scheduler else ("done",)
        for each in (each for each in trials if each.identity in before):
            each.name = before[each.identity]["trial"]
        open_ones = [each for each in trials if before.get(each.identity, {}).get("status") not in ended]
        for each in (each for each in trials if before.get(each.identity, {}).get("status") in ended):
            for key in differing(before[each.identity], each.settings, ("stages", "replicas", "cuts", "placement")):
                display.warn(f"Trials that have ended are kept, though they ran with another {key}.")
        if any(each.problem is None or each.identity not in before for each in open_ones):
            display.status("Loading torch and transformers")
            with quick_imports():
                from raypipe.sweep.tuning import run_trials

            try:
                with LogCapture() as chatter:
                    run_trials(space, trials, open_ones, folder, display, chatter)
            except KeyboardInterrupt as interrupt:
                if folder.record is not None:
                    interrupt.add_note(f"The same command, with out={folder.path}, resumes the sweep.")
                raise
        results = load_results(folder.path)
        results.attrs["out"] = str(folder.path)
        counts = Counter(results["status"])
        if not counts["done"]:
            first = next(iter(results["error"].dropna()), "")
            raise RunError(f"No trial got done; {folder.path / RESULTS_FILE} has the reasons. The first: {first}")
        display.conclude(
            f"Trials: {', '.join(f'{counts[each]} {each}' for each in STATUSES if counts[each])}\n"
            f"Results: {folder.path / RESULTS_FILE}\nFor tables and plots: raypipe report {folder.path}"
        )
        return results


def trainable(config: ConfigSource = None, overrides: Iterable[str] = ()) -> type:
    """For a `ray.tune.Tuner` of your own. The keys of its `param_space` are settings, and override those of `config`.

    Each trial reserves all its stages, and reports at each evaluation. Its run folder, and results.parquet, go under
    `out`, or else into the folder of Tune's experiment.
    """
    base = merge_settings(read_settings(config), read_overrides(overrides))
    _refuse_objects(base)
    for key in base:
        check_key(key)
    out = base.pop("out", None)
    from raypipe.sweep.trainable import Recipe, trainable_for

    return trainable_for(Recipe(base, None if out is None else str(output_location(out))))


def _refuse_objects(settings: ConfigSource) -> None:
    if (handed := extract_objects(settings)[1]).tables or handed.task:
        raise ConfigError("A sweep takes no Python objects as data or task. Write the rows to a file, and name that.")
