"""The engine's own cost, on a GPT-2 so narrow that it has almost nothing to compute."""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, GPT2Config

from benchmarks.actors import Bench, bench
from benchmarks.rounds import in_turns, print_header, print_row, spread
from raypipe.engine.stage import Stage

AGG, WARM_UP = 16, 3
SHALLOW, DEEP = 2, 34
ROW = [1, 2, 3, 4]


class Cost(NamedTuple):
    """Milliseconds for each micro-batch."""

    wall: float
    last_stage: float
    """Of processor time, in all its threads."""


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    names = [str(SHALLOW), str(DEEP)]
    with bench(names, options.overrides, settings_for) as actors:
        runs = in_turns({name: partial(cost, actors, name, options.steps) for name in names}, options.rounds)
    shallow, deep = runs.values()
    print_header("Cost of a micro-batch", "Milliseconds")
    print_row(f"{SHALLOW} layers on two stages, by the clock", spread([each.wall for each in shallow]))
    print_row("Processor time of the last stage", spread([each.last_stage for each in shallow]))
    added = [(more.last_stage - few.last_stage) / (DEEP - SHALLOW) for few, more in zip(shallow, deep, strict=True)]
    print_row("What each layer on the other stage adds to that", spread(added))
    print_row("A plain loop over both layers", spread([plain_loop(options.steps) for _ in range(options.rounds)]))


def narrow_model(layers: int) -> Any:
    sizes: dict[str, Any] = {"vocab_size": 8, "n_positions": len(ROW), "n_embd": 8, "n_head": 1, "n_layer": layers}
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
        "alg": "1f1b",
        "batch": AGG,
        "agg": AGG,
        "stages": 2,
        "cuts": [f"transformer.h.{int(layers) - 1}"],
        "precision": "fp32",
    }


def cost(actors: Bench, name: str, steps: int) -> Cost:
    def clocks() -> Cost:
        return Cost(time.perf_counter(), actors.pipeline.on_device(1, lambda _: time.process_time()))

    actors.pipeline.load(*actors.plan(name), actors.logs)
    actors.pipeline.each(partial(Stage.train, steps=range(1, WARM_UP + 1)))
    before = clocks()
    actors.pipeline.each(partial(Stage.train, steps=range(WARM_UP + 1, WARM_UP + steps + 1)))
    return Cost(*(1000 * (end - start) / (steps * AGG) for start, end in zip(before, clocks(), strict=True)))


def plain_loop(steps: int) -> float:
    torch.set_num_threads(1)
    model, ids, start = narrow_model(SHALLOW).train(), torch.tensor([ROW]), 0.0
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(WARM_UP + steps):
        start = time.perf_counter() if step == WARM_UP else start
        for _ in range(AGG):
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return 1000 * (time.perf_counter() - start) / (steps * AGG)


if __name__ == "__main__":
    main()
