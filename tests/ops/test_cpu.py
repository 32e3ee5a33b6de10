"""The shortcuts that CPUs take leave out nothing, and lose no precision."""

import pytest
import torch

from raypipe.ops import cpu


def test_only_rows_of_zeros_are_left_out_of_a_product():
    left = torch.zeros(100, 512)
    left[3, 0] = 1
    left[5, -1] = -1e-42  # a subnormal number
    left[7, -1] = float("nan")
    left[9, 100] = float("inf")
    assert cpu.find_nonzero_rows(left, torch.ones(512, 512)).tolist() == [3, 5, 7, 9]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_product_in_half_precision_is_the_exact_one_rounded(dtype):
    torch.manual_seed(0)
    left = torch.randn(64, 128).to(dtype)
    right = torch.randn(128, 96).to(dtype)
    bias = torch.randn(96).to(dtype)
    exact = torch.addmm(bias.double(), left.double(), right.double())
    torch.testing.assert_close(cpu.matmul(left, right, bias), exact.to(dtype))


def test_autocast_does_not_undo_the_upcast_of_a_product(monkeypatch):
    monkeypatch.setattr(cpu, "_should_upcast", lambda left, right: left.dtype is torch.bfloat16)
    left, right = torch.ones(2, 64, 64, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile(record_shapes=True) as profile:
        cpu.matmul(left, right)
    products = [event for event in profile.events() if event.name == "aten::mm"]
    assert [product.input_dtypes[:2] for product in products] == [["float", "float"]]
