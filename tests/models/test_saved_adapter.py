"""`model` may name a peft adapter, which then trains on as it does in peft."""

import json

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from raypipe import ConfigError
from raypipe.config import json_settings, load_config
from tests import reference, zoo
from tests.engine.test_adapters import LORA
from tests.harness import TOLERANCE, assert_same_weights, evaluate, export_run, job_of, run, weights
from tests.models.test_added_tokens import OLD, resize, with_tokens
from tests.splitting import Case


def save_adapter(base, folder, prepare=lambda model: None, **options):
    """Save an adapter that peft alone has made, with random values in all that it trains."""
    model = reference.load(base)
    prepare(model)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | options))
    torch.manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def assert_trains_on(settings, base, rows, prepare=lambda model: None):
    """Check a run against peft's loop from the same adapter, and that peft loads the result. Return that."""

    def load_adapter(model, folder=settings["model"]):
        prepare(model)
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True).train()

    expected = reference.train(settings | {"model": base}, rows, prepare=load_adapter)
    result = run(settings)
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=TOLERANCE)
    assert list(result.steps["grad_norm"]) == pytest.approx(expected.norms, rel=1e-4)
    merged = expected.model.merge_and_unload().state_dict()
    assert_same_weights(result.path / "model", merged)
    reloaded = load_adapter(reference.load(base, settings["task"]), result.path / "adapter").merge_and_unload()
    torch.testing.assert_close(reloaded.state_dict(), merged, rtol=0, atol=TOLERANCE)
    assert json.loads((result.path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    return result


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": r".*[12]\..*(q|down)_proj", "rank_pattern": {"q_proj": 3}, "use_rslora": True}),
        ("llama", {"modules_to_save": ["lm_head"], "layers_to_transform": [1], "target_modules": ["v_proj"]}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True}),
        ("gpt2", {"trainable_token_indices": [9, 4, 200], "bias": "lora_only"}),
        ("phi", {"lora_bias": True, "exclude_modules": ["fc1"]}),
        ("mixtral", {}),
    ],
)
def test_an_adapter_from_peft_trains_on_as_it_does_there(settings_for, saved, rows, tmp_path, name, options):
    adapter = save_adapter(saved(name), tmp_path / "adapter", **options)
    assert_trains_on(settings_for(adapter, rows, steps=3), saved(name), rows)


@pytest.mark.extended
def test_an_adapter_that_holds_resized_embeddings_keeps_them(settings_for, saved, rows, tmp_path):
    def grow(model):
        model.resize_token_embeddings(OLD + 2, mean_resizing=False)

    adapter = save_adapter(saved("llama"), tmp_path / "adapter", grow)
    rows = [{"input_ids": [OLD + 1, *row["input_ids"], OLD]} for row in rows]
    assert_trains_on(settings_for(adapter, rows, steps=3), saved("llama"), rows, grow)


@pytest.mark.extended
def test_a_runs_adapter_trains_on_with_its_tokens_and_resumes(settings_for, saved, rows, tmp_path):
    base = saved("llama", with_tokenizer=True)
    rows = [{"input_ids": [OLD + 1, *row["input_ids"], OLD]} for row in rows]
    first = run(with_tokens(settings_for(base, rows, rows, steps=2, lora=LORA)))
    adapter = first.path / "adapter"
    transformers.GenerationConfig(eos_token_id=[OLD + 1]).save_pretrained(adapter)
    scored = evaluate(settings_for(adapter, rows, rows, steps=None))
    assert scored.metrics["eval_loss"] == pytest.approx(first.metrics["eval_loss"], rel=TOLERANCE)

    same_lora = LORA | {"targets": "all-linear"}
    second = assert_trains_on(settings_for(adapter, rows, steps=3, lora=same_lora), base, rows, resize)
    for folder in ("model", "adapter"):
        assert transformers.GenerationConfig.from_pretrained(second.path / folder).eos_token_id == [OLD + 1]
        assert len(transformers.AutoTokenizer.from_pretrained(second.path / folder)) == OLD + 2
    assert_same_weights(export_run(second.path, tmp_path / "export"), weights(second.path / "model"))

    settings = settings_for(adapter, rows, steps=1)
    run(settings)
    assert_same_weights(run(settings | {"steps": 3, "stages": 3}).path / "model", weights(second.path / "model"))

    one_more = run(with_tokens(settings_for(adapter, rows, steps=0), ["<|third|>"]))
    embedding = weights(one_more.path / "model")["model.embed_tokens.weight"]
    assert len(embedding) == OLD + 3
    assert torch.equal(embedding[:-1], weights(first.path / "model")["model.embed_tokens.weight"])

    tensors = load_file(adapter / "adapter_model.safetensors")
    save_file({key: 2 * tensor for key, tensor in tensors.items()}, adapter / "adapter_model.safetensors")
    with pytest.raises(ConfigError, match="has changed"):
        run(settings | {"steps": 4})


