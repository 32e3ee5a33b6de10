"""Compare a sweep of LoRA trials on one shared pipeline with the same trials one after another."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil
from safetensors.numpy import load_file

from benchmarks.rounds import format_mebibytes, format_spread, print_header, print_row, run_in_rounds
from benchmarks.tool_calls import MODEL

_SETTINGS = (
    "task=causal_lm",
    "data.columns={prompt: question, completion: answer}",
    "data.as_chat=true",
    "lora.merge=false",
    "batch=2",
    "agg=2",
    "stages=2",
)
_SIX_TRIALS = ("sweep.optimizer.lr=[1e-4,3e-4,1e-3]", "sweep.lora.r=[8,16]")
_ONE_TRIAL = ("sweep.optimizer.lr=[1e-4]", "sweep.lora.r=[16]")
_SHARED = ("search.share=true",)
_ALONE = ("search.share=false", "search.parallel=1")
_SAMPLE_SECONDS = 1.0


class SweepOutcome(NamedTuple):
    """One run of the command."""

    seconds: float
    folder: Path
    peak_bytes: int
    """The most that all its processes held at once, with shared pages counted once. 0 if that was not sampled."""

    def read_stages(self) -> pd.DataFrame:
        """Return the stages.parquet of all its trials."""
        return pd.concat(map(pd.read_parquet, self.folder.glob("*/stages.parquet")))


def main() -> None:
    """Print the table of speed, or that of memory."""
    parser = argparse.ArgumentParser("python -m benchmarks.shared_sweep", description=__doc__)
    parser.add_argument("part", choices=["speed", "memory"])
    parser.add_argument("train", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep-cache", action="store_true", help="let each kind of sweep fill its cache first")
    args = parser.parse_intermixed_args()
    settings = [f"model={MODEL}", f"data.train={args.train}", "steps=24", *_SETTINGS, *args.overrides]
    with tempfile.TemporaryDirectory() as scratch:
        if args.part == "speed":
            _compare_speed(Path(scratch), settings, args.rounds, args.keep_cache)
        else:
            _compare_memory(Path(scratch), settings)


def _compare_speed(scratch: Path, settings: list[str], rounds: int, keeps_cache: bool) -> None:
    cache = scratch / "cache" if keeps_cache else None
    measurements = {}
    for name, mode in (("Shared", _SHARED), ("One after another", _ALONE)):
        measurements[name] = partial(_run_sweep, scratch, [*settings, *_SIX_TRIALS, *mode], cache)
        if keeps_cache:
            _run_sweep(scratch, [*settings, *_SIX_TRIALS, *mode, "steps=1"], cache)
    results = run_in_rounds(measurements, rounds)

    print_header("Trials", "Seconds", "Of which training", "Idle %, on the idler stage", "Speed-up of sharing")
    for name, outcomes in results.items():
        training = [pd.read_parquet(outcome.folder / "results.parquet")["total_time"].sum() for outcome in outcomes]
        ratios = [outcome.seconds / shared.seconds for outcome, shared in zip(outcomes, results["Shared"], strict=True)]
        print_row(
            name,
            format_spread([outcome.seconds for outcome in outcomes]),
            format_spread(training),
            format_spread([100 * _find_idle_share(outcome.read_stages()) for outcome in outcomes]),
            format_spread(ratios) * (name != "Shared"),
        )
    difference = max(map(_find_largest_difference, *results.values()))
    print(f"\nThe largest difference in an adapter's weight or a step's loss: {difference:g}")


def _find_idle_share(stages: pd.DataFrame) -> float:
    idle_seconds = (stages["idle"] * stages["step_seconds"]).groupby(stages["stage"]).sum()
    return float((idle_seconds / stages.groupby("stage")["step_seconds"].sum()).max())


def _find_largest_difference(first: SweepOutcome, second: SweepOutcome) -> float:
    differences = []
    for trial in pd.read_parquet(first.folder / "results.parquet")["trial"]:
        folders = [outcome.folder / trial for outcome in (first, second)]
        weights, other_weights = (load_file(folder / "adapter/adapter_model.safetensors") for folder in folders)
        differences += [abs(weights[name] - other_weights[name]).max() for name in weights]
        losses, other_losses = (pd.read_parquet(folder / "steps.parquet")["loss"] for folder in folders)
        differences.append((losses - other_losses).abs().max())
    return float(max(differences))


def _compare_memory(scratch: Path, settings: list[str]) -> None:
    print_header("Trials", "Peak MiB of each stage", "Their sum", "Peak MiB of all processes")
    for name, trials in (("One", [*_ONE_TRIAL, *_ALONE]), ("Six, shared", [*_SIX_TRIALS, *_SHARED])):
        outcome = _run_sweep(scratch, [*settings, *trials], cache=None, samples_memory=True)
        peaks = outcome.read_stages().groupby("stage")["peak_memory"].max()
        print_row(name, *map(format_mebibytes, (peaks, [peaks.sum()], [outcome.peak_bytes])))


def _run_sweep(
    scratch: Path, settings: Sequence[str], cache: Path | None, samples_memory: bool = False
) -> SweepOutcome:
    """Time the whole command. Without `cache` it starts with an empty one."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [sys.executable, "-m", "raypipe", "sweep", *settings, f"out={folder / 'sweep'}"]
    environment = os.environ | {"RAYPIPE_CACHE": str(cache or folder / "cache")}
    peak_bytes = 0
    start = time.perf_counter()
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as sweep:
        while samples_memory and sweep.poll() is None:
            peak_bytes = max(peak_bytes, _measure_family(sweep.pid))
            time.sleep(_SAMPLE_SECONDS)
    seconds = time.perf_counter() - start
    if sweep.returncode or set(pd.read_parquet(folder / "sweep/results.parquet")["status"]) != {"done"}:
        sys.exit((folder / "log").read_text())
    return SweepOutcome(seconds, folder / "sweep", peak_bytes)


def _measure_family(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


if __name__ == "__main__":
    main()
