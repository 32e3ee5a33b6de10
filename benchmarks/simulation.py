"""Simulate the throughput of every `alg` on large models, or compare the simulator's forecasts with finished runs."""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd

import raypipe
from benchmarks.cases import ALGORITHMS
from benchmarks.rounds import format_spread, print_header, print_row
from raypipe.config import Devices, load_config
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.engine.job import Workload
from raypipe.planner.choose import choose_plan
from raypipe.planner.forecast import compute_excess_bytes
from raypipe.planner.hardware import DescribedHardware
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.validation import validate_config

MODEL_CONFIGS = Path(__file__).parents[1] / "examples/configs"
LARGE_MODELS: dict[str, dict[str, Any]] = {
    "t5-3b": {
        "task": "seq2seq",
        "stages": 8,
        "memory": "11GiB",
        "batch": 32,
        "data": {"max_length": 512, "max_target_length": 8},
        "optimizer.name": "adafactor",
    },
    "llama-70b": {
        "task": "causal_lm",
        "stages": 64,
        "memory": "80GiB",
        "batch": 128,
        "data.max_length": 1024,
        "precision": "bf16",
        "hardware": {"tflops": 150, "link": "25GB"},
    },
}
"""The settings and the simulated hardware for each model, by its folder in `MODEL_CONFIGS`."""

ALL_ALGORITHMS = list(dict.fromkeys(["gpipe", "seq", "1f1b", "interleaved", *ALGORITHMS]))


def main() -> None:
    """Print a table for each model, or with `--check` the table of forecasts."""
    parser = argparse.ArgumentParser("python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=LARGE_MODELS, default=list(LARGE_MODELS))
    parser.add_argument("--algs", type=lambda text: text.split(","), default=ALL_ALGORITHMS)
    parser.add_argument(
        "--check", metavar="FOLDER", help="instead, compare the forecasts of these runs with their times"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    if args.check:
        _compare_forecasts(args.check)
        return

    for name in args.models:
        settings = LARGE_MODELS[name] | {"model": MODEL_CONFIGS / name}
        config = validate_config(load_config(settings, args.overrides, required_data=None))
        workload = prepare(config, Display(), Purpose.INSPECT).workload
        print_header(f"Simulated: {name}", "Tokens a second", "Segments", "Of which recompute", "`agg`", "Max GiB")
        for alg in args.algs:
            _simulate_algorithm(workload, alg)


def _simulate_algorithm(workload: Workload, alg: str) -> None:
    """Plan the workload with `alg`, and print the forecast, or the reason why there is no plan."""
    config = workload.config.with_changes(alg=alg)
    assert config.stages is not None
    job = workload.to_job(resolve(config, Devices.of(config, "cuda", config.stages)))
    hardware = DescribedHardware(job)
    try:
        plan = choose_plan(job, hardware)
    except raypipe.ConfigError as error:
        print_row(f"`{alg}`", f"Refused: {error}")
        return
    if any(compute_excess_bytes(plan, hardware.memory)):
        print_row(f"`{alg}`", "Does not fit")
        return

    tokens_per_step = workload.config.batch * workload.train.max_length
    max_stage_bytes = max(stage.memory for stage in plan.forecast)
    print_row(
        f"`{alg}`",
        f"{tokens_per_step / plan.step_seconds:,.0f}",
        len(plan.segments),
        sum(bool(segment.recomputed_blocks) for segment in plan.segments),
        plan.agg,
        f"{max_stage_bytes / 2**30:.1f}",
    )


def _compare_forecasts(folder: str) -> None:
    """Print the forecast and the median measured step time of the finished runs in `folder`, by `alg` and `agg`."""
    runs = raypipe.load_results(folder).query("status == 'done' and steps_done > 0")
    forecasts = []
    medians = []
    for run_folder in runs["folder"]:
        forecasts.append(json.loads(Path(run_folder, "plan.json").read_text())["step_seconds"])
        medians.append(pd.read_parquet(Path(run_folder, "steps.parquet"))["seconds"].median())
    runs = runs.assign(forecast=forecasts, measured=medians)

    print_header("`alg`", "`agg`", "Forecast, seconds a step", "Measured", "Forecast / measured")
    for (alg, agg), group in runs.groupby(["alg", "agg"]):
        print_row(
            f"`{alg}`",
            agg,
            format_spread(list(group["forecast"])),
            format_spread(list(group["measured"])),
            format_spread(list(group["forecast"] / group["measured"])),
        )


if __name__ == "__main__":
    main()
