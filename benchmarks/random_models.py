"""Writing a Llama of any size with random weights, and rows of random tokens for it."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.workloads import write_jsonl
from raypipe.io.tensor_files import write_tensors

CONFIGS = Path(__file__).parents[1] / "examples/configs"

_POOL_SIZE = 10_000_019  # a prime, so that no two rows are alike
_WEIGHT_STD = 0.02


def read_config(name: str, **changes: int) -> LlamaConfig:
    """Return one of the configs in examples/, with some of its sizes changed."""
    return LlamaConfig(**json.loads((CONFIGS / name / "config.json").read_text()) | changes)


def save_random_llama(config: LlamaConfig, folder: Path, dtype: torch.dtype) -> int:
    """Write the model to `folder`, one tensor at a time, and return its number of parameters."""
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(dtype)
    layout = dict(model.named_parameters())
    generator = torch.Generator().manual_seed(0)
    pool = (torch.randn(_POOL_SIZE, generator=generator) * _WEIGHT_STD).to(dtype)

    def draw(name: str) -> torch.Tensor:
        weight = layout[name]
        if weight.ndim == 1:
            return torch.ones(weight.shape, dtype=dtype)
        shifted = pool.roll(int(torch.randint(_POOL_SIZE, (), generator=generator)))
        return shifted.repeat(weight.numel() // _POOL_SIZE + 1)[: weight.numel()].view(weight.shape)

    config.dtype = dtype
    config.save_pretrained(folder)
    write_tensors(layout, folder / "model.safetensors", lambda name: [draw(name)])
    return int(model.num_parameters())


def write_random_rows(path: Path, count: int, length: int, vocabulary: int = 30_000) -> str:
    """Write rows of random tokens to a JSON Lines file, and return its path."""
    rows = np.random.default_rng(0).integers(vocabulary, size=(count, length)).tolist()
    write_jsonl(path, [{"input_ids": input_ids} for input_ids in rows])
    return str(path)
