"""Real models with rows cut from a text, for the benchmarks of the planner."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from benchmarks.workloads import MANUAL

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "bert": "google-bert/bert-base-uncased",
    "t5-small": "google-t5/t5-small",
}
ALGS = ["gpipe", "zero_bubble", "stale", "pipedream", "2bw", "msnag", "aggmsnag", "msnag_ws", "aggmsnag_ws"]
ALGS += [f"{name}_ga" for name in ALGS[2:] if name != "2bw"]
"""Each asynchronous algorithm under one of its names, after two schedules to compare with."""


def settings_for(name: str, folder: Path) -> dict[str, Any]:
    """distilgpt2 gets 8 x 128 tokens, BERT 16 rows of 24 to 80, and T5 8 x 256 with targets of 4."""
    tokens = AutoTokenizer.from_pretrained(MODELS[name])(MANUAL, verbose=False)["input_ids"]
    lengths = np.random.default_rng(0).integers(24, 81, 256).tolist()
    task, batch, rows = {
        "distilgpt2": ("causal_lm", 8, [{"input_ids": tokens[i * 128 :][:128]} for i in range(256)]),
        "bert": (
            "classification",
            16,
            [{"input_ids": tokens[i * 80 :][:n], "label": i % 2} for i, n in enumerate(lengths)],
        ),
        "t5-small": (
            "seq2seq",
            8,
            [{"input_ids": tokens[i * 256 :][:256], "labels": tokens[i * 256 + 256 :][:4]} for i in range(256)],
        ),
    }[name]
    path = folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": MODELS[name],
        "task": task,
        "data.train": str(path),
        "batch": batch,
        "stages": 2,
        "precision": "fp32",
    }
