"""Find each peer's best setting, then time all contenders in turn, several times, on the same rows."""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.contenders import time_peer, time_raypipe
from benchmarks.peers import Peer, Unsplit
from benchmarks.rounds import in_turns, mebibytes, print_header, print_row, spread
from benchmarks.settings import best_pipelining, best_unsplit
from benchmarks.workloads import DEVICES, RECIPES, Corpus, Timing, Workload
from raypipe.runtime.launcher import CPU_ALLOCATOR

WARM_UP = 2
Contenders = dict[str, Callable[[], Timing]]


def main() -> None:
    options = parse()
    for name in options.workloads:
        recipe = RECIPES[name]
        recipe = recipe._replace(batch=options.batch or recipe.batch, precision=options.precision or recipe.precision)
        with tempfile.TemporaryDirectory() as folder:
            corpus, steps = Corpus(options.data, options.length), WARM_UP + options.steps
            workload = recipe.write(corpus, steps, options.device, Path(folder, "rows.jsonl"))
            contenders = {label: partial(announced, label, run) for label, run in contenders_for(workload).items()}
            runs = in_turns(contenders, options.rounds)
        print(f"\n{name}: {recipe.model}, {recipe.batch} rows of {options.data or 'the Python manual'}, ", end="")
        print(f"{recipe.precision}, {machine(options.device)}, torch {torch.__version__}")
        report(runs)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--data", type=Path, help="a folder with wikitext-2/ and glue/; default: Python's own manual")
    parser.add_argument("--batch", type=int, help="a multiple of 4; default: the workload's own")
    parser.add_argument("--length", type=int, default=128, help="of a block of running text")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: the workload's own")
    parser.add_argument("--steps", type=int, default=3, help=f"timed in each run, after {WARM_UP} to warm up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if (options.batch or 0) % 4:
        parser.error(f"--batch {options.batch} does not divide into 4 micro-batches. Give a multiple of 4.")
    return options


def contenders_for(workload: Workload) -> Contenders:
    alone = best_unsplit(workload, 1)
    if workload.device == "cuda" and torch.cuda.device_count() < DEVICES:
        print("With one GPU, only one process can take part beside raypipe.")
        return {
            "raypipe, one stage": partial(time_raypipe, workload, stages=1),
            "raypipe, two stages that share the GPU": partial(time_raypipe, workload, gpus_per_stage=0.5),
            str(alone): partial(time_peer, alone, workload),
        }
    peers: list[Peer] = [best_pipelining(workload), best_unsplit(workload, DEVICES), alone]
    contenders: Contenders = {"raypipe": partial(time_raypipe, workload)}
    contenders |= {str(peer): partial(time_peer, peer, workload) for peer in peers}
    if len({len(row["input_ids"]) for row in workload.read()}) > 1:
        sorting = Unsplit(DEVICES, 2, sorts=True)
        contenders[f"{sorting}, raypipe's allocator"] = partial(time_peer, sorting, workload, CPU_ALLOCATOR)
    if workload.device == "cpu":
        contenders |= {
            f"{each}, raypipe's allocator": partial(time_peer, each, workload, CPU_ALLOCATOR) for each in peers
        }
        contenders["raypipe, on the peers' matrix library"] = partial(time_on_torch_alone, workload)
    return contenders


def time_on_torch_alone(workload: Workload) -> Timing:
    """With a cache of its own, since the planner's timings differ."""
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, RAYPIPE_ONEDNN="0", RAYPIPE_CACHE=cache):
        return time_raypipe(workload)


def announced(name: str, run: Callable[[], Timing]) -> Timing:
    timing = run()
    print(
        f"Run: {pace(timing):.3f} s  {name}{f', forecast {timing.forecast:.3f} s' * bool(timing.forecast)}", flush=True
    )
    return timing


def pace(timing: Timing) -> float:
    return statistics.mean(timing.seconds[WARM_UP:])


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{len(os.sched_getaffinity(0))} cores"


def report(runs: dict[str, list[Timing]]) -> None:
    """A speed-up compares two runs of the same round."""
    first, ours = next(iter(runs.items()))
    print_header("Contender", "Seconds a step", f"Speed-up of {first}", "Peak MiB, by device", "Mean loss")
    for name, timings in runs.items():
        ratios = "" if name == first else spread([pace(a) / pace(b) for a, b in zip(timings, ours, strict=True)])
        memory = mebibytes(map(max, zip(*(each.memory for each in timings), strict=True)))
        loss = statistics.mean(loss for each in timings for loss in each.losses)
        print_row(name, spread([*map(pace, timings)]), ratios, memory, f"{loss:.2f}")
    print()


if __name__ == "__main__":
    main()
