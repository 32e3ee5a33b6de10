"""Compare the peak memory that the planner predicts for each stage with the measured one."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
import yaml
from transformers import LlamaConfig

from benchmarks.cases import MODELS, make_settings
from benchmarks.random_models import read_config, save_random_llama, write_random_rows
from benchmarks.rounds import format_mebibytes, print_header, print_row

QLORA = {"lora": True, "frozen_precision": "nf4"}
LORA = {"lora": True, "frozen_precision": "bf16"}
SIX_BYTES = {"weight_precision": "bf16", "optimizer.name": "adamw8bit"}
VARIANTS: list[dict[str, Any]] = [{}, {"alg": "gpipe", "recompute": True, "optimizer.name": "sgd"}]
"""The changes to the settings with which each of the usual models runs."""

_LEAN = {"task": "causal_lm", "stages": 2, "precision": "bf16", "batch": 2, "steps": 2}
_POLL_SECONDS = 0.05
_POLLS_PER_LISTING = 10


class Case(NamedTuple):
    """One run."""

    label: str
    settings: dict[str, Any]
    kill_after: int | None = None
    """The step after whose checkpoint the command and all its processes are killed, to be started again."""


def list_usual_models(scratch: Path) -> Iterator[Case]:
    """The models of the speed benchmark, in float32."""
    for name in MODELS:
        for variant in VARIANTS:
            yield Case(_make_label(name, variant), make_settings(name, scratch) | variant | {"steps": 6})


def list_large_models(scratch: Path) -> Iterator[Case]:
    """Llamas of 400M and 1B parameters, trained in full in float32. They need 22 GiB."""
    rows = write_random_rows(scratch / "rows.jsonl", 4, 64)
    for hidden_size, intermediate_size, layers, stage_counts in ((1024, 4096, 20, (1, 4)), (2048, 5632, 17, (4,))):
        sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "num_hidden_layers": layers}
        folder = scratch / str(hidden_size)
        num_parameters = save_random_llama(LlamaConfig(num_attention_heads=16, **sizes), folder, torch.float32)
        for stages in stage_counts:
            settings = {"model": str(folder), "task": "causal_lm", "data.train": rows, "batch": 4, "steps": 3}
            yield Case(f"{num_parameters:,} parameters, `stages={stages}`", settings | {"stages": stages})


def list_lean_runs(scratch: Path) -> Iterator[Case]:
    """SmolLM2 with the settings that save memory."""
    cases: list[tuple[str, int, dict[str, Any]]] = [
        ("SmolLM2-1.7B-Instruct", 128, QLORA),
        ("SmolLM2-1.7B-Instruct", 128, SIX_BYTES),
        ("SmolLM2-135M", 1024, QLORA),
        ("SmolLM2-135M", 1024, SIX_BYTES),
        ("SmolLM2-135M", 4096, LORA | {"recompute": True}),
    ]
    for name, length, changes in cases:
        rows = write_random_rows(scratch / "rows.jsonl", 4, length)
        settings = _LEAN | changes | {"model": f"HuggingFaceTB/{name}", "data.train": rows}
        yield Case(_make_label(f"{name}, {length:,} tokens", changes), settings)


def list_wide_runs(scratch: Path) -> Iterator[Case]:
    """Two blocks of Llama 70B, with a vocabulary of 32,000. They need 18 GiB."""
    config = read_config("llama-3.1-70b", num_hidden_layers=2, vocab_size=32_000)
    save_random_llama(config, scratch / "model", torch.bfloat16)
    rows = write_random_rows(scratch / "rows.jsonl", 4, 128)
    for changes in (QLORA, QLORA | {"frozen_precision": "int8"}, LORA | {"recompute": True}, SIX_BYTES):
        settings = _LEAN | changes | {"model": str(scratch / "model"), "data.train": rows}
        yield Case(_make_label("Two blocks of 70B, 128 tokens", changes), settings)


def list_killed_run(scratch: Path) -> Iterator[Case]:
    """QLoRA on a model of the shape of Llama 8B, which is killed and resumed. It needs 32 GB of disk."""
    save_random_llama(read_config("llama-3.1-8b"), scratch / "model", torch.bfloat16)
    rows = write_random_rows(scratch / "rows.jsonl", 8, 16)
    settings = _LEAN | QLORA | {"model": str(scratch / "model"), "data.train": rows, "steps": 4, "checkpoint.every": 2}
    yield Case(_make_label("Llama 8B, 16 tokens, killed and resumed", QLORA), settings, kill_after=2)


SUITES: dict[str, Callable[[Path], Iterator[Case]]] = {
    "usual": list_usual_models,
    "large": list_large_models,
    "lean": list_lean_runs,
    "wide": list_wide_runs,
    "8b": list_killed_run,
}


def main() -> None:
    """Print a row for each run."""
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    suites = " ".join(f"{name}: {list_cases.__doc__}" for name, list_cases in SUITES.items())
    parser.add_argument("--suite", choices=SUITES, default="usual", help=suites)
    parser.add_argument("--only", default="", help="run only the cases whose label has this text")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    print_header("Run", "Predicted, MiB by stage", "Measured", "Predicted / measured", "Largest process", "Private")
    with tempfile.TemporaryDirectory() as scratch:
        for case in SUITES[args.suite](Path(scratch)):
            if args.only in case.label:
                _measure_run(case, Path(scratch, "run"), args.overrides)


def _make_label(name: str, changes: dict[str, Any]) -> str:
    settings = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
    return f"{name}, `{settings}`" if settings else name


def _measure_run(case: Case, out: Path, overrides: list[str]) -> None:
    """Run `raypipe train`, and print its row. The last two columns are watched from outside, from start to export."""
    config_path = out.with_suffix(".yaml")
    log_path = out.with_suffix(".log")
    config_path.write_text(yaml.safe_dump(case.settings | {"out": str(out)}))
    command = [sys.executable, "-m", "raypipe", "train", config_path, *overrides]
    peaks: dict[str, int] = defaultdict(int)
    with log_path.open("w+") as log:
        if case.kill_after is not None:
            manifest = out / f"checkpoints/step-{case.kill_after}/manifest.json"
            _watch_memory(psutil.Popen(command, stdout=log, stderr=log), peaks, should_kill=manifest.exists)
            if (out / "model").exists():
                sys.exit("The run ended before it could be killed.")
        driver = psutil.Popen(command, stdout=log, stderr=log)
        _watch_memory(driver, peaks)
    if driver.returncode:
        sys.exit(log_path.read_text())

    predicted = np.array([stage["memory"] for stage in json.loads((out / "plan.json").read_text())["forecast"]])
    measured = pd.read_parquet(out / "stages.parquet").groupby("stage")["peak_memory"].max().to_numpy()
    print_row(
        case.label,
        format_mebibytes(predicted),
        format_mebibytes(measured),
        "; ".join(f"{ratio:.2f}" for ratio in predicted / measured),
        format_mebibytes([peaks["VmHWM"]]),
        format_mebibytes([peaks["RssAnon"]]),
    )
    shutil.rmtree(out)


def _watch_memory(driver: psutil.Popen, peaks: dict[str, int], should_kill: Callable[[], bool] = lambda: False) -> None:
    """Wait for `driver` to end. Raise `peaks` to the most resident and private bytes of it, or of any descendant."""
    while driver.poll() is None:
        processes = [driver]
        with suppress(psutil.Error):  # a process may end at any moment
            processes += driver.children(recursive=True)
        for process in processes if should_kill() else ():
            with suppress(psutil.Error):
                process.kill()
        for _ in range(_POLLS_PER_LISTING):
            for process in processes:
                with suppress(OSError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    for key, kibibytes in re.findall(r"(VmHWM|RssAnon):\s*(\d+)", status):
                        peaks[key] = max(peaks[key], 1024 * int(kibibytes))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                driver.wait(_POLL_SECONDS)


if __name__ == "__main__":
    main()
