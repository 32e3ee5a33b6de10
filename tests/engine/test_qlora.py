"""Training adapters on quantized weights, against transformers with peft and bitsandbytes."""

import pytest
import torch
from safetensors.torch import load_file

import raypipe
from raypipe.checkpoint import exported_tensors
from raypipe.ops.packed_weights import PackedWeight
from tests import reference, zoo
from tests.harness import evaluate, export_run, observed, run, weights
from tests.quantized import (
    LORA,
    WIDE,
    assert_same_adapter,
    load_quantized,
    read_adapter,
    round_trip,
    save_model,
    with_adapter,
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), **WIDE)


def train_reference(settings, rows, load_base):
    """Train the run's own first adapter in a plain loop, on the base that `load_base()` returns."""
    start = run(settings | {"steps": 1, "optimizer": {"lr": 0.0}, "out": settings["out"] + "-start"})
    return reference.train(settings, rows, prepare=lambda _: with_adapter(load_base(), start.path / "adapter"))


def assert_trains_like(settings, rows, load_base):
    result = run(settings)
    expected = train_reference(settings, rows, load_base)
    assert_same_adapter(result, expected.model)
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=1e-5)
    assert list(result.steps["grad_norm"]) == pytest.approx(expected.norms, rel=1e-5)
    return result, expected.model


@pytest.mark.sampled(5)
@pytest.mark.parametrize("alg", ["seq", "gpipe", "1f1b", "interleaved", "zero_bubble", "ddp"])
@pytest.mark.parametrize("precision", ["nf4", "int8"])
def test_every_schedule_trains_as_peft_and_bitsandbytes_do(settings_for, llama, rows, precision, alg):
    settings = settings_for(llama, rows, rows[:4], alg=alg, lora=LORA, frozen_precision=precision, eval_every=1)
    assert_trains_like(settings, rows, lambda: load_quantized(llama, precision))


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", ["gpt2", "qwen3", "gemma2", "phi", "gpt_neox", "opt", "bloom", "bart"])
def test_other_architectures_quantize_the_layers_that_transformers_does(settings_for, saved, rows, name):
    settings = settings_for(name, rows, lora=LORA, frozen_precision="nf4", recompute=True)
    assert_trains_like(settings, rows, lambda: load_quantized(saved(name), "nf4"))


@pytest.mark.extended
def test_t5_keeps_the_layers_that_must_stay_in_float32(settings_for, saved):
    rows = zoo.task_rows("seq2seq", 30)
    settings = settings_for("t5", rows, task="seq2seq", lora=LORA, frozen_precision="nf4")
    assert_trains_like(settings, rows, lambda: load_quantized(saved("t5"), "nf4", "seq2seq"))


@pytest.mark.extended
def test_dora_takes_the_lengths_of_the_quantized_weights(settings_for, llama, rows):
    settings = settings_for(llama, rows, lora=LORA | {"dora": True}, frozen_precision="nf4")
    assert_trains_like(settings, rows, lambda: load_quantized(llama, "nf4"))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("precision", ["nf4", "int8", "bf16"])
def test_fused_experts_are_packed_and_adapted(settings_for, tmp_path, rows, precision, recompute):
    folder = save_model(tmp_path / "mixtral", "mixtral", torch.bfloat16, **WIDE)
    lora = LORA | {"targets": ["q_proj", "w1", "w2", "w3"]}
    settings = settings_for(folder, rows, lora=lora, frozen_precision=precision, recompute=recompute)

    def load_rounded():
        model = reference.load(folder)
        for name, weight in model.named_parameters():
            if "_proj" in name:
                weight.data = round_trip(weight.data, precision)
        return model

    assert_trains_like(settings, rows, load_rounded)
    held = {}
    run(settings | {"out": tmp_path / "again", "steps": 1}, observed(lambda pipeline: held.update(list_held(pipeline))))
    experts = [weight for weight in held.values() if weight.ndim == 3]
    assert len(experts) == 4 and all(isinstance(weight, PackedWeight) for weight in experts)


def list_held(pipeline):
    return {name: weight for stage in pipeline.stages for name, weight in stage.weights.parameters.items()}


def test_the_embedding_and_the_head_stay_in_16_bits(settings_for, tmp_path, rows):
    folder = save_model(tmp_path / "llama", dtype=torch.float16, **WIDE)
    for precision, dtype in (("fp32", torch.float16), ("bf16", torch.bfloat16)):
        held = {}
        settings = settings_for(folder, rows, lora=LORA, frozen_precision="nf4", precision=precision, steps=1)
        run(settings, observed(lambda pipeline, held=held: held.update(list_held(pipeline))))
        assert held["model.embed_tokens.weight"].dtype is held["lm_head.weight"].dtype is dtype
        assert sum(isinstance(weight, PackedWeight) for weight in held.values()) == 4 * 7


