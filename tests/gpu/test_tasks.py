"""On a GPU, every task trains, evaluates and generates as it does on a CPU."""

import pytest
import torch

from raypipe.engine.local_pipeline import LocalPipeline
from tests import samples
from tests.generation.test_generation import BEAMS, expected_tokens, save_varied_model
from tests.gpu.settings import CUDA
from tests.harness import assert_same_weights, evaluate, predictions, run, weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("task", samples.KINDS)
def test_every_task_gives_the_result_of_a_cpu(tiny, tmp_path, monkeypatch, task):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = samples.settings(tmp_path, tiny(task), task)
    expected = run(settings | {"out": tmp_path / "cpu"})
    result = run(settings | CUDA)
    assert_same_weights(result.path / "model", weights(expected.path / "model"))
    assert result.metrics["eval_loss"] == pytest.approx(expected.metrics["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(("task", "model"), [("seq2seq", "t5"), ("causal_lm", "gpt2")])
def test_generated_tokens_are_those_of_generate(tmp_path, task, model):
    settings = samples.settings(tmp_path, save_varied_model(tmp_path, task, model), task, generate=BEAMS, **CUDA)
    result = evaluate(settings, LocalPipeline("cuda"))
    assert [line["tokens"] for line in predictions(result)] == expected_tokens(settings)
