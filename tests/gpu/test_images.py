"""On a GPU, chats with images train and generate as they do on a CPU."""

import pytest
import torch

from raypipe.engine.local_pipeline import LocalPipeline
from tests.gpu.settings import CUDA
from tests.harness import assert_same_weights, predictions, run, weights
from tests.quantized import LORA
from tests.tasks.images.cases import case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("architecture", "changes"), [("idefics3", {}), ("gemma3", {"train_towers": True})])
def test_images_give_the_result_of_a_cpu(settings_for, image_model, tmp_path, monkeypatch, architecture, changes):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings, _, _ = case(settings_for, image_model(architecture), steps=2, generate={"max_new_tokens": 3}, **changes)
    expected = run(settings | {"out": tmp_path / "cpu"})
    result = run(settings | CUDA, LocalPipeline("cuda"))
    assert_same_weights(result.path / "model", weights(expected.path / "model"))
    assert result.metrics["eval_loss"] == pytest.approx(expected.metrics["eval_loss"], rel=1e-5)
    assert predictions(result) == predictions(expected)


@pytest.mark.parametrize("architecture", ["idefics3", "paddleocr_vl"])
def test_qlora_in_bfloat16_stays_near_float32(settings_for, image_model, tmp_path, architecture):
    changes = {"lora": LORA, "frozen_precision": "nf4", "steps": 2, "generate": {"max_new_tokens": 2}}
    settings, _, _ = case(settings_for, image_model(architecture), **changes)
    expected = run(settings | {"out": tmp_path / "cpu"})
    result = run(settings | CUDA | {"precision": "bf16"})
    assert list(result.steps["loss"]) == pytest.approx(list(expected.steps["loss"]), rel=2**-8)  # bfloat16's spacing
