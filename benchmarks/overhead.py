"""The engine's own cost, on a GPT-2 so narrow that it has almost nothing to compute."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, GPT2Config

from benchmarks.actors import Bench, bench
from benchmarks.rounds import in_turns, print_header, print_row, spread
from raypipe.engine.stage import Stage

AGG, WARM_UP = 16, 3
SHALLOW, DEEP = "2", "34"
"""Numbers of layers."""
ROW = [1, 2, 3, 4]


class Cost(NamedTuple):
    """Milliseconds for each micro-batch."""

    wall: float
    processor: float
    """Of the last stage, in all its threads."""


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    with bench([SHALLOW, DEEP], options.overrides, settings_for) as actors:
        turns: dict[str, Callable[[], Cost]] = {
            SHALLOW: partial(cost, actors, SHALLOW, options.steps),
            DEEP: partial(cost, actors, DEEP, options.steps),
            "plain": lambda: max(actors.pipeline.run_on_stages(lambda _: plain_loop(options.steps))),
        }
        shallow, deep, plain = in_turns(turns, options.rounds).values()
    own = [ours.wall - theirs.wall / 2 for ours, theirs in zip(shallow, plain, strict=True)]
    added = [
        (more.processor - few.processor) / (int(DEEP) - int(SHALLOW)) for few, more in zip(shallow, deep, strict=True)
    ]
    print_header("For each micro-batch", "Milliseconds")
    print_row(f"{SHALLOW} layers on two stages", spread([each.wall for each in shallow]))
    print_row("The whole model in a plain loop, run by both actors at once", spread([each.wall for each in plain]))
    print_row("The engine's cost for a stage: the first, less half the second", spread(own))
    print_row("A stage's processor time for each layer on the other", spread(added))


def narrow_model(layers: int) -> Any:
    sizes: dict[str, Any] = {"vocab_size": 8, "n_positions": 64, "n_embd": 8, "n_head": 1, "n_layer": layers}
    return AutoModelForCausalLM.from_config(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))


def settings_for(layers: str, folder: Path) -> dict[str, Any]:
    """The last stage has one layer, however many there are."""
    narrow_model(int(layers)).save_pretrained(folder / layers)
    (folder / "rows.jsonl").write_text(f"{json.dumps({'input_ids': ROW})}\n" * AGG)
    work = {
        "model": str(folder / layers),
        "task": "causal_lm",
        "data.train": str(folder / "rows.jsonl"),
        "steps": 10**6,
    }
    return work | {
        "alg": "zero_bubble",
        "batch": AGG,
        "agg": AGG,
        "stages": 2,
        "cuts": [f"transformer.h.{int(layers) - 1}"],
        "precision": "fp32",
    }


def cost(actors: Bench, name: str, steps: int) -> Cost:
    def clocks() -> Cost:
        return Cost(time.perf_counter(), actors.pipeline.run_on_stages(lambda _: time.process_time())[-1])

    actors.pipeline.load(*actors.plan(name), actors.logs)
    return timed(lambda some: actors.pipeline.run_on_stages(partial(Stage.train, steps=some)), clocks, steps)


def plain_loop(steps: int) -> Cost:
    model, ids = narrow_model(int(SHALLOW)).train(), torch.tensor([ROW])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(some: range) -> None:
        for _ in some:
            for _ in range(AGG):
                model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return timed(train, lambda: Cost(time.perf_counter(), time.process_time()), steps)


def timed(train: Callable[[range], Any], clocks: Callable[[], Cost], steps: int) -> Cost:
    train(range(1, WARM_UP + 1))
    before = clocks()
    train(range(WARM_UP + 1, WARM_UP + steps + 1))
    return Cost(*(1000 * (end - start) / (steps * AGG) for start, end in zip(before, clocks(), strict=True)))


if __name__ == "__main__":
    main()
