"""Matrix products give the same numbers by every route, and a backlog changes no bit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from raypipe.ops import matmul
from raypipe.ops.cpu import recycle_gradients
from raypipe.ops.layers import accumulate_in_place
from raypipe.ops.weight_grads import WeightGradQueue


@pytest.mark.parametrize("library", [None, "oneDNN", "OpenBLAS"])
@pytest.mark.parametrize("used", [50, 40, 1, 0], ids="{} of 50 tokens in the loss".format)
def test_large_layers_have_the_gradients_of_autograd(monkeypatch, library, used):
    monkeypatch.setattr(matmul, "fast_library", lambda: library)
    monkeypatch.setattr(matmul, "_TILE_ELEMENTS", 1 << 17)
    monkeypatch.setattr(matmul, "_MKL_COLUMNS", 40)
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(256, 700), Conv1D(300, 700)), torch.randn(2, 3, 50, 256)

    def loss(x):
        """One token counts only in the last column, so its gradient begins with zeros and must not be left out."""
        output = model(x)
        return (output[:, :used].square().sum() + output[0, -1, -1] * bool(used)) / output.numel()

    expected = torch.autograd.grad(sum(map(loss, inputs)), list(model.parameters()))
    accumulate_in_place(model, WeightGradQueue())
    for _ in range(2):  # the second step writes over the first one's gradients
        recycle_gradients(model.parameters())
        model.zero_grad()
        for x in inputs:
            loss(x).backward()
        torch.testing.assert_close([each.grad for each in model.parameters()], list(expected), rtol=1e-4, atol=1e-8)


def test_only_rows_of_zeros_are_left_out_of_a_product():
    left = torch.zeros(100, 512)
    left[3, 0], left[5, -1], left[7, -1], left[9, 100] = 1, -1e-42, float("nan"), float("inf")
    assert matmul.nonzero_rows(left, torch.ones(512, 512)).tolist() == [3, 5, 7, 9]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_product_in_half_precision_is_the_exact_one_rounded(dtype):
    torch.manual_seed(0)
    left, right, bias = (torch.randn(*shape).to(dtype) for shape in ((64, 128), (128, 96), (96,)))
    exact = torch.addmm(bias.double(), left.double(), right.double())
    torch.testing.assert_close(matmul.matmul(left, right, bias), exact.to(dtype))


def test_autocast_does_not_narrow_a_widened_product_again(monkeypatch):
    monkeypatch.setattr(matmul, "_lacks_kernel", lambda left, right: left.dtype is torch.bfloat16)
    left, right = torch.ones(2, 4, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile(record_shapes=True) as profile:
        matmul.matmul(left, right)
    assert [each.input_dtypes[:2] for each in profile.events() if each.name == "aten::mm"] == [["float", "float"]]


def test_the_moment_of_a_weight_pass_changes_no_bit_even_if_the_weight_is_also_used_directly():
    def gradient(waits):
        torch.manual_seed(0)
        layer, backlog = nn.Linear(8, 8), WeightGradQueue()
        accumulate_in_place(layer, backlog)
        for micro, x in enumerate(torch.randn(6, 5, 8)):
            with backlog.deferring(micro if waits else None):
                (F.linear(layer(x), layer.weight) if micro % 3 == 2 else layer(x)).square().sum().backward()
            assert micro or (layer.weight.grad is None) == waits
        for micro in reversed(range(6)):
            backlog.flush(micro)
        return layer.weight.grad

    assert torch.equal(gradient(waits=True), gradient(waits=False))
