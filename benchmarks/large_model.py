"""Time LoRA on a model of a Qwen2.5's shape, with random weights, beside peft in one process and under FSDP2."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.chat_peers import ChatPeer
from benchmarks.comparison import WARMUP_STEPS, compare, describe_hardware
from benchmarks.contenders import time_peer, time_raypipe
from benchmarks.peer_search import rank_by_speed
from benchmarks.workloads import IGNORE_INDEX, BenchmarkWorkload, Timing, write_jsonl

_SIZE_NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "7B": dict(zip(_SIZE_NAMES, (152064, 3584, 18944, 28, 28), strict=True), num_key_value_heads=4),
    "0.5B": dict(zip(_SIZE_NAMES, (151936, 896, 4864, 24, 14), strict=True), num_key_value_heads=2),
    "tiny": dict(zip(_SIZE_NAMES, (512, 32, 64, 2, 4), strict=True), num_key_value_heads=2),
}
"""The sizes of two Qwen2.5 models, and of one that only serves to try this script."""
SHORTEST_ROW = 200
LONGEST_ROW = 1024
PROMPT_SHARE = 0.4
BATCH = 16
LORA_RANK = 16
SMALL_CARD_GIB = 22.5
"""The memory that a card of 24 GB offers."""


def main() -> None:
    """Print a table that compares the contenders on this machine's GPUs."""
    parser = argparse.ArgumentParser("python -m benchmarks.large_model", description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help=f"timed in each run, after {WARMUP_STEPS} to warm up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4], help="the peers' micro-batch sizes to try")
    parser.add_argument("--shape", choices=SHAPES, default="7B")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for trying this script")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU.")
    with tempfile.TemporaryDirectory() as folder:
        config = Qwen2Config(**SHAPES[args.shape])
        workload = make_workload(Path(folder), config, WARMUP_STEPS + args.steps, args.device)
        hardware = describe_hardware(args.device)
        title = f"Qwen2.5's {args.shape} shape, LoRA, {BATCH} rows, {hardware}, torch {torch.__version__}"
        compare(_choose_contenders(workload, args.rows), args.rounds, title)


def make_workload(folder: Path, config: Qwen2Config, steps: int, device: str) -> BenchmarkWorkload:
    """Write a model with random bf16 weights, and rows of random tokens whose first part has no labels."""
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="4GB")
    torch.cuda.empty_cache()

    rng = np.random.default_rng(0)
    examples = []
    for length in rng.integers(SHORTEST_ROW, LONGEST_ROW + 1, steps * BATCH):
        input_ids = rng.integers(config.vocab_size, size=length)
        labels = np.where(np.arange(length) < PROMPT_SHARE * length, IGNORE_INDEX, input_ids)
        examples.append({"input_ids": input_ids.tolist(), "labels": labels.tolist()})
    write_jsonl(folder / "rows.jsonl", examples)
    precision = "bf16" if device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return BenchmarkWorkload(
        str(folder), "causal_lm", folder / "rows.jsonl", BATCH, steps, device, precision, LORA_RANK
    )


def _choose_contenders(workload: BenchmarkWorkload, row_counts: list[int]) -> dict[str, Callable[[], Timing]]:
    """Find each peer's best micro-batch size, and return the function that times each contender."""
    num_gpus = torch.cuda.device_count() if workload.device == "cuda" else 1
    contenders: dict[str, Callable[[], Timing]] = {"raypipe": partial(time_raypipe, workload, stages=num_gpus)}
    candidate_groups = [[ChatPeer("FSDP2", num_gpus, rows) for rows in row_counts]]
    if num_gpus == 1:
        if workload.device == "cuda" and torch.cuda.mem_get_info()[0] > 2 * SMALL_CARD_GIB * 2**30:
            label = f"raypipe, two stages of {SMALL_CARD_GIB} GiB that share the GPU"
            memory = f"{SMALL_CARD_GIB}GiB"
            contenders[label] = partial(time_raypipe, workload, stages=2, gpus_per_stage=0.5, memory=memory)
        candidate_groups.append([ChatPeer("One process", 1, rows) for rows in row_counts])
    for candidates in candidate_groups:
        best = rank_by_speed(candidates, workload, steps=4)[0]
        contenders[str(best)] = partial(time_peer, best, workload)
    return contenders


if __name__ == "__main__":
    main()
