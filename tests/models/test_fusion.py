"""A fused layer has the results of the code that it replaces, and only such code is replaced."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama
from transformers.pytorch_utils import Conv1D

from raypipe.engine.passes import forward_context
from raypipe.models import fusion
from raypipe.models.loading import CPU
from raypipe.models.patches import PatchContext, accumulate_grads_in_place
from raypipe.ops import rotary
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.tasks.base import MicroBatch
from tests import zoo


def run_both_passes(module, input, grad_output):
    torch.manual_seed(1)
    input = input.clone().requires_grad_()
    output = module(input)
    output.backward(grad_output.to(output.dtype))
    return output, input.grad, {name: weight.grad for name, weight in module.named_parameters() if weight.requires_grad}


def is_fused(module):
    return "forward" in vars(module)


def make_adapted_pair(layer, **options):
    """Return a layer under peft's adapter, and a copy that raypipe has patched."""
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **options)
    plain = peft.inject_adapter_in_model(config, nn.Sequential(layer))
    patched = copy.deepcopy(plain)
    context = PatchContext(None, False, WeightGradQueue())
    accumulate_grads_in_place(patched, context)
    fusion.fuse_adapters(patched, context.grad_queue)
    return plain, patched


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_adapted_layer_has_the_results_of_peft(is_transposed, dropout):
    torch.manual_seed(0)
    layer = Conv1D(256, 192) if is_transposed else nn.Linear(192, 256)
    plain, patched = make_adapted_pair(layer, lora_dropout=dropout, fan_in_fan_out=is_transposed)
    input = torch.randn(4, 50, 192)
    grad_output = torch.randn(4, 50, 256) / 100
    grad_output[:, 40:] = 0  # as padding has, which a CPU leaves out of its products
    assert is_fused(patched[0])
    torch.testing.assert_close(run_both_passes(patched, input, grad_output), run_both_passes(plain, input, grad_output))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}])
def test_other_kinds_of_adapter_run_the_code_of_peft(options):
    assert not is_fused(make_adapted_pair(nn.Linear(8, 8), **options)[1][0])


def test_a_layer_that_is_trained_under_its_adapter_gets_its_gradients():
    plain, patched = (model.requires_grad_() for model in make_adapted_pair(nn.Linear(8, 8)))
    tensors = torch.randn(2, 5, 8)
    torch.testing.assert_close(run_both_passes(patched, *tensors), run_both_passes(plain, *tensors))


@pytest.mark.parametrize("shape", [(24,), (3, 5, 24)])
def test_a_norm_has_the_results_of_transformers(shape):
    torch.manual_seed(0)
    plain = modeling_llama.LlamaRMSNorm(24, eps=0.1)
    nn.init.normal_(plain.weight)
    patched = copy.deepcopy(plain)
    fusion.fuse_norms(patched, has_narrow_activations=False)
    tensors = torch.randn(2, *shape)
    assert is_fused(patched)
    torch.testing.assert_close(run_both_passes(patched, *tensors), run_both_passes(plain, *tensors))


@pytest.mark.parametrize(
    ("name", "is_like_llama"), [("qwen3", True), ("granite", True), ("gemma2", False), ("cohere", False)]
)
def test_only_norms_with_the_code_of_llama_are_fused(name, is_like_llama):
    model = zoo.build(name)
    fusion.fuse_norms(model, has_narrow_activations=False)
    assert is_fused(model.model.norm) == is_like_llama


@pytest.mark.parametrize("angle_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_rotary_embedding_changes_no_bit(dtype, angle_dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 7, heads, 8).to(dtype).transpose(1, 2).requires_grad_() for heads in (4, 2)]
    cos, sin = torch.randn(2, 1, 7, 8).to(angle_dtype)
    expected = modeling_llama.apply_rotary_pos_emb(*inputs, cos, sin)
    outputs = rotary.rotate(*inputs, cos[:, None], sin[:, None])
    grads = [torch.randn_like(output) for output in expected]
    torch.testing.assert_close(
        (outputs, torch.autograd.grad(outputs, inputs, grads)),
        (expected, torch.autograd.grad(expected, inputs, grads)),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize(("name", "calls"), [("qwen3", 2), ("cohere", 0), ("phi", 2), ("olmo2", 0)])
def test_only_rotary_embeddings_with_the_code_of_llama_are_replaced(name, calls, monkeypatch):
    seen = []
    monkeypatch.setattr(fusion, "rotate", lambda *tensors: seen.append(1) or rotary.rotate(*tensors))
    monkeypatch.setitem(zoo.ARCHITECTURES, "olmo2", ("olmo2", zoo.ARCHITECTURES["llama"][1]))  # it adds casts
    model = zoo.build(name)
    fusion.fuse_rotary_embeddings(model)
    input_ids = torch.arange(5, 12)[None]
    expected = model(input_ids).logits
    with forward_context(MicroBatch({}, {}), CPU, torch.float32):
        assert torch.equal(model(input_ids).logits, expected)
    assert len(seen) == calls
