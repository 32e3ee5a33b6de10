"""The models, data and algorithms that the benchmarks of raypipe alone share."""

from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from benchmarks.workloads import PYTHON_MANUAL, Example, write_jsonl

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "bert": "google-bert/bert-base-uncased",
    "t5-small": "google-t5/t5-small",
}
ALGORITHMS = [
    "gpipe",
    "zero_bubble",
    "stale",
    "pipedream",
    "2bw",
    "msnag",
    "aggmsnag",
    "msnag_ws",
    "aggmsnag_ws",
    "stale_ga",
    "pipedream_ga",
    "msnag_ga",
    "aggmsnag_ga",
    "msnag_ws_ga",
    "aggmsnag_ws_ga",
]
"""Two synchronous schedules to compare with, and then each asynchronous algorithm under one of its names."""

_NUM_EXAMPLES = 256


def make_settings(name: str, folder: Path) -> dict[str, Any]:
    """Write examples from Python's manual to `folder`, and return the settings that train `MODELS[name]` on them."""
    task, batch, make_examples = _CASES[name]
    tokens = AutoTokenizer.from_pretrained(MODELS[name])(PYTHON_MANUAL, verbose=False)["input_ids"]
    path = folder / f"{name}.jsonl"
    write_jsonl(path, make_examples(tokens))
    return {
        "model": MODELS[name],
        "task": task,
        "data.train": str(path),
        "batch": batch,
        "stages": 2,
        "precision": "fp32",
    }


def _make_causal_lm_examples(tokens: list[int]) -> list[Example]:
    """Return blocks of 128 tokens."""
    return [{"input_ids": tokens[start : start + 128]} for start in range(0, _NUM_EXAMPLES * 128, 128)]


def _make_classification_examples(tokens: list[int]) -> list[Example]:
    """Return examples of 24 to 80 tokens, with alternating labels."""
    lengths = np.random.default_rng(0).integers(24, 81, _NUM_EXAMPLES).tolist()
    examples = []
    for index, length in enumerate(lengths):
        start = index * 80
        examples.append({"input_ids": tokens[start : start + length], "label": index % 2})
    return examples


def _make_seq2seq_examples(tokens: list[int]) -> list[Example]:
    """Return blocks of 256 tokens, each with the next 4 tokens as its target."""
    examples = []
    for start in range(0, _NUM_EXAMPLES * 256, 256):
        end = start + 256
        examples.append({"input_ids": tokens[start:end], "labels": tokens[end : end + 4]})
    return examples


_CASES = {
    "distilgpt2": ("causal_lm", 8, _make_causal_lm_examples),
    "bert": ("classification", 16, _make_classification_examples),
    "t5-small": ("seq2seq", 8, _make_seq2seq_examples),
}
"""The task, the batch size and the examples of each model."""
