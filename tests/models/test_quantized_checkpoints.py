"""Checkpoints in FP8 and MXFP4, against what transformers makes of them, and those that are refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import raypipe
from tests import reference, zoo
from tests.harness import assert_matches, run
from tests.quantized import LORA, WIDE, load_quantized, save_model

BLOCK = 16


def rewrite(folder, quantize, quantization_config):
    """Replace each tensor of a saved model by what `quantize(key, tensor)` returns, if anything."""
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        tensors |= quantize(key, tensor) or {key: tensor}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return folder


def to_fp8(key, tensor):
    if ".layers." not in key or tensor.ndim != 2 or key.endswith("gate.weight"):
        return None
    blocks = tensor.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
    return {key: codes.reshape(tensor.shape), f"{key}_scale_inv": scales}


def to_mxfp4(key, tensor):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = tensor.shape
    codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    return {f"{key}_blocks": codes, f"{key}_scales": torch.randint(120, 123, codes.shape[:-1], dtype=torch.uint8)}


def save_fp8(folder, name):
    save_model(folder, name, **WIDE)
    return rewrite(folder, to_fp8, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]})


def save_mxfp4(folder):
    sizes = zoo.ARCHITECTURES["mixtral"][1] | WIDE | {"vocab_size": zoo.VOCABULARY}
    torch.manual_seed(0)
    transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes)).save_pretrained(folder)
    return rewrite(folder, to_mxfp4, {"quant_method": "mxfp4"})


def save_dequantized(folder, destination):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, use_kernels=False
    )
    model.save_pretrained(destination)
    return str(destination)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", ["fp8", "fp8 with experts", "mxfp4"])
def test_a_checkpoint_trains_as_the_model_that_transformers_dequantizes(settings_for, tmp_path, rows, kind):
    folder = tmp_path / "quantized"
    if kind == "mxfp4":
        save_mxfp4(folder)
    else:
        save_fp8(folder, "llama" if kind == "fp8" else "mixtral")
    plain = save_dequantized(folder, tmp_path / "plain")
    settings = settings_for(folder, rows)
    assert_matches(run(settings), reference.train(settings | {"model": plain}, rows))

    qlora = {"lora": LORA, "frozen_precision": "nf4", "steps": 2}
    losses, expected = (list(run(settings_for(model, rows, **qlora)).steps["loss"]) for model in (folder, plain))
    assert losses == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_another_format_is_refused_with_what_to_use(settings_for, tmp_path, rows, method):
    save_model(tmp_path / "model")
    rewrite(tmp_path / "model", lambda key, tensor: None, {"quant_method": method, "bits": 4})
    with pytest.raises(raypipe.ConfigError, match=f"quantized with {method}.*lora=true frozen_precision=nf4"):
        run(settings_for(tmp_path / "model", rows, lora=True))


def test_experts_that_were_quantized_one_by_one_are_refused(settings_for, tmp_path, rows):
    def mark_experts(key, tensor):
        if ".experts." in key:
            return {key: tensor.to(torch.int8), key.replace(".weight", ".SCB"): torch.ones(len(tensor))}

    save_model(tmp_path / "model", "mixtral")
    rewrite(tmp_path / "model", mark_experts, {"quant_method": "bitsandbytes", "load_in_8bit": True})
    with pytest.raises(raypipe.ConfigError, match=r"joins that with other tensors.*frozen_precision=nf4"):
        run(settings_for(tmp_path / "model", rows, lora=True))


@pytest.mark.extended
def test_a_checkpoint_whose_codes_do_not_match_its_config_is_refused(settings_for, saved, tmp_path, rows):
    folder = tmp_path / "model"
    load_quantized(saved("llama"), "nf4").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    with pytest.raises(raypipe.ConfigError, match=r"does not hold .* weights. Check that they are complete"):
        run(settings_for(folder, rows, lora=True))
