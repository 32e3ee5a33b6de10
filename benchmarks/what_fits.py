"""Write docs/what-fits.md: the fewest cards on which the planner predicts that each model fits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from benchmarks.memory import LORA, QLORA, SIX_BYTES
from benchmarks.random_models import CONFIGS
from raypipe.config import Devices, load_config
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.engine.job import Job
from raypipe.planner.hardware import DescribedHardware
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.remedies import RemedySearch
from raypipe.trainer.validation import validate_config

PAGE = Path(__file__).parents[1] / "docs/what-fits.md"
MODELS = {
    "Llama 3.2 1B": "llama-3.2-1b",
    "Llama 3.2 3B": "llama-3.2-3b",
    "Llama 3.1 8B": "llama-3.1-8b",
    "Qwen2.5 14B": "qwen2.5-14b",
    "Qwen2.5 32B": "qwen2.5-32b",
    "Llama 3.1 70B": "llama-3.1-70b",
}
METHODS: dict[str, dict[str, Any]] = {
    "QLoRA": QLORA,
    "LoRA": LORA,
    "In full, 6 bytes": SIX_BYTES,
    "In full, 16 bytes": {},
}
MEMORY_BY_CARD = {12: "10.5GiB", 24: "22.5GiB", 48: "45GiB"}
"""What tensors may take of a card, by its size in GB."""
LENGTHS = (2048, 8192)
MAX_CARDS = 8

_INTRODUCTION = """\
# What fits

**These tables are forecasts of the [planner](planning.md), and none has been checked on a GPU.**
[Benchmarks](benchmarks.md#memory) compares such forecasts with measured runs on CPUs.
`python -m benchmarks.what_fits` writes this page.

Each cell has the fewest cards for rows of {lengths} tokens. A dash means more than {max_cards} cards.
All runs have `precision=bf16 batch=8`, AdamW, and for adapters a rank of 8 on all linear layers.

| Method | Settings |
| --- | --- |
{methods}

On the fewest cards most blocks are recomputed, so one card more may be much faster. For your own model and cards,
`raypipe plan` shows the memory, and the speed for the `hardware.tflops` that you give. If the model does not fit, as in
this example, it lists the settings with which it would:

```sh
raypipe plan model=examples/configs/llama-3.1-70b task=causal_lm data.max_length=2048 \\
    device=cuda stages=2 memory=22.5GiB precision=bf16 lora=true
```

These configs are ready to train on cards of 24 GB, given your `data.train`:

| Config | Model | Method | Tokens a row | Cards |
| --- | --- | --- | --- | --- |
| [qlora-70b.yaml](../examples/qlora-70b.yaml) | Llama 3.1 70B | QLoRA | 2,048 | 2 |
| [lora-32b.yaml](../examples/lora-32b.yaml) | Qwen2.5 32B | LoRA | 8,192 | 4 |
| [long-rows-8b.yaml](../examples/long-rows-8b.yaml) | Llama 3.1 8B | LoRA | 32,768 | 2 |
| [full-8b.yaml](../examples/full-8b.yaml) | Llama 3.1 8B | In full, 6 bytes | 4,096 | 3 |
"""


def main() -> None:
    """Plan every model by every method on every card, and write the page."""
    transformers.logging.disable_progress_bar()
    lines_by_card: dict[int, list[str]] = {card: [] for card in MEMORY_BY_CARD}
    for name, folder in MODELS.items():
        jobs = [_make_job(folder, settings) for settings in METHODS.values()]
        for card, memory in MEMORY_BY_CARD.items():
            cells = [" / ".join(_count_cards(job, memory, length) for length in LENGTHS) for job in jobs]
            lines_by_card[card].append(_format_row(name, *cells))
            print(f"{card} GB {lines_by_card[card][-1]}", flush=True)

    method_lines = []
    for name, settings in METHODS.items():
        overrides = " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())
        method_lines.append(_format_row(name, f"`{overrides}`" if overrides else "The defaults"))
    lengths = " / ".join(f"{length:,}" for length in LENGTHS)
    lines = [_INTRODUCTION.format(lengths=lengths, max_cards=MAX_CARDS, methods="\n".join(method_lines))]
    for card, memory in MEMORY_BY_CARD.items():
        lines += [f"## Cards of {card} GB", "", f"Forecast with `memory={memory}`.", ""]
        lines += [_format_row("Model", *METHODS), _format_row(*["---"] * (len(METHODS) + 1)), *lines_by_card[card], ""]
    PAGE.write_text("\n".join(lines), encoding="utf-8")


def _make_job(folder: str, settings: dict[str, Any]) -> Job:
    """Return the job for one GPU, with the longest rows."""
    common = {"model": CONFIGS / folder, "task": "causal_lm", "precision": "bf16", "data.max_length": max(LENGTHS)}
    config = validate_config(load_config(common | settings, required_data=None))
    workload = prepare(config, Display(), Purpose.INSPECT).workload
    return workload.to_job(resolve(workload.config, Devices.of(config, "cuda", stages=1)))


def _count_cards(job: Job, memory: str, length: int) -> str:
    job = replace(job, config=job.config.with_changes(memory=memory))
    search = RemedySearch(job, DescribedHardware(job))
    settings = {"data.max_length": length}
    if search.fits(settings):
        return "1"
    found = search.find_fewest_stages(settings, MAX_CARDS)
    return "-" if found is None else str(found["stages"])


def _format_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
