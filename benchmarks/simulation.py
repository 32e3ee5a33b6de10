"""Simulated throughput of every `alg` on large models; and the simulator's forecasts beside finished runs."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

import raypipe
from benchmarks.cases import ALGS
from benchmarks.rounds import print_header, print_row, spread
from raypipe.commands.plan import plan_for_described_devices
from raypipe.config import load_config
from raypipe.console.display import Display
from raypipe.engine.job import Workload
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.validation import validate_config

CONFIGS = Path(__file__).parents[1] / "examples/configs"
MODELS: dict[str, dict[str, Any]] = {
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
EVERY_ALG = list(dict.fromkeys(["gpipe", "seq", "1f1b", "interleaved", *ALGS]))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--algs", type=lambda text: text.split(","), default=EVERY_ALG)
    parser.add_argument(
        "--check", metavar="FOLDER", help="instead, compare the forecasts of these runs with their times"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    if options.check:
        return check(options.check)
    for name in options.models:
        config = validate_config(load_config(MODELS[name] | {"model": CONFIGS / name}, options.overrides, needs=None))
        job = prepare(config, Display(), Purpose.INSPECT).workload
        print_header(f"Simulated: {name}", "Tokens a second", "Segments", "Of which recompute", "`agg`", "Most GiB")
        for alg in options.algs:
            print_row(f"`{alg}`", *simulated(replace(job, config=job.config.with_changes(alg=alg))))


def simulated(job: Workload) -> list[object]:
    try:
        _, plan = plan_for_described_devices(job, Display())
    except raypipe.ConfigError as refusal:
        return [f"Refused: {refusal}"]
    tokens, memory = job.config.batch * job.train.longest, max(each.memory for each in plan.forecast)
    return [
        f"{tokens / plan.step_seconds:,.0f}",
        len(plan.segments),
        len(plan.recomputed),
        plan.agg,
        f"{memory / 2**30:.1f}",
    ]


def check(folder: str) -> None:
    runs = raypipe.load_results(folder).query("status == 'done' and steps_done > 0")
    forecasts = [json.loads(Path(each, "plan.json").read_text())["step_seconds"] for each in runs["folder"]]
    medians = [pd.read_parquet(Path(each, "steps.parquet"))["seconds"].median() for each in runs["folder"]]
    runs = runs.assign(forecast=forecasts, measured=medians)
    print_header("`alg`", "`agg`", "Forecast, seconds a step", "Measured", "Forecast / measured")
    for (alg, agg), group in runs.groupby(["alg", "agg"]):
        columns = group["forecast"], group["measured"], group["forecast"] / group["measured"]
        print_row(f"`{alg}`", agg, *(spread(list(each)) for each in columns))


if __name__ == "__main__":
    main()
