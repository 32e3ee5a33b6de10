"""Measure the peak memory of `raypipe predict` for 1,000 rows and for 10,000."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil

from benchmarks.rounds import format_mebibytes, print_header, print_row
from benchmarks.workloads import PYTHON_MANUAL, write_jsonl

_SAMPLE_SECONDS = 0.5


def main() -> None:
    """Print a row for each number of rows."""
    parser = argparse.ArgumentParser("python -m benchmarks.predictions", description=__doc__)
    parser.add_argument("settings", nargs="+", metavar="key=value", help="as for `raypipe predict`, without the data")
    settings = parser.parse_args().settings
    sentences = [sentence for sentence in " ".join(PYTHON_MANUAL.split()).split(". ") if 20 < len(sentence) < 50]
    print_header("Rows", "Seconds", "Peak MiB of the driver", "Peak MiB of each stage")
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as scratch:
            write_jsonl(Path(scratch, "rows.jsonl"), [{"text": text} for text in islice(cycle(sentences), count)])
            start = time.monotonic()
            driver, *stages = _watch([*settings, f"data.predict={scratch}/rows.jsonl", f"out={scratch}/out"])
        print_row(
            f"{count:,}",
            f"{time.monotonic() - start:.0f}",
            format_mebibytes([driver]),
            format_mebibytes(sorted(stages)),
        )


def _watch(settings: list[str]) -> list[int]:
    """Run the command, and return the most resident memory that was seen in it, and then in each of its stages."""
    with psutil.Popen([sys.executable, "-m", "raypipe", "predict", *settings], stdout=subprocess.DEVNULL) as driver:
        peaks = {driver.pid: 0}
        while driver.poll() is None:
            with suppress(psutil.Error):
                children = driver.children(recursive=True)
                for process in [driver, *(each for each in children if "StageActor" in "".join(each.cmdline()))]:
                    peaks[process.pid] = max(peaks.get(process.pid, 0), process.memory_info().rss)
            time.sleep(_SAMPLE_SECONDS)
    if driver.returncode:
        sys.exit(driver.returncode)
    return list(peaks.values())


if __name__ == "__main__":
    main()
