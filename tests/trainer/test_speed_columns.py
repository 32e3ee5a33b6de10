"""A run logs its tokens a second, and the share of its devices' matrix speed that it reaches."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from raypipe.console.summaries import format_training_summary
from tests import reference, zoo
from tests.harness import run


def test_mfu_is_the_work_of_a_plain_loop_over_what_the_devices_could_do(settings_for):
    rows = zoo.ragged_rows(8, shortest=6, longest=6)
    result = run(settings_for("llama", rows, batch=8, steps=2, recompute=True))
    input_ids = torch.tensor([row["input_ids"] for row in rows])
    model = reference.load(settings_for("llama", rows)["model"])
    model.set_attn_implementation("eager")  # torch does not count its fused attention for CPUs
    with FlopCounterMode(display=False) as counter:
        hidden = model.model(input_ids).last_hidden_state
        model.lm_head(hidden[:, :-1]).sum().backward()

    steps = result.steps
    speed = json.loads((result.path / "plan.json").read_text())["matrix_flops_per_second"]
    assert list(steps["mfu"] * steps["seconds"] * speed) == pytest.approx([counter.get_total_flops()] * 2, rel=0.02)
    assert list(steps["tokens_per_second"] * steps["seconds"]) == pytest.approx([48, 48])
    assert "% of the measured matrix speed" in format_training_summary(result)
