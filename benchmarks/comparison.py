"""Timing contenders in turn, and printing the table that compares them."""

import os
import statistics
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from benchmarks.rounds import format_mebibytes, format_spread, print_header, print_row, run_in_rounds
from benchmarks.workloads import Timing

WARMUP_STEPS = 2


def compare(contenders: Mapping[str, Callable[[], Timing]], rounds: int, title: str) -> None:
    """Time each contender in every round, and print a row for it.

    A speed-up compares its run with the first contender's run of the same round.
    """
    timings = run_in_rounds({label: partial(_run_and_print, label, run) for label, run in contenders.items()}, rounds)
    baseline = next(iter(timings))
    baseline_seconds = [_mean_step_seconds(run) for run in timings[baseline]]
    print(f"\n{title}")
    speedup_column = f"Speed-up of {baseline}"
    print_header("Contender", "Seconds a step", speedup_column, "Peak MiB, by device", "Loss", "Forecast / measured")
    for label, runs in timings.items():
        seconds = [_mean_step_seconds(run) for run in runs]
        speedup = ""
        if label != baseline:
            speedup = format_spread([theirs / ours for theirs, ours in zip(seconds, baseline_seconds, strict=True)])
        peak_bytes = np.max([run.peak_bytes for run in runs], axis=0)
        mean_loss = np.mean([run.losses for run in runs])
        forecast = ""
        if runs[0].forecast_seconds:
            forecast = format_spread([run.forecast_seconds / _mean_step_seconds(run) for run in runs])
        print_row(label, format_spread(seconds), speedup, format_mebibytes(peak_bytes), f"{mean_loss:.2f}", forecast)
    print()


def describe_hardware(device: str) -> str:
    """Return the number and kind of this machine's GPUs, or its number of cores."""
    if device == "cuda":
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{len(os.sched_getaffinity(0))} cores"


def _run_and_print(label: str, run: Callable[[], Timing]) -> Timing:
    timing = run()
    line = f"Run: {_mean_step_seconds(timing):.3f} s, {format_mebibytes(timing.peak_bytes)} MiB  {label}"
    if timing.forecast_seconds:
        line += f", forecast {timing.forecast_seconds:.3f} s, {format_mebibytes(timing.forecast_bytes)} MiB"
    print(line, flush=True)
    return timing


def _mean_step_seconds(timing: Timing) -> float:
    return statistics.mean(timing.seconds[WARMUP_STEPS:])
