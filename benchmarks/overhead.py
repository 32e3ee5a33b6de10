"""Measure the engine's own cost, on a GPT-2 so narrow that it has almost nothing to compute."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, GPT2Config

from benchmarks.actors import BenchmarkActors, start_actors
from benchmarks.rounds import format_spread, print_header, print_row, run_in_rounds
from benchmarks.workloads import write_jsonl
from raypipe.engine.stage import Stage

MICRO_BATCHES = 16
WARMUP_STEPS = 3
LAYERS = {"shallow": 2, "deep": 34}
INPUT_IDS = [1, 2, 3, 4]


class MicroBatchCost(NamedTuple):
    """The mean time that a micro-batch takes."""

    wall_ms: float
    cpu_ms: float
    """The CPU time of all threads of one process: in a pipeline, the last stage."""


def main() -> None:
    """Time a shallow model, a deep model and a plain PyTorch loop, and print the differences."""
    parser = argparse.ArgumentParser("python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()

    with start_actors(list(LAYERS), args.overrides, _make_settings) as actors:
        measurements = {
            "shallow": partial(_time_pipeline, actors, "shallow", args.steps),
            "deep": partial(_time_pipeline, actors, "deep", args.steps),
            "plain": partial(_time_plain_loop_on_actors, actors, args.steps),
        }
        costs = run_in_rounds(measurements, args.rounds)

    extra_layers = LAYERS["deep"] - LAYERS["shallow"]
    overhead_ms = []
    remote_layer_ms = []
    for shallow, deep, plain in zip(costs["shallow"], costs["deep"], costs["plain"], strict=True):
        overhead_ms.append(shallow.wall_ms - plain.wall_ms / 2)
        remote_layer_ms.append((deep.cpu_ms - shallow.cpu_ms) / extra_layers)
    pipeline_ms = [cost.wall_ms for cost in costs["shallow"]]
    plain_ms = [cost.wall_ms for cost in costs["plain"]]

    print_header("For each micro-batch", "Milliseconds")
    print_row(f"{LAYERS['shallow']} layers on two stages", format_spread(pipeline_ms))
    print_row("The whole model in a plain loop, run by both actors at once", format_spread(plain_ms))
    print_row("The engine's cost for a stage: the first, less half the second", format_spread(overhead_ms))
    print_row("A stage's processor time for each layer on the other", format_spread(remote_layer_ms))


def _make_narrow_model(layers: int) -> Any:
    config = GPT2Config(
        vocab_size=8,
        n_positions=64,
        n_embd=8,
        n_head=1,
        n_layer=layers,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(config)


def _make_settings(name: str, folder: Path) -> dict[str, Any]:
    """Write a model and its data to `folder`, and return settings that leave exactly one layer to the last stage."""
    layers = LAYERS[name]
    _make_narrow_model(layers).save_pretrained(folder / name)
    write_jsonl(folder / "rows.jsonl", [{"input_ids": INPUT_IDS}] * MICRO_BATCHES)
    return {
        "model": str(folder / name),
        "task": "causal_lm",
        "data.train": str(folder / "rows.jsonl"),
        "steps": 10**6,
        "alg": "zero_bubble",
        "batch": MICRO_BATCHES,
        "agg": MICRO_BATCHES,
        "stages": 2,
        "cuts": [f"transformer.h.{layers - 1}"],
        "precision": "fp32",
    }


def _time_pipeline(actors: BenchmarkActors, name: str, num_steps: int) -> MicroBatchCost:
    def train(steps: range) -> None:
        actors.pipeline.run_on_stages(partial(Stage.train, steps=steps))

    def read_last_stage_cpu_seconds() -> float:
        return actors.pipeline.run_on_stages(lambda _: time.process_time())[-1]

    actors.load(actors.plan_job(name))
    return _time_training(train, read_last_stage_cpu_seconds, num_steps)


def _time_plain_loop_on_actors(actors: BenchmarkActors, num_steps: int) -> MicroBatchCost:
    """Run the plain loop on both actors at once, and return the cost on the slower one."""
    return max(actors.pipeline.run_on_stages(lambda _: _time_plain_loop(num_steps)))


def _time_plain_loop(num_steps: int) -> MicroBatchCost:
    model = _make_narrow_model(LAYERS["shallow"]).train()
    input_ids = torch.tensor([INPUT_IDS])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(steps: range) -> None:
        for _ in steps:
            for _ in range(MICRO_BATCHES):
                model(input_ids, labels=input_ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return _time_training(train, time.process_time, num_steps)


def _time_training(
    train: Callable[[range], None], read_cpu_seconds: Callable[[], float], num_steps: int
) -> MicroBatchCost:
    """Warm up, and then time `num_steps` steps. `train` takes the numbers of the steps to run."""
    train(range(1, WARMUP_STEPS + 1))
    wall_start = time.perf_counter()
    cpu_start = read_cpu_seconds()
    train(range(WARMUP_STEPS + 1, WARMUP_STEPS + num_steps + 1))
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = read_cpu_seconds() - cpu_start
    micro_batches = num_steps * MICRO_BATCHES
    return MicroBatchCost(wall_ms=1000 * wall_seconds / micro_batches, cpu_ms=1000 * cpu_seconds / micro_batches)


if __name__ == "__main__":
    main()
