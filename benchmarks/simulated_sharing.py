"""Simulate a sweep of QLoRA trials of a 70B model on cards of 24 GB, shared and one after another."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import transformers

from benchmarks.memory import QLORA
from benchmarks.random_models import CONFIGS
from benchmarks.rounds import print_header, print_row
from benchmarks.simulated_links import SETTINGS, write_rows
from raypipe.config import Devices, load_config
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.engine.job import Job
from raypipe.planner.choose import choose_plan
from raypipe.planner.hardware import DescribedHardware
from raypipe.planner.sharing import SharingPlanner
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.validation import validate_config

_CARDS = (4, 8)
_BATCHES = (2, 8, 32)
_TRIALS = 6


def main() -> None:
    """Print a row for each number of cards and each batch."""
    parser = argparse.ArgumentParser("python -m benchmarks.simulated_sharing", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    columns = ("Alone: tokens a second (idle)", "Shared: tokens a second (idle)", "Trials at once", "Simulated gain")
    print_header("Cards", "`batch`", *columns)
    with tempfile.TemporaryDirectory() as folder:
        settings = SETTINGS | QLORA | {"model": CONFIGS / "llama-3.1-70b", "hardware.link": "12GB"}
        config = load_config(settings | {"data.train": write_rows(Path(folder))}, args.overrides)
        workload = prepare(validate_config(config), Display(), Purpose.INSPECT).workload
        for cards in _CARDS:
            for batch in _BATCHES:
                request = workload.config.with_changes(batch=batch)
                job = workload.to_job(resolve(request, Devices.of(request, "cuda", cards)))
                print_row(cards, batch, *_simulate(job))


def _simulate(job: Job) -> list[object]:
    tokens = job.config.batch * job.train.lengths.mean()
    alone = choose_plan(job, DescribedHardware(job))
    alone_cell = f"{tokens / alone.step_seconds:,.0f} ({fmean(stage.idle for stage in alone.forecast):.0%})"
    shared = SharingPlanner([job], DescribedHardware).plan(_TRIALS, min_trials=2)
    if shared is None:
        return [alone_cell, "Two trials don't fit", "", ""]
    shared_cell = f"{tokens / shared.step_seconds:,.0f} ({fmean(shared.idle):.0%})"
    return [alone_cell, shared_cell, shared.trials_at_once, f"{alone.step_seconds / shared.step_seconds:.2f}"]


if __name__ == "__main__":
    main()
