"""A stage holds its own weights and no others."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, LlamaConfig, LlamaForCausalLM

from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.engine.memory import memory_in_use, peak_memory, release_memory
from raypipe.models import loading
from raypipe.models.finding import find_model
from raypipe.partition.ghost import Ghost
from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, job_of, run, weights


def names_of_real_weights(model):
    return [name for name, parameter in model.named_parameters() if not isinstance(parameter, Ghost)]


def test_each_stage_holds_only_its_own_weights(settings_for, rows):
    pipeline = LocalPipeline()
    run(settings_for("llama", rows, stages=3, cuts=["model.layers.1", "model.layers.3"], steps=1), pipeline)
    held = [names_of_real_weights(stage.model) for stage in pipeline.stages]
    layers_of_middle_stage = {name.split(".")[2] for name in held[1]}
    assert layers_of_middle_stage == {"1", "2"}
    assert sorted(held[0] + held[1] + held[2]) == sorted(zoo.build("llama").state_dict())


def test_weights_that_differ_in_the_checkpoint_stay_untied_whatever_the_config_says(settings_for, rows, tmp_path):
    zoo.build("gpt2", tie_word_embeddings=False).save_pretrained(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    settings = settings_for(tmp_path / "model", rows, cuts=["transformer.h.2"])
    expected = reference.train(settings, rows)
    assert not torch.equal(expected.model.lm_head.weight, expected.model.transformer.wte.weight)
    assert_matches(run(settings), expected)


def test_a_missing_weight_is_drawn_from_the_seed_whatever_the_cuts(settings_for, rows, tmp_path, capsys):
    zoo.build("llama").save_pretrained(tmp_path / "model")
    tensors = load_file(tmp_path / "model/model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model/model.safetensors", {"format": "pt"})

    def export_untrained(stages, seed):
        return run(settings_for(tmp_path / "model", rows, steps=0, stages=stages, seed=seed)).path / "model"

    one_stage = export_untrained(stages=1, seed=0)
    three_stages = export_untrained(stages=3, seed=0)
    other_seed = export_untrained(stages=1, seed=1)
    assert "lacks lm_head.weight" in capsys.readouterr().err
    assert_same_weights(three_stages, weights(one_stage), tolerance=0)
    assert not torch.equal(weights(other_seed)["lm_head.weight"], weights(one_stage)["lm_head.weight"])


def test_a_stage_reads_a_half_precision_checkpoint_without_a_float32_copy(settings_for, rows, tmp_path):
    zoo.build("llama").bfloat16().save_pretrained(tmp_path / "model")
    settings = settings_for(tmp_path / "model", rows, steps=2)
    job = job_of(settings)
    model, _ = job.model.load(set(job.graph.weights), seed=0)
    assert {weight.dtype for weight in model.parameters() if weight.ndim == 2} == {torch.bfloat16}
    assert_matches(run(settings), reference.train(settings, rows))


@pytest.mark.parametrize(
    ("architecture", "file_format"), [("llama", "bin"), ("llama", "shards"), ("mixtral", "safetensors")]
)
def test_each_matrix_is_read_in_the_type_in_which_it_is_saved(architecture, file_format, tmp_path):
    saved = zoo.build(architecture, tie_word_embeddings=False).bfloat16()
    saved.lm_head.float()
    saved.model.embed_tokens.half()
    if file_format == "bin":
        saved.config.save_pretrained(tmp_path)
        torch.save(saved.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        saved.save_pretrained(tmp_path, max_shard_size="20KB" if file_format == "shards" else "1GB")
    source = find_model(str(tmp_path), MODEL_FOR_CAUSAL_LM_MAPPING, "causal_lm").pin_files()
    model, missing = source.load(set(saved.state_dict()), seed=0)
    assert not missing
    for name, expected in saved.named_parameters():
        loaded = model.get_parameter(name)
        assert loaded.dtype is (expected.dtype if expected.ndim > 1 else torch.float32), name
        assert torch.equal(loaded.float(), expected.float()), name


def test_tied_weights_that_are_saved_in_different_types_stay_tied(tmp_path):
    saved = zoo.build("gpt2").bfloat16()
    saved.config.save_pretrained(tmp_path)
    tensors = saved.state_dict() | {"lm_head.weight": saved.lm_head.weight.detach().float()}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    source = find_model(str(tmp_path), MODEL_FOR_CAUSAL_LM_MAPPING, "causal_lm").pin_files()
    model, _ = source.load({"lm_head.weight"}, seed=0)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(model.lm_head.weight.float(), tensors["lm_head.weight"])


@pytest.mark.extended
def test_a_large_head_is_not_in_memory_twice_beside_all_the_other_weights(settings_for, rows, tmp_path, monkeypatch):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 8}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=80_000, **sizes))
    llama.save_pretrained(tmp_path / "model")
    job = job_of(settings_for(tmp_path / "model", rows))
    monkeypatch.setattr(loading, "_MIN_PART_NUMEL", 1)

    release_memory(loading.CPU)
    bytes_before = memory_in_use(loading.CPU)
    loading.load_stage_weights(job.model, job.config, job.graph.weights, set(job.graph.weights), loading.CPU)
    extra_bytes = peak_memory(loading.CPU) - bytes_before - llama.get_memory_footprint()
    assert extra_bytes < llama.lm_head.weight.nbytes / 2
