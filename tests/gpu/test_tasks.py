"""On a GPU, every task trains, evaluates and generates as it does on a CPU."""

import math

import pytest
import torch

from raypipe.engine.local_pipeline import LocalPipeline
from tests import samples
from tests.generation.test_generation import BEAMS, expected_tokens, save_varied_model
from tests.gpu.settings import CUDA
from tests.harness import assert_same_weights, evaluate, predict, predictions, run, weights
from tests.tasks.preference.cases import case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("task", samples.KINDS)
def test_every_task_gives_the_result_of_a_cpu(tiny, tmp_path, monkeypatch, task):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = samples.settings(tmp_path, tiny(task), task)
    expected = run(settings | {"out": tmp_path / "cpu"})
    result = run(settings | CUDA)
    assert_same_weights(result.path / "model", weights(expected.path / "model"))
    assert result.metrics["eval_loss"] == pytest.approx(expected.metrics["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("dpo", {}),
        ("dpo", {"lora": True}),
        ("dpo", {"data.auto_pack": False}),
        ("orpo", {}),
        ("kto", {}),
        ("reward", {}),
    ],
)
def test_every_preference_task_gives_the_result_of_a_cpu(settings_for, tmp_path, task, changes):
    settings, _ = case(settings_for, task, **changes)
    expected = run(settings | {"out": tmp_path / "cpu"})
    result = run(settings | CUDA)
    assert_same_weights(result.path / "model", weights(expected.path / "model"))
    assert list(result.steps["chosen_reward"]) == pytest.approx(
        list(expected.steps["chosen_reward"]), abs=1e-5, nan_ok=True
    )
    assert result.metrics["eval_loss"] == pytest.approx(expected.metrics["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_dpo_in_half_precision_starts_at_ln_2(settings_for, precision):
    settings, _ = case(settings_for, "dpo", lora=True, loss_scale=64)
    losses = run(settings | CUDA | {"precision": precision}).steps["loss"]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[4] < losses[0]


@pytest.mark.parametrize("task", ["causal_lm", "masked_lm", "classification", "multi_label", "token_classification"])
def test_predictions_do_not_depend_on_the_batch(tiny, tmp_path, task):
    sampling = {"generate": {"do_sample": True, "top_p": 0.9, "max_new_tokens": 6}} if task == "causal_lm" else {}
    rows = [{"text": f"{'word ' * count}<mask>"} for count in range(1, 8)]
    settings = CUDA | {"model": tiny(task), "task": task, "data.predict": rows} | sampling
    alone, together = (predict(settings | {"batch": batch, "out": tmp_path / str(batch)}) for batch in (1, 16))
    assert [line["prediction"] for line in alone] == [line["prediction"] for line in together]


@pytest.mark.parametrize(("task", "model"), [("seq2seq", "t5"), ("causal_lm", "gpt2")])
def test_generated_tokens_are_those_of_generate(tmp_path, task, model):
    settings = samples.settings(tmp_path, save_varied_model(tmp_path, task, model), task, generate=BEAMS, **CUDA)
    result = evaluate(settings, LocalPipeline("cuda"))
    assert [line["tokens"] for line in predictions(result)] == expected_tokens(settings)