@pytest.mark.sampled(2)
@pytest.mark.parametrize("precision", ["nf4", "int8"])
def test_the_merged_model_is_the_one_that_was_evaluated(settings_for, llama, rows, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(exported_tensors, "_MERGED_AT_ONCE", 500)
    result = run(settings_for(llama, rows, rows[:6], lora=LORA, frozen_precision=precision))
    assert {tensor.dtype for tensor in weights(result.path / "model").values()} == {torch.bfloat16}
    exact = reference.load(export_run(result.path, tmp_path / "fp32", "fp32"))
    assert reference.evaluation_loss(exact, rows[:6]) == pytest.approx(result.evals["eval_loss"].iloc[-1], rel=1e-5)
    torch.testing.assert_close(weights(result.path / "model"), exact.bfloat16().state_dict(), rtol=0, atol=0)

    on_original = with_adapter(reference.load(llama), result.path / "adapter")
    assert reference.evaluation_loss(on_original, rows[:6]) == pytest.approx(result.evals["eval_loss"].iloc[-1], 0.02)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("name", "precision", "changes"),
    [
        ("llama", "nf4", {}),
        ("llama", "int8", {}),
        ("gpt2", "nf4", {}),
        ("llama", "nf4", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}),
        ("llama", "nf4", {"bnb_4bit_quant_storage": torch.bfloat16}),
        ("llama", "nf4", {"llm_int8_skip_modules": ["model.layers.1.mlp"]}),  # which also quantizes the head
    ],
)
def test_a_checkpoint_of_bitsandbytes_loads_as_it_is(settings_for, saved, rows, tmp_path, name, precision, changes):
    folder = tmp_path / "quantized"
    load_quantized(saved(name), precision, **changes).save_pretrained(folder)
    result, trained = assert_trains_like(settings_for(folder, rows, lora=LORA), rows, lambda: load_quantized(folder))
    merged = reference.load(export_run(result.path, tmp_path / "fp32", "fp32"))
    assert not hasattr(merged.config, "quantization_config")
    expected = reference.summed_loss(trained, rows)[0].item()
    assert reference.summed_loss(merged, rows)[0].item() == pytest.approx(expected, rel=1e-5)


def test_a_quantized_checkpoint_is_not_trained_in_full_or_rounded_twice(settings_for, llama, rows, tmp_path):
    load_quantized(llama, "nf4").save_pretrained(tmp_path / "nf4")
    with pytest.raises(
        raypipe.ConfigError, match=r"is quantized to nf4, so its weights can't be trained\. Set lora=true"
    ):
        run(settings_for(tmp_path / "nf4", rows))
    with pytest.raises(raypipe.ConfigError, match="frozen_precision=int8 would round it twice"):
        run(settings_for(tmp_path / "nf4", rows, lora=LORA, frozen_precision="int8"))


@pytest.mark.extended
def test_a_model_is_evaluated_as_it_would_be_quantized(settings_for, llama, rows, tmp_path):
    model = load_quantized(llama, "nf4")
    model.save_pretrained(tmp_path / "nf4")
    expected = reference.evaluation_loss(model, rows)
    for settings in (
        settings_for(llama, rows, rows, frozen_precision="nf4"),
        settings_for(tmp_path / "nf4", rows, rows),
    ):
        assert evaluate(settings).evals["eval_loss"].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("alg", ["pipedream", "2bw", "aggmsnag_ws_ga", "msnag"])
def test_an_asynchronous_run_is_that_on_the_dequantized_model(settings_for, llama, rows, tmp_path, alg):
    dequantized = reference.load(llama)
    for name, weight in dequantized.named_parameters():
        if "_proj" in name:
            weight.data = round_trip(weight.data, "nf4")
    dequantized.save_pretrained(tmp_path / "dequantized")
    changes = {"alg": alg, "lora": LORA, "cuts": ["model.layers.2"], "optimizer": {"momentum": 0.9}}
    result = run(settings_for(llama, rows, frozen_precision="nf4", recompute=True, **changes))
    expected = run(settings_for(tmp_path / "dequantized", rows, **changes))
    torch.testing.assert_close(read_adapter(result), read_adapter(expected), rtol=0, atol=1e-6)


@pytest.mark.extended
def test_a_resumed_run_quantizes_the_same_weights_on_other_stages(settings_for, llama, rows):
    settings = settings_for(llama, rows, lora=LORA, frozen_precision="nf4", precision="bf16")
    whole = run(settings | {"out": settings["out"] + "-whole"})
    run(settings | {"steps": 2})
    resumed = run(settings | {"stages": 3})
    torch.testing.assert_close(read_adapter(resumed), read_adapter(whole), rtol=0, atol=0)
    saved_tensors = {}
    for path in (resumed.path / "checkpoints/step-5").glob("*.safetensors"):
        saved_tensors |= load_file(path)
    assert all(".lora_" in key for key in saved_tensors)
