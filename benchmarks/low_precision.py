"""Tune SmolLM2-135M on GSM8K in each way of holding its weights, and compare the evaluation losses."""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import raypipe
from benchmarks.rounds import print_header, print_row
from benchmarks.workloads import write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M"
FULL_LR = 1e-5
"""Most of this model's weights are over a hundred times as large, so rounding to the nearest bf16 undoes a step."""
LORA_LR = 5e-4
RUNS: dict[str, dict[str, Any]] = {
    "float32 AdamW": {"optimizer.lr": FULL_LR, "eval_at_start": True},
    "Six bytes": {
        "optimizer.lr": FULL_LR,
        "precision": "bf16",
        "weight_precision": "bf16",
        "optimizer.name": "adamw8bit",
    },
    "LoRA": {"optimizer.lr": LORA_LR, "precision": "bf16", "lora": True, "frozen_precision": "bf16"},
    "QLoRA": {"optimizer.lr": LORA_LR, "precision": "bf16", "lora": True, "frozen_precision": "nf4"},
}

Row = dict[str, list[int]]


def main() -> None:
    """Print a row for each run."""
    parser = argparse.ArgumentParser("python -m benchmarks.low_precision", description=__doc__)
    parser.add_argument("train", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("test", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--eval-rows", type=int, default=100)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_intermixed_args()
    train_rows = _tokenize(args.train, args.steps * args.batch)
    eval_rows = _tokenize(args.test, args.eval_rows)

    print_header("Run", "Learning rate", "Evaluation loss")
    with tempfile.TemporaryDirectory() as scratch:
        write_jsonl(Path(scratch, "train.jsonl"), train_rows)
        write_jsonl(Path(scratch, "eval.jsonl"), eval_rows)
        common = {
            "model": MODEL,
            "task": "causal_lm",
            "data": {"train": f"{scratch}/train.jsonl", "eval": f"{scratch}/eval.jsonl", "shuffle": False},
            "batch": args.batch,
            "steps": args.steps,
            "optimizer.schedule": "constant",
        }
        for name, changes in RUNS.items():
            result = raypipe.train(common | changes | {"out": f"{scratch}/{name}"}, args.overrides, quiet=True)
            *before, after = result.evals["eval_loss"]
            if before:
                print_row("Untrained", "", f"{before[0]:.4f}")
            print_row(name, f"{changes['optimizer.lr']:g}", f"{after:.4f}")
    loss = _train_with_nearest_rounding(train_rows, eval_rows, args.batch)
    print_row("AdamW, rounded to the nearest bf16", f"{FULL_LR:g}", f"{loss:.4f}")


def _tokenize(path: Path, count: int) -> list[Row]:
    """Return the first rows of a file, with labels on the answers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = []
    with path.open(encoding="utf-8") as file:
        for record in map(json.loads, islice(file, count)):
            prompt = tokenizer.encode(record["question"] + "\n")
            answer = [*tokenizer.encode(record["answer"]), tokenizer.eos_token_id]
            rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def _train_with_nearest_rounding(train_rows: list[Row], eval_rows: list[Row], batch: int) -> float:
    """Return the evaluation loss of a plain loop that is in float32, but rounds its matrices after each step."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False).train()
    optimizer = torch.optim.AdamW(model.parameters(), FULL_LR, weight_decay=0, fused=True)
    for start in range(0, len(train_rows), batch):
        _compute_mean_loss(model, train_rows[start : start + batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.data.copy_(weight.data.bfloat16())
    with torch.no_grad():
        return float(_compute_mean_loss(model.eval(), eval_rows))


def _compute_mean_loss(model: Any, rows: list[Row]) -> torch.Tensor:
    total = torch.zeros(())
    count = 0
    for row in rows:
        targets = torch.tensor(row["labels"][1:])
        logits = model(torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        total = total + F.cross_entropy(logits, targets, reduction="sum")
        count += int((targets != -100).sum())
    return total / count


if __name__ == "__main__":
    main()
