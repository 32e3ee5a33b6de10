"""Compare the peak memory that the planner predicts for each stage with the measured one."""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.cases import MODELS, make_settings
from benchmarks.rounds import format_mebibytes, print_header, print_row
from benchmarks.workloads import write_jsonl


class LlamaCase(NamedTuple):
    """The size of a Llama with random weights, and the numbers of stages to train it on."""

    hidden_size: int
    intermediate_size: int
    layers: int
    stage_counts: list[int]


LLAMAS = {
    "400M": LlamaCase(hidden_size=1024, intermediate_size=4096, layers=20, stage_counts=[1, 4]),
    "1.0B": LlamaCase(hidden_size=2048, intermediate_size=5632, layers=17, stage_counts=[4]),
}
VARIANTS: list[dict[str, Any]] = [{}, {"alg": "gpipe", "recompute": True, "optimizer.name": "sgd"}]
"""The changes to the settings with which each pretrained model runs."""

_POLL_SECONDS = 0.2


def main() -> None:
    """Print a row for each run."""
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--large", action="store_true", help="train models of 400M and 1B parameters; needs 22 GiB")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    print_header("Run", "Predicted, MiB by stage", "Measured", "Predicted / measured", "Largest process", "Driver")
    with tempfile.TemporaryDirectory() as scratch:
        if args.large:
            _measure_llamas(Path(scratch), args.overrides)
        else:
            _measure_pretrained_models(Path(scratch), args.overrides)


def _measure_pretrained_models(scratch: Path, overrides: list[str]) -> None:
    for name in MODELS:
        for variant in VARIANTS:
            changes = [f"`{key}={value}`" for key, value in variant.items()]
            settings = make_settings(name, scratch) | variant | {"steps": 6}
            _measure_run(", ".join([name, *changes]), settings, overrides)


def _measure_llamas(scratch: Path, overrides: list[str]) -> None:
    for name, case in LLAMAS.items():
        folder = scratch / name
        num_parameters = _save_random_llama(case, folder)
        for stages in case.stage_counts:
            settings = {
                "model": str(folder),
                "task": "causal_lm",
                "data.train": str(folder / "rows.jsonl"),
                "batch": 4,
                "steps": 3,
                "checkpoint.every": 3,
                "stages": stages,
            }
            _measure_run(f"{num_parameters:,} parameters, `stages={stages}`", settings, overrides)


def _save_random_llama(case: LlamaCase, folder: Path) -> int:
    """Write the model and one batch of random tokens to `folder`, and return the number of parameters."""
    config = LlamaConfig(
        hidden_size=case.hidden_size,
        intermediate_size=case.intermediate_size,
        num_hidden_layers=case.layers,
        num_attention_heads=16,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    model.to_empty(device="cpu").requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.uniform_(-0.03, 0.03)
        else:
            parameter.fill_(1)
    model.save_pretrained(folder)

    batch = np.random.default_rng(0).integers(config.vocab_size, size=(4, 64)).tolist()
    write_jsonl(folder / "rows.jsonl", [{"input_ids": input_ids} for input_ids in batch])
    return model.num_parameters()


def _measure_run(label: str, settings: dict[str, Any], overrides: list[str]) -> None:
    """Run `raypipe train`, and print its row. The last two columns are watched from outside, from start to export."""
    with tempfile.TemporaryDirectory() as folder:
        config_path = Path(folder, "run.yaml")
        log_path = Path(folder, "log")
        out = Path(folder, "run")
        config_path.write_text(yaml.safe_dump(settings | {"out": str(out)}))
        command = [sys.executable, "-m", "raypipe", "train", config_path, *overrides]
        with log_path.open("w+") as log:
            driver = psutil.Popen(command, stdout=log, stderr=log)
            peak_bytes_by_pid = _watch_peak_memory(driver)
        if driver.returncode:
            sys.exit(log_path.read_text())
        forecast = json.loads((out / "plan.json").read_text())["forecast"]
        stages = pd.read_parquet(out / "stages.parquet")

    predicted = np.array([stage["memory"] for stage in forecast])
    measured = stages.groupby("stage")["peak_memory"].max().to_numpy()
    print_row(
        label,
        format_mebibytes(predicted),
        format_mebibytes(measured),
        "; ".join(f"{ratio:.2f}" for ratio in predicted / measured),
        format_mebibytes([max(peak_bytes_by_pid.values())]),
        format_mebibytes([peak_bytes_by_pid[driver.pid]]),
    )


def _watch_peak_memory(driver: psutil.Popen) -> dict[int, int]:
    """Wait for `driver` to end, and return the peak resident bytes of it and of its descendants, by process id."""
    peaks: dict[int, int] = {}
    while True:
        with suppress(psutil.Error, OSError):  # a process may end at any moment
            for process in [driver, *driver.children(recursive=True)]:
                peaks[process.pid] = max(peaks.get(process.pid, 0), _read_peak_bytes(process.pid))
        with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            driver.wait(_POLL_SECONDS)
            return peaks


def _read_peak_bytes(pid: int) -> int:
    """Return the kernel's high-water mark of a process's resident memory, or 0 if the process has exited."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("VmHWM:"):
            return 1024 * int(line.split()[1])
    return 0


if __name__ == "__main__":
    main()
