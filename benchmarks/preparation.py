"""The time and memory of preparing text, at two sizes, and of starting again from the cache."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.cases import MODELS
from benchmarks.rounds import mebibytes, print_header, print_row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.preparation", description=__doc__)
    parser.add_argument("text", type=Path, help="repeated until it is long enough")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--forms", nargs="+", choices=["txt", "jsonl"], default=["txt", "jsonl"])
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")
    rows = "".join(json.dumps({"text": line}) + "\n" for line in text.splitlines() if line.strip())
    print_header("File", "MB", "Seconds", "Peak MiB, all processes", "Seconds from the cache")
    for form in options.forms:
        for size in options.megabytes:
            with tempfile.TemporaryDirectory() as scratch:
                path, part = Path(scratch, f"data.{form}"), (text if form == "txt" else rows).encode()
                path.write_bytes(part * round(size * 1e6 / len(part)))
                (seconds, peak), (again, _) = _measured(path), _measured(path)
                print_row(f".{form}", round(path.stat().st_size / 1e6), round(seconds), mebibytes([peak]), round(again))


def _measured(path: Path) -> tuple[float, int]:
    """Of the whole command. Pages of mapped files are left out, since the system takes them back at will."""
    command = [sys.executable, "-m", "raypipe", "data", f"model={MODELS['distilgpt2']}", "task=causal_lm"]
    command += [f"data.train={path}", "data.workers=2"]
    environment, start, peak = os.environ | {"RAYPIPE_CACHE": str(path.parent / "cache")}, time.monotonic(), 0
    with psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                usages = [each.memory_info() for each in (process, *process.children(recursive=True))]
                peak = max(peak, sum(each.rss - each.shared for each in usages))
            time.sleep(0.2)
        if process.wait():
            sys.exit("The command failed.")
    return time.monotonic() - start, peak


if __name__ == "__main__":
    main()
