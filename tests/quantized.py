"""References for quantized weights: transformers with peft and bitsandbytes, and nothing from raypipe."""

import bitsandbytes.functional as bnb
import peft
import torch
import transformers
from safetensors.torch import load_file

from tests import reference, zoo

WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
"""Sizes for a Llama and its relatives at which a matrix has many blocks of 64."""
LORA = {"r": 4, "alpha": 8}


def bnb_config(precision, **changes):
    if precision == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0, **changes)
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | changes
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32, **settings)


def load_quantized(folder, precision=None, task="causal_lm", **changes):
    """Load a model as a user of transformers does for QLoRA. With no `precision`, its checkpoint is quantized."""
    options = {} if precision is None else {"quantization_config": bnb_config(precision, **changes)}
    model = reference.AUTO[task].from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", use_kernels=False, **options
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # or an evaluation would repack the weights of `Linear4bit`
    return model.train()


def round_trip(weight, precision):
    """Return a weight as it is once bitsandbytes has quantized it."""
    if precision == "bf16":
        return weight.bfloat16().float()
    if precision == "nf4":
        return bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=True))
    codes, scales, _ = bnb.int8_vectorwise_quant(weight.flatten(0, -2).half())
    return bnb.int8_vectorwise_dequant(codes, scales).view(weight.shape)


def save_model(folder, name="llama", dtype=torch.float32, **changes):
    """Save a model of the zoo, and return its folder."""
    zoo.build(name, **changes).to(dtype).save_pretrained(folder)
    return str(folder)


def with_adapter(base, folder):
    """Return `base` with the adapter in `folder`, ready to train."""
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).train()


def read_adapter(result):
    return load_file(result.path / "adapter/adapter_model.safetensors")


def assert_same_adapter(result, model, tolerance=1e-5):
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert any(tensor.abs().max() > 100 * tolerance for key, tensor in expected.items() if "lora_B" in key)
    torch.testing.assert_close(read_adapter(result), expected, rtol=0, atol=tolerance)
