"""Whole runs with `weight_precision=bf16` and `adamw8bit`."""

import pytest
import torch
from safetensors.torch import load_file

from tests import reference, zoo
from tests.harness import assert_same_weights, observed, run, weights
from tests.quantized import WIDE, save_model

ADAM_8_BIT = {"name": "adamw8bit", "lr": 1e-3, "clip": 0.3}
SIX_BYTES = {"weight_precision": "bf16", "precision": "bf16", "optimizer": ADAM_8_BIT}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16, **WIDE)


def test_a_checkpoint_holds_four_bytes_for_each_weight_of_a_large_matrix(settings_for, llama, rows):
    result = run(settings_for(llama, rows, steps=1, **SIX_BYTES))
    tensors = {}
    for path in (result.path / "checkpoints/step-1").glob("*.safetensors"):
        tensors |= load_file(path)
    size = sum(tensor.nbytes for key, tensor in tensors.items() if key.startswith("lm_head.weight"))
    assert 4 <= size / tensors["lm_head.weight"].numel() < 4.04
    assert {tensor.dtype for tensor in weights(result.path / "model").values()} == {torch.bfloat16}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "mamba"])
def test_the_gradients_are_those_of_float32_weights_up_to_rounding(settings_for, tmp_path, rows, name, precision):
    folder = save_model(tmp_path / "model", name, torch.bfloat16)
    settings = settings_for(folder, rows, weight_precision="bf16", precision=precision, loss_scale=128, steps=3)
    result = run(settings | {"export_precision": "fp32"})
    expected = reference.train(settings, rows)
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=2e-3)
    assert list(result.steps["grad_norm"]) == pytest.approx(expected.norms, rel=0.03)
    start = torch.nn.utils.parameters_to_vector(reference.load(folder).parameters())
    moved = torch.nn.utils.parameters_to_vector(reference.load(result.path / "model").parameters()) - start
    expected_move = torch.nn.utils.parameters_to_vector(expected.model.parameters()) - start
    assert (moved - expected_move).norm() < 0.15 * expected_move.norm()


def test_the_cuts_change_no_bit_and_the_seed_does(settings_for, llama, rows):
    whole = run(settings_for(llama, rows, stages=1, **SIX_BYTES))
    split = run(settings_for(llama, rows, stages=3, alg="zero_bubble", **SIX_BYTES))
    assert_same_weights(split.path / "model", weights(whole.path / "model"), tolerance=0)
    reseeded = run(settings_for(llama, rows, stages=1, seed=1, **SIX_BYTES))
    assert not torch.equal(*(weights(result.path / "model")["lm_head.weight"] for result in (whole, reseeded)))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("changes", [{}, {"alg": "aggmsnag_ws_ga"}, {"alg": "2bw"}, {"lora": True}], ids=str)
def test_a_resumed_run_has_the_same_bits(settings_for, llama, rows, changes):
    settings = settings_for(llama, rows, cuts=["model.layers.2"], checkpoint={"every": 2}, **SIX_BYTES, **changes)
    whole = run(settings | {"out": settings["out"] + "-whole"})
    assert whole.steps["loss"].iloc[-1] < whole.steps["loss"].iloc[0]
    run(settings | {"steps": 2})
    assert_same_weights(run(settings).path / "model", weights(whole.path / "model"), tolerance=0)


@pytest.mark.extended
def test_the_copies_of_a_tied_weight_and_the_replicas_stay_equal(settings_for, tmp_path, rows):
    pipelines = []
    folder = save_model(tmp_path / "model", "qwen3", torch.bfloat16, **WIDE)
    run(settings_for(folder, rows, cuts=["model.layers.1"], replicas=2, **SIX_BYTES), observed(pipelines.append))
    first, *others = (stage.weights.parameters["model.embed_tokens.weight"] for stage in pipelines[0].stages)
    assert len(others) == 3 and all(torch.equal(first, other) for other in others)
    assert not torch.equal(first, reference.load(folder).get_input_embeddings().weight)


def test_the_gradient_of_a_common_token_is_not_lost_to_rounding(settings_for, llama):
    rows = [{"input_ids": [7] * (zoo.POSITIONS - 1) + [8]}] * 10
    freeze = ["model.layers", "model.norm", "lm_head"]
    settings = settings_for(llama, rows, agg=1, steps=1, weight_precision="bf16", freeze=freeze)
    expected = reference.train(settings, rows, prepare=train_only_the_embedding)
    assert run(settings).steps["grad_norm"].item() == pytest.approx(expected.norms[0], rel=0.01)


def train_only_the_embedding(model):
    model.requires_grad_(False)
    model.get_input_embeddings().requires_grad_(True)
