"""Watch a `raypipe train` command from outside: how soon it starts, and whether it slows down or grows."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pandas as pd
import psutil

from benchmarks.rounds import format_mebibytes, format_spread, print_header, print_row

_STARTUP_RUNS = 4
_LONG_RUN_INTERVALS = 4


class ProgressSample(NamedTuple):
    """The state of the command when it printed a line of progress."""

    seconds: float
    """The time since the command was launched."""
    steps_done: int
    driver_bytes: int
    """The resident memory of the driver."""


def main() -> None:
    """Run the benchmark that the command line names."""
    parser = argparse.ArgumentParser("python -m benchmarks.lifetime", description=__doc__)
    parser.add_argument("part", choices=["start", "long"])
    parser.add_argument("settings", nargs="+", metavar="key=value", help="as for `raypipe train`")
    args = parser.parse_args()
    if args.part == "start":
        _measure_startup(args.settings)
    else:
        _measure_long_run(args.settings)


def _measure_startup(settings: list[str]) -> None:
    """Print the time to the first step, for a run that fills an empty cache and for later runs that use it."""
    runs = []
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, RAYPIPE_CACHE=scratch):
        for index in range(_STARTUP_RUNS):
            samples = _watch_training([*settings, "steps=1"], out=f"{scratch}/{index}")
            runs.append({sample.steps_done: sample.seconds for sample in samples})

    print_header("Seconds from the command", "First run", "Later runs")
    for steps_done, label in enumerate(["To the start of the first step", "To its end"]):
        seconds = [run[steps_done] for run in runs]
        print_row(label, format_spread(seconds[:1]), format_spread(seconds[1:]))


def _measure_long_run(settings: list[str]) -> None:
    """Print the speed and the memory in each quarter of a long run."""
    with tempfile.TemporaryDirectory() as out:
        samples = list(_watch_training(["steps=2000", *settings], out))
        steps = pd.read_parquet(Path(out, "steps.parquet"))
        stages = pd.read_parquet(Path(out, "stages.parquet"))

    print_header("Steps", "Median seconds a step", "Peak MiB so far, by stage", "Driver MiB")
    for _, interval in steps.groupby((steps["step"] - 1) * _LONG_RUN_INTERVALS // len(steps)):
        first_step = interval["step"].min()
        last_step = interval["step"].max()
        peak_bytes = stages[stages["step"] == last_step].groupby("stage")["peak_memory"].max()
        samples_so_far = [sample for sample in samples if sample.steps_done <= last_step]
        print_row(
            f"{first_step:,} to {last_step:,}",
            f"{interval['seconds'].median():#.3g}",
            format_mebibytes(peak_bytes),
            format_mebibytes([samples_so_far[-1].driver_bytes]),
        )


def _watch_training(settings: list[str], out: str) -> Iterator[ProgressSample]:
    """Run `raypipe train`, and yield a sample for each line of progress. Exit with its messages if it fails.

    The last sample with no steps done marks the start of the first step.
    """
    command = [sys.executable, "-m", "raypipe", "train", *settings, f"out={out}"]
    lines = []
    start_time = time.monotonic()
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as driver:
        for line in driver.stderr:
            lines.append(line)
            if line.startswith(("Writing to out=", "Training ")):
                count = line.removeprefix("Training ").partition("/")[0]
                steps_done = int(count) if count.isdecimal() else 0
                yield ProgressSample(time.monotonic() - start_time, steps_done, driver.memory_info().rss)
        if driver.wait() != 0:
            sys.exit("".join(lines))


if __name__ == "__main__":
    main()
