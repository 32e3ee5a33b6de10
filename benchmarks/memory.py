"""Predicted against measured peak memory: `python -m benchmarks.memory [--large] [key=value ...]`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.cases import MODELS, settings_for
from benchmarks.rounds import mebibytes, print_header, print_row

VARIANTS: list[dict[str, Any]] = [{}, {"alg": "gpipe", "recompute": True, "optimizer.name": "sgd"}]
LARGE = {"400M": ((1024, 4096, 20), [1, 4]), "1.0B": ((2048, 5632, 17), [4])}
"""Llamas with random weights, as (width, inner width, layers), and the stage counts to run."""


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--large", action="store_true", help="train models of 400M and 1B parameters; needs 22 GiB")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    print_header("Run", "Predicted, MiB by stage", "Measured", "Predicted / measured", "Largest process", "Driver")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in () if options.large else MODELS:
            for variant in VARIANTS:
                label = ", ".join([name, *(f"`{key}={value}`" for key, value in variant.items())])
                measure(label, settings_for(name, folder) | variant | {"steps": 6}, options.overrides)
        for name, (sizes, counts) in LARGE.items() if options.large else ():
            settings, parameters = save_llama(folder / name, *sizes)
            for stages in counts:
                measure(
                    f"{parameters:,} parameters, `stages={stages}`", settings | {"stages": stages}, options.overrides
                )


def measure(label: str, settings: dict[str, Any], overrides: list[str]) -> None:
    """The last two figures are the kernel's high-water marks, watched from outside from start to export."""
    with tempfile.TemporaryDirectory() as folder:
        config, out = Path(folder, "run.yaml"), Path(folder, "run")
        config.write_text(yaml.safe_dump(settings | {"out": str(out)}))
        with Path(folder, "log").open("w+") as log:
            driver = psutil.Popen(
                [sys.executable, "-m", "raypipe", "train", config, *overrides], stdout=log, stderr=log
            )
            peaks = watch(driver)
            if driver.returncode:
                sys.exit(Path(folder, "log").read_text())
        predicted = np.array([stage["memory"] for stage in json.loads((out / "plan.json").read_text())["forecast"]])
        measured = pd.read_parquet(out / "stages.parquet").groupby("stage")["peak_memory"].max().to_numpy()
    ratios = "; ".join(f"{each:.2f}" for each in predicted / measured)
    highest = (mebibytes([each]) for each in (max(peaks.values()), peaks[driver.pid]))
    print_row(label, mebibytes(predicted), mebibytes(measured), ratios, *highest)


def watch(driver: Any) -> dict[int, int]:
    peaks: dict[int, int] = {}
    while True:
        try:
            for process in [driver, *driver.children(recursive=True)]:
                status = Path(f"/proc/{process.pid}/status").read_text()
                kibibytes = int((status.partition("VmHWM:")[2].split() or ["0"])[0])
                peaks[process.pid] = max(peaks.get(process.pid, 0), 1024 * kibibytes)
        except (psutil.Error, OSError):
            pass
        try:
            driver.wait(0.2)
            return peaks
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            continue


def save_llama(folder: Path, width: int, inner: int, layers: int) -> tuple[dict[str, Any], int]:
    config = LlamaConfig(hidden_size=width, intermediate_size=inner, num_hidden_layers=layers, num_attention_heads=16)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    for parameter in model.to_empty(device="cpu").requires_grad_(False).parameters():
        parameter.uniform_(-0.03, 0.03) if parameter.ndim > 1 else parameter.fill_(1)
    model.save_pretrained(folder)
    rows = np.random.default_rng(0).integers(config.vocab_size, size=(4, 64)).tolist()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    settings = {"model": str(folder), "task": "causal_lm", "data.train": str(folder / "rows.jsonl")}
    return settings | {"batch": 4, "steps": 3, "checkpoint.every": 3}, model.num_parameters()


if __name__ == "__main__":
    main()
