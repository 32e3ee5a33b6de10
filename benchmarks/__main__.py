"""Find each peer's best settings, then time all contenders in turn, several times, on the same rows."""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.chat_peers import Method
from benchmarks.comparison import WARMUP_STEPS, compare, describe_hardware
from benchmarks.contenders import time_peer, time_raypipe
from benchmarks.peer_search import find_best_chat_peer, find_best_pipelining, find_best_unsplit
from benchmarks.peers import Peer, have_different_lengths
from benchmarks.slow_link import limited_link, parse_rate
from benchmarks.workloads import NUM_DEVICES, RECIPES, BenchmarkWorkload, Corpus, Timing

Contenders = dict[str, Callable[[], Timing]]
"""The function that times each contender, by its label. raypipe comes first."""

_PEERS = ("fsdp2", "fsdp2-whole", "pipelining", "ddp", "one")
_CHAT_METHODS: dict[str, Method] = {
    "fsdp2": "FSDP2",
    "fsdp2-whole": "FSDP2 without resharding",
    "ddp": "DistributedDataParallel",
    "one": "One process",
}
_WITHOUT_CPU_KERNELS = {"RAYPIPE_CPU_KERNELS": "0"}


def main() -> None:
    """Print a table that compares the contenders for each workload."""
    args = _parse_args()
    corpus = Corpus(args.data, args.length)
    for name in args.workloads:
        recipe = RECIPES[name]
        recipe = recipe._replace(
            model=args.model or recipe.model,
            batch=args.batch or recipe.batch,
            precision=args.precision or recipe.precision,
        )
        with tempfile.TemporaryDirectory() as folder:
            workload = recipe.make_workload(corpus, WARMUP_STEPS + args.steps, args.device, Path(folder, "rows.jsonl"))
            title = (
                f"{name}: {recipe.model}, {recipe.batch} rows of {args.data or 'the Python manual'}, "
                f"{recipe.precision}, {describe_hardware(args.device)}, torch {torch.__version__}"
            )
            if args.link:
                title += f", over {args.link}"
            compare(_choose_contenders(workload, recipe.is_chat, args), args.rounds, title)


def _parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=RECIPES, default=list(RECIPES), help="default: all")
    parser.add_argument(
        "--data", type=Path, help="a folder with gsm8k/, wikitext-2/ and glue/; default: Python's own manual"
    )
    parser.add_argument("--model", help="another model of the workload's kind")
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=_PEERS, help="default: all that the workload has")
    parser.add_argument(
        "--lean-heap",
        nargs="+",
        choices=_PEERS,
        default=(),
        metavar="PEER",
        help="on CPUs, have these peers give large blocks back to the system, if they otherwise run out of memory",
    )
    parser.add_argument(
        "--link",
        type=parse_rate,
        metavar="RATE",
        help="hold the loopback interface to this, such as 1gbit, with tc; only as root of a network namespace",
    )
    parser.add_argument("--batch", type=int, help="a multiple of 4; default: the workload's own")
    parser.add_argument("--length", type=int, default=128, help="the tokens in a block of running text")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: the workload's own")
    parser.add_argument(
        "--steps", type=int, default=4, help=f"timed in each run, after {WARMUP_STEPS} to warm up; default: 4"
    )
    parser.add_argument("--rounds", type=int, default=3, help="how often each contender is timed; default: 3")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.batch is not None and args.batch % 4 != 0:
        parser.error(f"--batch {args.batch} does not divide into 4 micro-batches. Give a multiple of 4.")
    return args


def _choose_contenders(workload: BenchmarkWorkload, is_chat: bool, args: argparse.Namespace) -> Contenders:
    """Search for the settings of the peers that `args` names, over the same link as they will be timed."""
    kinds, link = args.peers, args.link
    contenders: Contenders = {"raypipe": partial(time_raypipe, workload)}
    if workload.device == "cuda" and torch.cuda.device_count() < NUM_DEVICES:
        print("With one GPU, only one process can take part beside raypipe.")
        kinds = [kind for kind in kinds if kind == "one"]
        contenders = {
            "raypipe, one stage": partial(time_raypipe, workload, stages=1),
            "raypipe, two stages that share the GPU": partial(time_raypipe, workload, gpus_per_stage=0.5),
        }
    with limited_link(link):
        for kind in kinds:
            peer_workload = replace(workload, has_lean_heap=kind in args.lean_heap)
            peer = _find_best_peer(peer_workload, is_chat, kind)
            if peer is not None:
                contenders[str(peer)] = partial(time_peer, peer, peer_workload)

    if link is not None:
        label, unlimited = next(iter(contenders.items()))
        contenders = {label: partial(_time_over_link, run, link) for label, run in contenders.items()}
        contenders[f"{label}, with no limit on the link"] = unlimited
    elif workload.device == "cpu":
        contenders["raypipe, without its kernels for CPUs"] = partial(_time_without_cpu_kernels, workload)
    return contenders


def _find_best_peer(workload: BenchmarkWorkload, is_chat: bool, kind: str) -> Peer | None:
    """Return the fastest peer of a kind, or None if the workload has none of it."""
    processes = 1 if kind == "one" else NUM_DEVICES
    if is_chat:
        return find_best_chat_peer(workload, _CHAT_METHODS[kind], processes) if kind in _CHAT_METHODS else None
    if kind == "pipelining":
        return find_best_pipelining(workload)
    if kind.startswith("fsdp2"):
        return None
    return find_best_unsplit(workload, processes, sort_by_length=have_different_lengths(workload.read_examples()))


def _time_over_link(run: Callable[[], Timing], link: str) -> Timing:
    with limited_link(link):
        return run()


def _time_without_cpu_kernels(workload: BenchmarkWorkload) -> Timing:
    with patch.dict(os.environ, _WITHOUT_CPU_KERNELS):
        return time_raypipe(workload)


if __name__ == "__main__":
    main()
