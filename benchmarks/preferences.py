"""Time DPO with LoRA beside TRL's `DPOTrainer`, and compare its memory with that of `causal_lm`. It needs TRL."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from benchmarks.rounds import format_mebibytes, format_spread, print_header, print_row, run_in_rounds
from benchmarks.tool_calls import MODEL
from benchmarks.workloads import write_jsonl
from raypipe.config import load_config
from raypipe.console.display import Display
from raypipe.engine.cpu_heap import FAST_HEAP
from raypipe.tasks.preference.sides import read_sides
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.validation import validate_config

PAIRS_FILE = "raschka-preferences/instruction-data-with-preference.json"
_BATCH = 8
_TRIAL_STEPS = 3
_CORES = 2


class Timing(NamedTuple):
    """One run."""

    seconds: float
    """From the start of the reference pass to the end of the last step."""
    peak_bytes: list[int]


class TrlSetup(NamedTuple):
    """One way to run TRL on the cores."""

    processes: int
    rows: int
    precompute: bool

    def __str__(self) -> str:
        where = "one process" if self.processes == 1 else "DistributedDataParallel"
        return f"TRL, {where}, {self.rows} in a micro-batch, reference {'first' if self.precompute else 'in each step'}"


def main() -> None:
    """Print a table for each precision."""
    parser = argparse.ArgumentParser("python -m benchmarks.preferences", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=f"the folder that holds {PAIRS_FILE}")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    pairs = tokenize_pairs(args.data / PAIRS_FILE, args.steps * _BATCH)
    with tempfile.TemporaryDirectory() as scratch:
        for precision in args.precisions:
            _compare(Path(scratch), pairs, precision, args.rounds)


def tokenize_pairs(path: Path, count: int) -> list[dict[str, list[int]]]:
    """Return the first pairs of a file as raypipe tokenizes them, so that both trainers get the same tokens."""
    config = validate_config(load_config({"model": MODEL, "task": "dpo", "data.train": path}))
    examples = prepare(config, Display(), Purpose.INSPECT).workload.train
    pairs = []
    for index in range(count):
        chosen, rejected = read_sides(examples, index)
        start = chosen.target_positions[0]
        parts = {
            "prompt_ids": chosen.ids[:start],
            "chosen_ids": chosen.ids[start:],
            "rejected_ids": rejected.ids[start:],
        }
        pairs.append({name: ids.tolist() for name, ids in parts.items()})
    return pairs


def _compare(scratch: Path, pairs: list[Any], precision: str, rounds: int) -> None:
    """Choose TRL's fastest setup with one process and with two by short trials, and time those beside raypipe."""
    files = {name: scratch / f"{name}.jsonl" for name in ("pairs", "trial", "chats")}
    write_jsonl(files["pairs"], pairs)
    write_jsonl(files["trial"], pairs[: _TRIAL_STEPS * _BATCH])
    write_jsonl(files["chats"], [_as_chat(pair, side) for pair in pairs for side in ("chosen_ids", "rejected_ids")])

    dpo = partial(_time_raypipe, scratch, precision, "task=dpo", f"data.train={files['pairs']}", f"batch={_BATCH}")
    measurements = {"raypipe": dpo, "raypipe without shared prompts": partial(dpo, "data.auto_pack=false")}
    for processes in (_CORES, 1):
        sizes = [rows for rows in (1, 2, 4, 8) if rows * processes <= _BATCH]
        setups = [TrlSetup(processes, *choice) for choice in product(sizes, (False, True))]
        fastest = min(setups, key=lambda setup: _time_trl(files["trial"], precision, setup).seconds)
        measurements[str(fastest)] = partial(_time_trl, files["pairs"], precision, fastest)
    results = run_in_rounds(measurements, rounds)

    print_header(f"Trainer in {precision}", "Seconds", "Speed-up of raypipe", "Peak MiB of each process")
    for name, timings in results.items():
        ratios = [timing.seconds / own.seconds for timing, own in zip(timings, results["raypipe"], strict=True)]
        seconds = format_spread([timing.seconds for timing in timings])
        print_row(name, seconds, format_spread(ratios) * (name != "raypipe"), format_mebibytes(timings[-1].peak_bytes))
    chats = _time_raypipe(scratch, precision, "task=causal_lm", f"data.train={files['chats']}", f"batch={2 * _BATCH}")
    print_row("raypipe's `causal_lm` on both answers", "", "", format_mebibytes(chats.peak_bytes))


def _as_chat(pair: Any, side: str) -> dict[str, list[int]]:
    return {"input_ids": pair["prompt_ids"] + pair[side], "labels": [-100] * len(pair["prompt_ids"]) + pair[side]}


def _time_raypipe(scratch: Path, precision: str, *settings: str) -> Timing:
    """Run `raypipe train` on two stages, with no reference in its cache, and time it by the lines that it prints."""
    common = [f"model={MODEL}", "lora={r: 16, alpha: 32, merge: false}", "optimizer.lr=1e-4", "stages=2", "device=cpu"]
    common += [f"precision={precision}", f"frozen_precision={precision}"]
    for path in scratch.glob("cache/reference/*"):
        path.unlink()
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "raypipe", "train", *common, *settings, f"out={out}"]
        environment = os.environ | {"RAYPIPE_CACHE": str(scratch / "cache")}
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environment
        ) as process:
            lines = [(time.perf_counter(), line) for line in process.stderr or ()]
        if process.returncode:
            sys.exit("".join(line for _, line in lines))
        peaks = pd.read_parquet(Path(out, "stages.parquet")).groupby("stage")["peak_memory"].max()
    start, end = (next(when for when, line in lines if line.startswith(text)) for text in ("Writing to", "Saving step"))
    return Timing(end - start, list(peaks))


def _time_trl(pairs_file: Path, precision: str, setup: TrlSetup) -> Timing:
    """Run TRL with an equal share of the cores for each process, and with the allocator's fastest settings."""
    arguments = json.dumps([MODEL, str(pairs_file), _BATCH, precision, setup.rows, setup.precompute])
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--nproc-per-node={setup.processes}",
    ]
    environment = os.environ | FAST_HEAP.environment | {"OMP_NUM_THREADS": str(_CORES // setup.processes)}
    with tempfile.TemporaryDirectory() as cache:  # TRL keeps the reference's values there
        command = [*launcher, "-m", "benchmarks.trl_dpo", arguments]
        environment |= {"HF_DATASETS_CACHE": cache, "HF_HUB_OFFLINE": "1"}
        process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        sys.exit(process.stderr)
    result = json.loads(next(line for line in process.stdout.splitlines() if line.startswith('{"seconds"')))
    print(f"{setup}: {result['seconds']:.1f} s", file=sys.stderr, flush=True)
    return Timing(result["seconds"], [result["peak"]])


if __name__ == "__main__":
    main()
