"""Running the listed trials of a sweep on Tune."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.util.placement_group import PlacementGroup

from raypipe.config import Config, flatten
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.io.storage import cache_folder
from raypipe.results.trial_rows import trial_rows
from raypipe.runtime.cluster import connect
from raypipe.sweep.folder import SweepFolder
from raypipe.sweep.listing import Trial, refuse_if_none_is_possible, shared_settings
from raypipe.sweep.preflight import TrialChecker
from raypipe.sweep.progress import SweepProgress
from raypipe.sweep.space import Space
from raypipe.sweep.stopping import Asha
from raypipe.sweep.trainable import Recipe, trainable_for, trial_groups

_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_LISTED_PROBLEMS = 10


@dataclass(frozen=True)
class _Listed(Recipe):
    """Tune gets each trial's number alone. It would take a setting such as `{eval: ...}` for code to run."""

    records_stops = False  # only the scheduler's stops are for good, and `Progress` knows those
    trials: list[Trial] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    def name(self, parameters: Mapping[str, Any], trial_id: str) -> str:
        return self.trials[parameters["trial"]].name

    def swept(self, parameters: Mapping[str, Any]) -> list[str]:
        return self.keys

    def settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return flatten(self.config(parameters).model_dump(mode="json"))

    def config(self, parameters: Mapping[str, Any]) -> Config:
        config = self.trials[parameters["trial"]].config
        assert config is not None
        return config

    def warn(self, text: str) -> str:
        return text


def run_trials(
    space: Space,
    trials: list[Trial],
    open_ones: list[Trial],
    folder: SweepFolder,
    display: Display,
    chatter: LogCapture,
) -> None:
    """`open_ones` are those of `trials` that have yet to end well."""
    chatter.capture()
    vetting = TrialChecker(open_ones, display)
    vetting.against_models()
    folder.check_contents(vetting.contents)
    refuse_if_none_is_possible(trials)
    if not any(each.problem is None for each in open_ones):
        return _begin(space, trials, open_ones, folder, display)
    display.status("Starting Ray")
    with connect() as cluster, TemporaryDirectory(dir=cache_folder("tune"), ignore_cleanup_errors=True) as scratch:
        vetting.against_cluster(cluster)
        refuse_if_none_is_possible(trials)
        _begin(space, trials, open_ones, folder, display)
        if possible := [each for each in open_ones if each.problem is None]:
            with patch.dict(os.environ, _TUNE), _ending_trials():
                _tuner(space, possible, folder, scratch, display).fit()


def _begin(space: Space, trials: list[Trial], open_ones: list[Trial], folder: SweepFolder, display: Display) -> None:
    folder.start(shared_settings(trials, space))
    skipped = [each for each in open_ones if each.problem is not None]
    for each in skipped[:_LISTED_PROBLEMS]:
        display.warn(f"{each.name} is skipped: {each.problem}")
    if skipped:
        rows = [
            trial_rows(each.name, folder.path / each.name, each.settings, "skipped", each.problem) for each in skipped
        ]
        folder.tables.record(rows, space.swept)
    counts = {
        "to run": len(open_ones) - len(skipped),
        "ended before": len(trials) - len(open_ones),
        "skipped": len(skipped),
    }
    listed = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    display.say(f"Trials: {listed}. Writing to out={folder.path}")
    display.status("Running the trials")


def _tuner(space: Space, trials: list[Trial], folder: SweepFolder, scratch: str, display: Display) -> Any:
    search = space.search
    progress = SweepProgress(trials, space.swept, folder, search.scheduler and search.metric, display)
    scheduler = Asha(search, folder.tables, trials) if search.scheduler else None
    return tune.Tuner(
        trainable_for(_Listed({}, str(folder.path), trials=trials, keys=space.swept)),
        param_space={"trial": tune.grid_search(list(range(len(trials))))},
        tune_config=tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=search.parallel, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=scratch, verbose=0, callbacks=[progress]),
    )


@contextmanager
def _ending_trials() -> Iterator[None]:
    """Tune leaves its trials running after an interrupt. Removing their placement groups ends all their actors."""
    before = trial_groups()
    try:
        yield
    except KeyboardInterrupt:
        for key in trial_groups().keys() - before.keys():
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))
        raise
