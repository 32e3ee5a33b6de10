"""Quantized weights together with the other features."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import raypipe
from raypipe.models import loading
from tests import reference, samples, zoo
from tests.generation.test_generation import GREEDY, expected_tokens, save_varied_model
from tests.harness import assert_same_weights, predictions, run, run_module, weights
from tests.models.test_added_tokens import OLD, with_tokens
from tests.quantized import LORA, bnb_config, load_quantized, read_adapter, round_trip, with_adapter
from tests.splitting import Case

QLORA = {"lora": LORA, "frozen_precision": "nf4", "export_precision": "fp32"}
pytestmark = pytest.mark.extended


def assert_export_has_the_evaluated_loss(result, rows, task="causal_lm"):
    exported = reference.load(result.path / "model", task)
    assert reference.evaluation_loss(exported, rows, task) == pytest.approx(result.evals["eval_loss"].iloc[-1], 1e-5)
    return exported


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_generation_gives_the_tokens_of_the_merged_model(tmp_path, model_type):
    settings = samples.settings(tmp_path, save_varied_model(tmp_path, "causal_lm", model_type), "causal_lm")
    settings |= QLORA | {"generate": GREEDY}
    result = run(settings)
    expected = expected_tokens(settings | {"model": result.path / "model"})
    assert [line["tokens"] for line in predictions(result)] == expected


def test_added_tokens_are_trained_and_an_adapter_is_trained_on(settings_for, saved):
    rows = [{"input_ids": [OLD, *row["input_ids"], OLD + 1]} for row in zoo.ragged_rows(20, longest=9)]
    first = run(with_tokens(settings_for(saved("llama", with_tokenizer=True), rows, rows, **QLORA)))
    assert_export_has_the_evaluated_loss(first, rows)
    settings = settings_for(first.path / "adapter", rows, rows, frozen_precision="nf4", eval_at_start=True)
    assert run(settings).evals["eval_loss"].iloc[0] == pytest.approx(first.evals["eval_loss"].iloc[-1], rel=1e-6)


def test_a_classifier_trains_its_head_in_full(settings_for, tiny):
    rows = zoo.task_rows("classification", 20)
    result = run(settings_for(tiny("classification"), rows, rows, task="classification", **QLORA))
    assert_export_has_the_evaluated_loss(result, rows, "classification")


def test_a_module_of_lora_train_is_dequantized_from_a_checkpoint_and_trained(settings_for, saved, rows, tmp_path):
    load_quantized(saved("llama"), "nf4").save_pretrained(tmp_path / "nf4")
    lora = LORA | {"train": ["model.layers.1.mlp.up_proj"]}
    result = run(settings_for(tmp_path / "nf4", rows, rows, lora=lora, export_precision="fp32"))
    assert_export_has_the_evaluated_loss(result, rows)
    assert "base_model.model.model.layers.1.mlp.up_proj.weight" in read_adapter(result)


@pytest.mark.parametrize("model_type", ["gemma3", "llama4"])
@pytest.mark.parametrize("is_saved_quantized", [False, True])
def test_a_model_with_towers_is_exported_whole(settings_for, tmp_path, model_type, is_saved_quantized):
    assert Case.build("wrapped", model_type, tmp_path)
    folder = tmp_path / "model"
    original = reference.load(folder)
    if is_saved_quantized:
        options = {"quantization_config": bnb_config("nf4", llm_int8_skip_modules=["lm_head", "router"])}
        quantized = transformers.AutoModelForMultimodalLM.from_pretrained(folder, device_map="cpu", **options)
        (folder / "model.safetensors").unlink()
        quantized.save_pretrained(folder)
    rows = zoo.task_rows("causal_lm", 10, longest=12)
    exported = assert_export_has_the_evaluated_loss(run(settings_for(folder, rows, rows, steps=2, **QLORA)), rows)
    for name, weight in original.named_parameters():
        if "vision" in name:
            assert (exported.get_parameter(name) - weight).norm() <= 0.15 * is_saved_quantized * weight.norm()


def test_a_plain_module_quantizes_its_frozen_layers(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3))
    expected = round_trip(model[2].weight.detach(), "nf4")
    rows = [(torch.randn(16), index % 3) for index in range(16)]
    settings = {"freeze": ["2"], "frozen_precision": "nf4", "export_precision": "fp32", "out": tmp_path / "run"}
    run_module(settings, model, F.cross_entropy, rows)
    assert torch.equal(model[2].weight, expected)


@pytest.mark.parametrize("changes", [{}, QLORA | {"lora": LORA | {"dora": True, "targets": ["q_proj"]}}], ids=str)
def test_loading_in_parts_changes_nothing(settings_for, rows, monkeypatch, changes):
    whole = run(settings_for("mixtral", rows, **changes))
    monkeypatch.setattr(loading, "_MIN_PART_NUMEL", 1)
    parts = run(settings_for("mixtral", rows, **changes))
    assert_same_weights(parts.path / "model", weights(whole.path / "model"), tolerance=0)


def test_the_table_of_runs_takes_blocks_and_segments_in_recompute(settings_for, rows, tmp_path):
    for recompute in (False, [0, "model.layers.3"], "nested"):
        run(settings_for("llama", rows, steps=1, cuts=["model.layers.2"], recompute=recompute))
    table = raypipe.load_results(tmp_path)
    table.to_parquet(tmp_path / "runs.parquet")
    assert table["recompute"].nunique() == 3


def test_a_weight_that_the_model_clamps_in_place_is_not_quantized(settings_for, tmp_path):
    assert Case.build("causal_lm", "gemma3n_text", tmp_path)
    rows = zoo.task_rows("causal_lm", 10, longest=12)
    assert_export_has_the_evaluated_loss(run(settings_for(tmp_path / "model", rows, rows, steps=2, **QLORA)), rows)


def test_an_adapter_with_whole_linear_layers_loads_as_its_warning_says(settings_for, rows, capsys):
    run(settings_for("llama", rows, steps=1, **QLORA | {"lora": LORA | {"train": ["lm_head", "norm"]}}))
    assert "llm_int8_skip_modules" not in capsys.readouterr().err
    settings = settings_for("llama", rows, rows, steps=2, **QLORA | {"lora": LORA | {"train": ["q_proj"]}})
    result = run(settings)
    assert "llm_int8_skip_modules" in capsys.readouterr().err
    base = load_quantized(settings["model"], "nf4", llm_int8_skip_modules=["lm_head", "q_proj"])
    loss = reference.evaluation_loss(with_adapter(base, result.path / "adapter"), rows, "causal_lm")
    assert loss == pytest.approx(result.evals["eval_loss"].iloc[-1], 1e-5)
