"""Find each peer's best settings, then time all contenders in turn, several times, on the same rows."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.comparison import WARMUP_STEPS, compare, describe_hardware
from benchmarks.contenders import time_peer, time_raypipe
from benchmarks.peer_search import find_best_pipelining, find_best_unsplit
from benchmarks.peers import Peer, UnsplitPeer, have_different_lengths
from benchmarks.workloads import NUM_DEVICES, RECIPES, BenchmarkWorkload, Corpus, Timing
from raypipe.engine.cpu_heap import FAST_HEAP


def main() -> None:
    """Print a table that compares the contenders for each workload."""
    args = _parse_args()
    corpus = Corpus(args.data, args.length)
    for name in args.workloads:
        recipe = RECIPES[name]
        recipe = recipe._replace(batch=args.batch or recipe.batch, precision=args.precision or recipe.precision)
        with tempfile.TemporaryDirectory() as folder:
            workload = recipe.make_workload(corpus, WARMUP_STEPS + args.steps, args.device, Path(folder, "rows.jsonl"))
            title = (
                f"{name}: {recipe.model}, {recipe.batch} rows of {args.data or 'the Python manual'}, "
                f"{recipe.precision}, {describe_hardware(args.device)}, torch {torch.__version__}"
            )
            compare(_choose_contenders(workload), args.rounds, title)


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
        contenders[f"{peer}, raypipe's allocator"] = partial(time_peer, peer, workload, FAST_HEAP.environment)
    if workload.device == "cpu":
        contenders["raypipe, on the peers' matrix library"] = partial(_time_raypipe_without_onednn, workload)
    return contenders


def _time_raypipe_without_onednn(workload: BenchmarkWorkload) -> Timing:
    """Time raypipe on torch's default matrix library. It gets a separate cache, since the planner's timings differ."""
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, RAYPIPE_ONEDNN="0", RAYPIPE_CACHE=cache):
        return time_raypipe(workload)


if __name__ == "__main__":
    main()
