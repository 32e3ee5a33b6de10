"""`make test-gpu`: all that one GPU can tell in nine minutes, with no network.

The parts run in the order of how much they tell. Each has a deadline, so that one that hangs leaves time for the rest,
and writes its output to a file line by line, so that a machine that is taken away leaves its results so far.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests import emulated_cuda
from tests.commands import kill_tree, start

_MAX_TEST_PROCESSES = 6  # each has a CUDA context on the card


class Part(NamedTuple):
    name: str
    arguments: list
    """The arguments of `python`."""
    deadline: float
    """The seconds from the start of the first part by which this one must have ended."""
    environment: dict


def pytest_runtest_logreport(report):
    """As a plugin of pytest, print each failure at once. The deadline may come before pytest's own summary."""
    if report.failed:
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


def list_parts(folder, rehearses):
    """A rehearsal tries this script itself: on an emulated GPU, with a tiny benchmark on the CPU, and with no hurry."""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    offline.pop("RAY_ADDRESS", None)
    with_gpu = offline
    benchmark = ["--shape", "0.5B", "--rows", "4", "8", "16"]
    slowness = 1
    if rehearses:
        with_gpu = offline | {name: emulated_cuda.environment(1)[name] for name in ("EMULATED_GPUS", "PYTHONPATH")}
        benchmark = ["--shape", "tiny", "--rows", "8", "--device", "cpu"]
        slowness = 3

    processes = str(min(_MAX_TEST_PROCESSES, len(os.sched_getaffinity(0))))
    tests = ["-m", "pytest", "tests/gpu", "-v", "--numprocesses", processes, "--dist", "loadgroup"]
    tests += ["-m", "not emulated_gpu"]  # these skip on a real card, and need two emulated ones
    benchmark = ["-m", "benchmarks.large_model", "--rounds", "1", "--steps", "4", *benchmark]
    return [
        Part("doctor", ["-m", "raypipe", "doctor", "--report", folder / "doctor-report.txt"], 120 * slowness, with_gpu),
        Part("tests", [*tests, "-p", "tests.gpu_check", "--tb=short"], 330 * slowness, with_gpu),
        Part("benchmark", benchmark, 530 * slowness, offline),
    ]


def run_part(part, seconds, log):
    """Run a part for at most `seconds`, with its output on the screen and in `log`. Return how it ended."""
    process = start(*part.arguments, program=[sys.executable], env=part.environment, stderr=subprocess.STDOUT)

    def copy_output():
        with log.open("w", buffering=1) as file:
            for line in process.stdout:
                file.write(line)
                print(line, end="", flush=True)

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
            process.wait()
        copier.join(1)
    return "passed" if status == 0 else f"FAILED with status {status}"


def run_parts(parts, folder, title):
    """Run the parts, and add a line on each to summary.txt as it ends. Return whether all passed."""
    folder.mkdir(parents=True, exist_ok=True)
    summary = folder / "summary.txt"
    summary.write_text(f"{title}\n")
    started = time.monotonic()
    outcomes = []
    for part in parts:
        print(f"\n== {part.name} ==", flush=True)
        part_started = time.monotonic()
        outcomes.append(run_part(part, started + part.deadline - part_started, folder / f"{part.name}.txt"))
        with summary.open("a") as file:
            file.write(f"{part.name}: {outcomes[-1]} after {time.monotonic() - part_started:.0f} s\n")
    print(f"\n{summary.read_text()}The results are in {folder}.")
    return set(outcomes) == {"passed"}


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs", f"gpu-check-{time.strftime('%Y%m%d-%H%M%S')}"))
    parser.add_argument("--rehearse", action="store_true", help="try this script without a GPU")
    arguments = parser.parse_args()
    title = "A rehearsal with no GPU. None of this is a GPU result."
    if not arguments.rehearse:
        import torch

        if not torch.cuda.is_available() or emulated_cuda.is_on():
            parser.error(
                "torch finds no real GPU here. `raypipe doctor` says why, and `make test-emulated` needs none."
            )
        title = f"torch {torch.__version__}, GPUs: {torch.cuda.device_count()}"
    folder = arguments.out.absolute()
    sys.exit(0 if run_parts(list_parts(folder, arguments.rehearse), folder, title) else 1)


if __name__ == "__main__":
    main()
