"""A training step never makes the host wait for the device, inside transformers either."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from raypipe.engine.local_pipeline import LocalPipeline
from tests import samples, zoo
from tests.harness import job_of, run
from tests.models.test_attention import pad_on_the_left

pytestmark = pytest.mark.gpu
CUDA = {"device": "cuda", "precision": "fp32", "steps": 1}


@contextmanager
def recorded_waits():
    """Yield a list that, after the block, has the file and line of each operation that made the host wait."""
    places = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            places.append(f"{warning.filename}:{warning.lineno}")


def find_waits_in_training(settings):
    """Return where the host waits in two steps, once a first run has warmed the stages up."""
    pipeline = LocalPipeline("cuda")
    run(settings, pipeline)
    with recorded_waits() as places:
        pipeline.run_on_stages(lambda stage: stage.train(range(1, 3)))
    return places


def test_transformers_by_itself_waits_to_choose_a_mask():
    model = zoo.build("llama").cuda()
    ones = torch.ones(2, 6, dtype=torch.int64, device="cuda")
    with recorded_waits() as places:
        model(ones, attention_mask=ones, use_cache=False)
    assert any("masking_utils.py" in place for place in places)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("gpt2", {}),
        ("gpt2", {"data.pack": True, "precision": "bf16"}),
        ("llama", {"agg": 10, "precision": "fp16"}),
        ("qwen3", {"lora": {"r": 2}, "precision": "bf16", "recompute": True}),
    ],
    ids=str,
)
def test_a_step_on_ragged_rows_never_waits(settings_for, rows, model, changes):
    assert find_waits_in_training(settings_for(model, rows, **CUDA) | changes) == []


@pytest.mark.parametrize("model", ["qwen3", "gemma2"])
def test_a_step_on_examples_that_are_packed_unasked_never_waits(settings_for, model):
    rows = zoo.ragged_rows(10, shortest=30, longest=150)
    settings = settings_for(model, rows, **CUDA) | {"lora": {"r": 2}, "precision": "bf16", "frozen_precision": "bf16"}
    assert job_of(settings).auto_packed_width
    assert find_waits_in_training(settings) == []


def test_a_step_on_rows_that_are_padded_on_the_left_never_waits(settings_for, rows):
    assert find_waits_in_training(settings_for("llama", pad_on_the_left(rows), **CUDA)) == []


@pytest.mark.parametrize("task", ["masked_lm", "seq2seq"])
def test_a_step_of_an_encoder_never_waits(tiny, tmp_path, task):
    assert find_waits_in_training(samples.settings(tmp_path, tiny(task), task) | CUDA) == []


def test_an_evaluation_never_waits_inside_the_model(settings_for, rows):
    pipeline = LocalPipeline("cuda")
    run(settings_for("llama", rows, zoo.ragged_rows(13, seed=1), **CUDA), pipeline)
    with recorded_waits() as places:
        pipeline.run_on_stages(lambda stage: stage.evaluate("eval"))
    assert places  # it reads the loss at its end
    assert [place for place in places if "transformers" in place] == []
