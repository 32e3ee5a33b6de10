"""Find each peer's best settings, then time all contenders in turn, several times, on the same rows."""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.contenders import time_peer, time_raypipe
from benchmarks.peer_search import find_best_pipelining, find_best_unsplit
from benchmarks.peers import Peer, UnsplitPeer, have_different_lengths
from benchmarks.rounds import format_mebibytes, format_spread, print_header, print_row, run_in_rounds
from benchmarks.workloads import NUM_DEVICES, RECIPES, BenchmarkWorkload, Corpus, Timing
from raypipe.ops.cpu import ALLOCATOR_ENVIRONMENT

WARMUP_STEPS = 2


def main() -> None:
    """Print a table that compares the contenders for each workload."""
    args = _parse_args()
    corpus = Corpus(args.data, args.length)
    for name in args.workloads:
        recipe = RECIPES[name]
        recipe = recipe._replace(batch=args.batch or recipe.batch, precision=args.precision or recipe.precision)
        with tempfile.TemporaryDirectory() as folder:
            workload = recipe.make_workload(corpus, WARMUP_STEPS + args.steps, args.device, Path(folder, "rows.jsonl"))
            contenders = _choose_contenders(workload)
            measurements = {label: partial(_run_and_print, label, run) for label, run in contenders.items()}
            timings = run_in_rounds(measurements, args.rounds)
        print(
            f"\n{name}: {recipe.model}, {recipe.batch} rows of {args.data or 'the Python manual'}, "
            f"{recipe.precision}, {_describe_hardware(args.device)}, torch {torch.__version__}"
        )
        _print_comparison(timings)


def _parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--data", type=Path, help="a folder with wikitext-2/ and glue/; default: Python's own manual")
    parser.add_argument("--batch", type=int, help="a multiple of 4; default: the workload's own")
    parser.add_argument("--length", type=int, default=128, help="the tokens in a block of running text")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: the workload's own")
    parser.add_argument("--steps", type=int, default=3, help=f"timed in each run, after {WARMUP_STEPS} to warm up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.batch is not None and args.batch % 4 != 0:
        parser.error(f"--batch {args.batch} does not divide into 4 micro-batches. Give a multiple of 4.")
    return args


def _choose_contenders(workload: BenchmarkWorkload) -> dict[str, Callable[[], Timing]]:
    """Search for the peers' settings, and return the function that times each contender. raypipe comes first."""
    one_process = find_best_unsplit(workload, processes=1)
    if workload.device == "cuda" and torch.cuda.device_count() < NUM_DEVICES:
        print("With one GPU, only one process can take part beside raypipe.")
        return {
            "raypipe, one stage": partial(time_raypipe, workload, stages=1),
            "raypipe, two stages that share the GPU": partial(time_raypipe, workload, gpus_per_stage=0.5),
            str(one_process): partial(time_peer, one_process, workload),
        }

    peers: list[Peer] = [find_best_pipelining(workload), find_best_unsplit(workload, NUM_DEVICES), one_process]
    contenders: dict[str, Callable[[], Timing]] = {"raypipe": partial(time_raypipe, workload)}
    for peer in peers:
        contenders[str(peer)] = partial(time_peer, peer, workload)

    # The remaining contenders show how much of raypipe's lead comes from optimizations that a peer could copy.
    peers_with_allocator: list[Peer] = []
    if have_different_lengths(workload.read_examples()):
        peers_with_allocator.append(UnsplitPeer(NUM_DEVICES, micro_batches=2, sort_by_length=True))
    if workload.device == "cpu":
        peers_with_allocator.extend(peers)
    for peer in peers_with_allocator:
        contenders[f"{peer}, raypipe's allocator"] = partial(time_peer, peer, workload, ALLOCATOR_ENVIRONMENT)
    if workload.device == "cpu":
        contenders["raypipe, on the peers' matrix library"] = partial(_time_raypipe_without_onednn, workload)
    return contenders


def _time_raypipe_without_onednn(workload: BenchmarkWorkload) -> Timing:
    """Time raypipe on torch's default matrix library. It gets a separate cache, since the planner's timings differ."""
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, RAYPIPE_ONEDNN="0", RAYPIPE_CACHE=cache):
        return time_raypipe(workload)


def _run_and_print(label: str, run: Callable[[], Timing]) -> Timing:
    timing = run()
    line = f"Run: {_mean_step_seconds(timing):.3f} s  {label}"
    if timing.forecast_seconds:
        line += f", forecast {timing.forecast_seconds:.3f} s"
    print(line, flush=True)
    return timing


def _mean_step_seconds(timing: Timing) -> float:
    return statistics.mean(timing.seconds[WARMUP_STEPS:])


def _describe_hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{len(os.sched_getaffinity(0))} cores"


def _print_comparison(timings: dict[str, list[Timing]]) -> None:
    """Print a row for each contender. A speed-up compares its run with the first contender's run of the same round."""
    baseline = next(iter(timings))
    baseline_seconds = [_mean_step_seconds(run) for run in timings[baseline]]
    print_header("Contender", "Seconds a step", f"Speed-up of {baseline}", "Peak MiB, by device", "Mean loss")
    for label, runs in timings.items():
        seconds = [_mean_step_seconds(run) for run in runs]
        speedup = ""
        if label != baseline:
            speedup = format_spread([theirs / ours for theirs, ours in zip(seconds, baseline_seconds, strict=True)])
        peak_bytes = np.max([run.peak_bytes for run in runs], axis=0)
        mean_loss = np.mean([run.losses for run in runs])
        print_row(label, format_spread(seconds), speedup, format_mebibytes(peak_bytes), f"{mean_loss:.2f}")
    print()


if __name__ == "__main__":
    main()
