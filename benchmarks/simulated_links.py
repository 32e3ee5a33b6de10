"""Simulate 8B and 70B on cards of 24 GB that are joined by PCIe or by Ethernet."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.memory import LORA, QLORA, SIX_BYTES
from benchmarks.random_models import CONFIGS
from benchmarks.rounds import print_header, print_row
from benchmarks.workloads import IGNORE_INDEX, write_jsonl
from raypipe.commands.plan import plan_for_described_devices
from raypipe.config import load_config
from raypipe.console.display import Display
from raypipe.engine.job import Workload
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.validation import validate_config

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "8B, LoRA, 2 cards": ("llama-3.1-8b", LORA | {"stages": 2}),
    "8B, in six bytes, 4 cards": ("llama-3.1-8b", SIX_BYTES | {"stages": 4}),
    "70B, QLoRA, 4 cards": ("llama-3.1-70b", QLORA | {"stages": 4}),
    "70B, LoRA, 8 cards": ("llama-3.1-70b", LORA | {"stages": 8}),
}
LINKS = {"PCIe, 12 GB/s": "12GB", "Ethernet, 10 Gbit/s": "1250MB", "Ethernet, 1 Gbit/s": "125MB"}
SETTINGS = {"task": "causal_lm", "precision": "bf16", "batch": 32, "memory": "22.5GiB", "hardware.tflops": 60}
SHORTEST_ROW = 256
LONGEST_ROW = 2048
_ROWS = 512


def main() -> None:
    """Print a row for each case, with a column for each link."""
    parser = argparse.ArgumentParser("python -m benchmarks.simulated_links", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    print_header("Simulated tokens a second, with the idle time", *LINKS)
    with tempfile.TemporaryDirectory() as folder:
        path = write_rows(Path(folder))
        for name, (model, changes) in CASES.items():
            settings = SETTINGS | changes | {"model": CONFIGS / model, "data.train": path}
            config = validate_config(load_config(settings, args.overrides))
            workload = prepare(config, Display(), Purpose.INSPECT).workload
            print_row(name, *(_simulate(workload, link) for link in LINKS.values()))


def write_rows(folder: Path) -> Path:
    """Write rows of uneven lengths, with labels on the second half of each, and return their file."""
    path = folder / "rows.jsonl"
    lengths = np.random.default_rng(0).integers(SHORTEST_ROW, LONGEST_ROW + 1, _ROWS).tolist()
    write_jsonl(
        path, ({"input_ids": [1] * n, "labels": [IGNORE_INDEX] * (n // 2) + [1] * (n - n // 2)} for n in lengths)
    )
    return path


def _simulate(workload: Workload, link: str) -> str:
    config = workload.config.with_changes(hardware=workload.config.hardware.with_changes(link=link))
    _, plan = plan_for_described_devices(replace(workload, config=config), Display())
    tokens_per_second = config.batch * workload.train.lengths.mean() / plan.step_seconds
    idle = np.mean([stage.idle for stage in plan.forecast])
    return f"{tokens_per_second:,.0f} ({idle:.0%})"


if __name__ == "__main__":
    main()
