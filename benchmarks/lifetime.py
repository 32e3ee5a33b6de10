"""A `raypipe train` command watched from outside: how soon it starts, and whether it slows down or grows."""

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

from benchmarks.rounds import mebibytes, print_header, print_row, spread

PARTS = 4


class Line(NamedTuple):
    seconds: float
    """Since the command."""
    step: int
    driver: int
    """Its resident bytes."""


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lifetime", description=__doc__)
    parser.add_argument("part", choices=["start", "long"])
    parser.add_argument("settings", nargs="+", metavar="key=value", help="as for `raypipe train`")
    options = parser.parse_args()
    {"start": start, "long": long_run}[options.part](options.settings)


def start(settings: list[str]) -> None:
    """The first of the runs fills the cache."""
    runs = []
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, RAYPIPE_CACHE=scratch):
        for number in range(4):
            runs.append({line.step: line.seconds for line in progress([*settings, "steps=1"], f"{scratch}/{number}")})
    print_header("Seconds from the command", "First run", "Later runs")
    for step, label in enumerate(["To the start of the first step", "To its end"]):
        print_row(label, spread([runs[0][step]]), spread([each[step] for each in runs[1:]]))


def long_run(settings: list[str]) -> None:
    with tempfile.TemporaryDirectory() as out:
        lines = list(progress(["steps=2000", *settings], out))
        steps, stages = (pd.read_parquet(Path(out, f"{name}.parquet")) for name in ("steps", "stages"))
    print_header("Steps", "Median seconds a step", "Peak MiB so far, by stage", "Driver MiB")
    for _, part in steps.groupby((steps["step"] - 1) * PARTS // len(steps)):
        first, last = part["step"].min(), part["step"].max()
        peaks = stages[stages["step"] == last].groupby("stage")["peak_memory"].max()
        driver = [line.driver for line in lines if line.step <= last][-1]
        print_row(f"{first:,} to {last:,}", f"{part['seconds'].median():#.3g}", mebibytes(peaks), mebibytes([driver]))


def progress(settings: list[str], out: str) -> Iterator[Line]:
    """The lines that say how many steps are done. The one for step 0 is the last before the first step."""
    command, began, said = [sys.executable, "-m", "raypipe", "train", *settings, f"out={out}"], time.monotonic(), []
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as driver:
        for text in driver.stderr:
            said.append(text)
            if text.startswith(("Writing to out=", "Training ")):
                step = text.removeprefix("Training ").partition("/")[0]
                yield Line(time.monotonic() - began, int(step) if step.isdecimal() else 0, driver.memory_info().rss)
        if driver.wait():
            sys.exit("".join(said))


if __name__ == "__main__":
    main()