@pytest.mark.extended
def test_a_classifiers_adapter_brings_its_head_and_its_classes(settings_for, tmp_path, capsys):
    Case.build("masked_lm", "bert", tmp_path)
    rows = zoo.task_rows("classification", 20)
    settings = settings_for(tmp_path / "model", rows, rows, task="classification", steps=2, lora=LORA)
    settings["data"]["labels"] = ["no", "yes", "maybe"]
    first = run(settings)
    assert "lacks" in capsys.readouterr().err
    second = run(settings_for(first.path / "adapter", rows, rows, task="classification", steps=0))
    assert "lacks" not in capsys.readouterr().err
    assert_same_weights(second.path / "model", weights(first.path / "model"), tolerance=0)
    assert json.loads((second.path / "adapter/labels.json").read_text()) == ["no", "yes", "maybe"]


@pytest.mark.parametrize(
    ("saved_changes", "lora", "message"),
    [
        ({}, {"r": 4}, "lora.r=4 differs from the adapter .* which has 2. Leave lora.r out"),
        ({}, False, "lora is off, but"),
        ({}, {"dora": True}, "lora.dora=true differs"),
        ({}, {"targets": ["q_proj"]}, r"lora.targets=.* differs"),
        ({"peft_type": "IA3"}, None, "of the type IA3, and raypipe trains only LoRA"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights=pissa, which changes the weights of its base"),
        ({"layer_replication": [[0, 2], [1, 4]]}, None, "layer_replication, a variant"),
        ({"base_model_name_or_path": None}, None, "names no base"),
        ({"base_model_name_or_path": "/no/such/folder"}, None, "names a base that can't be used"),
        ({"r": 3}, None, "does not fit its base .* size mismatch"),
        ({"target_modules": ["q_proj"]}, None, "does not fit its base .* has no place for"),
    ],
)
def test_an_adapter_that_cannot_train_on_is_refused(settings_for, saved, rows, tmp_path, saved_changes, lora, message):
    config = save_adapter(saved("llama"), tmp_path / "adapter") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | saved_changes))
    with pytest.raises(ConfigError, match=message):
        job_of(settings_for(tmp_path / "adapter", rows) | ({} if lora is None else {"lora": lora}))


@pytest.mark.parametrize("changes", [{}, {"lora.dropout": 0.2}])
def test_a_trial_of_a_sweep_takes_the_adapters_settings_too(settings_for, saved, rows, tmp_path, changes):
    adapter = save_adapter(saved("llama"), tmp_path / "adapter", target_modules=["q_proj"], lora_alpha=3)
    every_setting = json_settings(load_config(settings_for(adapter, rows) | changes))
    lora = job_of(every_setting).config.lora
    assert (lora.r, lora.alpha, lora.targets, lora.dropout) == (2, 3, ["q_proj"], changes.get("lora.dropout", 0))


def test_an_adapter_may_be_named_by_its_hub_id(settings_for, saved, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--someone--adapter"
    commit = "0" * 40
    folder = save_adapter(saved("llama"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    expected = reference.evaluation_loss(peft.PeftModel.from_pretrained(reference.load(saved("llama")), folder), rows)
    scored = evaluate(settings_for("someone/adapter", rows, rows, steps=None))
    assert scored.metrics["eval_loss"] == pytest.approx(expected, rel=TOLERANCE)
