"""Find each peer's best setting, then time all contenders in turn, several times, on the same rows."""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypeVar
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks.contenders import layouts, time_peers, time_raypipe
from benchmarks.peers import V_SHAPED, Peer, Pipelining, Unsplit
from benchmarks.workload import DEVICES, Timing, Workload, write_blocks
from raypipe.models.products import uses_onednn
from raypipe.runtime.actors import CPU_ALLOCATOR

P = TypeVar("P", Pipelining, Unsplit)
WARM_UP = 3
FINALISTS = 3


def main() -> None:
    options = parse()
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(
            options.model, Path(folder, "rows.jsonl"), options.batch, options.device, WARM_UP + options.steps
        )
        write_blocks(tokens, options.length, workload.batch * workload.steps, workload.rows)
        contenders = choose_contenders(workload)
        runs: dict[str, list[Timing]] = {name: [] for name in contenders}
        for repeat in range(options.repeats):
            for name in list(contenders)[:: -1 if repeat % 2 else 1]:
                runs[name].append(contenders[name]())
                print(f"Round {repeat + 1}: {pace(runs[name][-1]):.3f} s  {name}", flush=True)
    cuda = options.device == "cuda"
    where = (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        if cuda
        else f"{len(os.sched_getaffinity(0))} cores"
    )
    print(f"\n{options.model}, {options.batch} x {options.length} tokens, {where}, torch {torch.__version__}\n")
    report(runs, options.batch * options.length)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model, as the peers are cut by hand")
    parser.add_argument("--text", type=Path, help="default: Python's own reference manual")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3, help=f"timed in each run, after {WARM_UP} to warm up")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def choose_contenders(workload: Workload) -> dict[str, Callable[[], Timing]]:
    counts = [count for count in (1, 2, 4, 8, 16) if workload.batch % count == 0]
    peers: list[Peer] = [*fastest([Unsplit(1, count) for count in counts[:3]], workload)[:1]]
    contenders: dict[str, Callable[[], Timing]] = {"raypipe": partial(time_raypipe, workload)}
    if workload.device == "cuda" and torch.cuda.device_count() < DEVICES:
        print("With one GPU, only one process can take part beside raypipe.")
        contenders = {
            "raypipe, one stage": partial(time_raypipe, workload, stages=1),
            "raypipe, one stage, agg 1": partial(time_raypipe, workload, stages=1, agg=1),
            "raypipe, two stages sharing the GPU": partial(time_raypipe, workload, gpus_per_stage=0.5),
        }
    else:
        peers += fastest([Unsplit(DEVICES, count) for count in counts[:2]], workload)[:1]
        # First the schedule and the cuts, then the micro-batch count for the best few.
        shortlist = fastest(layouts(AutoConfig.from_pretrained(workload.model).n_layer, 4), workload)[:FINALISTS]
        variants = [replace(each, micro_batches=count) for each in shortlist for count in counts[1:]]
        allowed = [each for each in variants if each.schedule != V_SHAPED[1] or each.micro_batches >= 2 * DEVICES]
        peers += fastest(allowed, workload)[:2]
    contenders |= {str(peer): partial(time_one, peer, workload, {}) for peer in peers}
    if workload.device == "cpu":
        if uses_onednn():
            contenders["raypipe, on the peers' matrix library"] = partial(time_without_onednn, workload)
        tuned = {f"{peer}, with raypipe's allocator settings": peer for peer in peers[2:3]}
        contenders |= {name: partial(time_one, peer, workload, CPU_ALLOCATOR) for name, peer in tuned.items()}
    return contenders


def fastest(peers: Sequence[P], workload: Workload) -> list[P]:
    """In order of their best step in a short trial."""
    seconds = {}
    for peer, timing in zip(peers, time_peers(list(peers), replace(workload, steps=3)), strict=True):
        seconds[peer] = min(timing.seconds)
        print(f"Trial: {seconds[peer]:.3f} s  {peer}", flush=True)
    return sorted(seconds, key=seconds.__getitem__)


def time_one(peer: Peer, workload: Workload, environment: dict[str, str]) -> Timing:
    (timing,) = time_peers([peer], workload, environment)
    return timing


def time_without_onednn(workload: Workload) -> Timing:
    with patch.dict(os.environ, RAYPIPE_ONEDNN="0"):
        return time_raypipe(workload)


def pace(timing: Timing) -> float:
    return statistics.mean(timing.seconds[WARM_UP:])


def report(runs: dict[str, list[Timing]], tokens: int) -> None:
    paces = {name: [pace(timing) for timing in timings] for name, timings in runs.items()}
    first, ours = next(iter(paces.items()))
    print(f"| Contender | Seconds a step | Tokens a second | Speed-up of {first} | Mean loss |\n{'| --- ' * 5}|")
    for name, seconds in paces.items():
        ratios = [theirs / own for theirs, own in zip(seconds, ours, strict=True)]
        loss = statistics.mean(loss for timing in runs[name] for loss in timing.losses)
        speed = tokens / statistics.median(seconds)
        print(f"| {name} | {spread(seconds)} | {speed:,.0f} | {'' if name == first else spread(ratios)} | {loss:.2f} |")
    print("\nMedians over the rounds, with the least and the most. A speed-up compares two runs of the same round.")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):#.3g} ({min(values):#.3g} to {max(values):#.3g})"


if __name__ == "__main__":
    main()
