"""The CPU's causal attention is as near to the exact result as torch's own kernel in the same precision."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from raypipe.ops import cpu, cpu_attention
from raypipe.partition.shape_only import ShapeOnlyMode


def attend_with_torch(query, key, value, scale):
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output.transpose(1, 2)


def run_both_passes(attend, inputs, grad_output):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = attend(*inputs)
    return output, *torch.autograd.grad(output, inputs, grad_output.to(output.dtype))


@settings(max_examples=20, deadline=None)
@given(
    rows=st.integers(1, 2),
    length=st.integers(32, 200),
    heads=st.sampled_from([(1, 1), (6, 2), (4, 4)]),
    scale=st.sampled_from([None, 0.7]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    max_kept_length=st.sampled_from([0, 512]),
    may_be_native=st.booleans(),
)
def test_both_passes_are_within_rounding(rows, length, heads, scale, dtype, max_kept_length, may_be_native):
    torch.manual_seed(length)
    inputs = [torch.randn(rows, length, count, 16).to(dtype).transpose(1, 2) for count in (*heads, heads[1])]
    grad_output = torch.randn(rows, length, heads[0], 16).to(dtype)
    exact = run_both_passes(lambda *x: attend_with_torch(*x, scale), [x.double() for x in inputs], grad_output)
    theirs = run_both_passes(lambda *x: attend_with_torch(*x, scale), inputs, grad_output)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_attention, "MAX_KEPT_LENGTH", max_kept_length)
        if not may_be_native:
            patch.setattr(cpu, "has_instructions_for", lambda dtype: False)
        ours = run_both_passes(lambda *x: cpu_attention.causal_attention(*x, scale, dtype), inputs, grad_output)

    for our_result, their_result, exact_result in zip(ours, theirs, exact, strict=True):
        assert our_result.dtype is dtype
        assert (our_result - exact_result).norm() < 2 * (their_result - exact_result).norm()


def test_scores_are_not_rounded_before_the_softmax():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 64, 16)
    inputs = [tensor.bfloat16() for tensor in (query + 8, key / 8 + 8, value)]  # scores near 256, a step of 2 in bf16
    exact = attend_with_torch(*(tensor.double() for tensor in inputs), None)
    output = cpu_attention.causal_attention(*inputs, None, torch.bfloat16)
    assert (output - exact).norm() < 2**-7 * exact.norm()


def test_counting_a_layer_leaves_its_later_calls_causal():
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 96, 8).bfloat16() for heads in (71, 1, 1)]
    with ShapeOnlyMode():
        cpu_attention.causal_attention(*inputs, None, torch.bfloat16)
    output = cpu_attention.causal_attention(*inputs, None, torch.bfloat16)
    exact = attend_with_torch(*(tensor.double() for tensor in inputs), None)
    assert (output - exact).norm() < 2**-7 * exact.norm()


def test_the_precision_of_other_products_is_left_as_it_was():
    before = torch.backends.mkldnn.matmul.fp32_precision
    cpu_attention.causal_attention(*torch.ones(3, 1, 1, 32, 8), None, torch.bfloat16)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
