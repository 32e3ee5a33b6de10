"""Measure the time and the memory of preparing text, at two sizes, and the time of starting again from the cache."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.cases import MODELS
from benchmarks.rounds import format_mebibytes, print_header, print_row

_POLL_SECONDS = 0.2


class CommandUsage(NamedTuple):
    """What a command took from launch to exit."""

    seconds: float
    peak_bytes: int
    """The peak of the memory of all its processes together."""


def main() -> None:
    """Print a row for each file format and size."""
    parser = argparse.ArgumentParser("python -m benchmarks.preparation", description=__doc__)
    parser.add_argument("text", type=Path, help="repeated until it is long enough")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--forms", nargs="+", choices=["txt", "jsonl"], default=["txt", "jsonl"])
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8")
    jsonl = "".join(json.dumps({"text": line}) + "\n" for line in text.splitlines() if line.strip())
    contents = {"txt": text.encode(), "jsonl": jsonl.encode()}
    print_header("File", "MB", "Seconds", "Peak MiB, all processes", "Seconds from the cache")
    for extension in args.forms:
        for megabytes in args.megabytes:
            _measure_file(extension, contents[extension], megabytes)


def _measure_file(extension: str, content: bytes, megabytes: int) -> None:
    """Repeat `content` to fill a file of about that size, prepare it twice, and print the row."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"data.{extension}")
        repeats = round(megabytes * 1e6 / len(content))
        path.write_bytes(content * repeats)
        first_run = _run_data_command(path)
        cached_run = _run_data_command(path)
        print_row(
            f".{extension}",
            round(path.stat().st_size / 1e6),
            round(first_run.seconds),
            format_mebibytes([first_run.peak_bytes]),
            round(cached_run.seconds),
        )


def _run_data_command(path: Path) -> CommandUsage:
    """Run `raypipe data` on a file, with a cache in the file's folder."""
    settings = [f"model={MODELS['distilgpt2']}", "task=causal_lm", f"data.train={path}", "data.workers=2"]
    command = [sys.executable, "-m", "raypipe", "data", *settings]
    environment = os.environ | {"RAYPIPE_CACHE": str(path.parent / "cache")}
    peak_bytes = 0
    start_time = time.monotonic()
    with psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):  # a process may end at any moment
                peak_bytes = max(peak_bytes, _read_private_bytes(process))
            time.sleep(_POLL_SECONDS)
        if process.wait() != 0:
            sys.exit("The command failed.")
    return CommandUsage(time.monotonic() - start_time, peak_bytes)


def _read_private_bytes(parent: psutil.Process) -> int:
    """Return the resident memory of a process and its descendants, less mapped files, which the system can reclaim."""
    total = 0
    for process in [parent, *parent.children(recursive=True)]:
        memory = process.memory_info()
        total += memory.rss - memory.shared
    return total


if __name__ == "__main__":
    main()
