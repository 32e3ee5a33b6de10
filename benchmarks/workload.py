"""The work that every contender does, and what each reports."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

LEARNING_RATE = 5e-5
CLIP = 1.0
DEVICES = 2


@dataclass(frozen=True)
class Workload:
    """Steps of fused AdamW in float32, with global clipping, over rows of one length in file order."""

    model: str
    rows: Path
    batch: int
    device: str
    steps: int

    def batches(self) -> list[Tensor]:
        rows = [json.loads(line)["input_ids"] for line in self.rows.read_text().splitlines()]
        return list(torch.tensor(rows).split(self.batch))[: self.steps]


class Timing(NamedTuple):
    seconds: list[float]
    losses: list[float]
    """Of each step."""


def write_blocks(tokens: list[int], length: int, count: int, path: Path) -> None:
    if len(tokens) < length * count:
        raise SystemExit(f"The text has {len(tokens)} tokens, and the benchmark needs {length * count}.")
    blocks = (tokens[start : start + length] for start in range(0, length * count, length))
    path.write_text("".join(json.dumps({"input_ids": block}) + "\n" for block in blocks))
