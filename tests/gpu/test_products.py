"""On a GPU, products of half-precision factors are added to float32 gradients without being rounded first."""

import pytest
import torch
from torch import nn

from raypipe.data.batching import BatchShape
from raypipe.ops import layers
from raypipe.planner.measure import measure_counts
from tests.harness import job_of
from tests.ops.test_experts import assert_experts_follow_cast_weights
from tests.unrounded import has_float32_output

pytestmark = pytest.mark.gpu
NUM_TERMS = 3


def accumulate(shape, dtype):
    """Add some products to a new gradient. Return it with their exact sum, and with the sum of the rounded products."""
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(shape, device="cuda"))
    exact = torch.zeros(shape, dtype=torch.float64)
    rounded = torch.zeros(shape, dtype=torch.float64)
    for _ in range(NUM_TERMS):
        left = torch.randn(40, shape[0]).to(dtype).T
        right = torch.randn(40, shape[1]).to(dtype)
        layers.accumulate_weight_grad(weight, left.cuda(), right.cuda())
        product = left.double() @ right.double()
        exact += product
        rounded += product.to(dtype)
    return weight.grad.cpu().double(), exact, rounded


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_products_are_added_unrounded_into_memory_that_held_anything(monkeypatch, dtype):
    if not has_float32_output("cuda", dtype):
        pytest.skip("this card or this version of torch has no product from half precision into float32")
    monkeypatch.setattr(layers, "_empty_grad", lambda weight: torch.full_like(weight, torch.nan))
    actual, exact, rounded = accumulate((24, 17), dtype)
    assert (actual - exact).norm() < (rounded - exact).norm() / 100


def test_a_torch_that_refuses_a_float32_output_still_adds_the_products(monkeypatch):
    def refuse(*operands, **options):
        raise RuntimeError("self and mat2 must have the same dtype, but got Float and Half")

    monkeypatch.setattr(torch, "addmm", refuse)
    monkeypatch.setattr(layers, "_has_float32_output", layers._has_float32_output.__wrapped__)
    actual, exact, rounded = accumulate((24, 17), torch.float16)
    assert (actual - exact).norm() < 2 * (rounded - exact).norm()


@pytest.mark.parametrize("shape", [(1, 64), (64, 1)])
def test_a_weight_of_one_row_or_column_gets_its_gradient(shape):
    actual, exact, rounded = accumulate(shape, torch.float16)
    assert (actual - exact).norm() < 2 * (rounded - exact).norm()


def test_the_planner_counts_the_work_of_such_products(settings_for, rows):
    flops = {}
    for precision in ("fp32", "fp16"):
        job = job_of(settings_for("llama", rows, device="cuda", precision=precision))
        head = measure_counts(job, BatchShape(rows=2, length=8, targets=7), torch.device("cuda"))[-1]
        flops[precision] = sum(work.flops for work in head.passes)
    assert flops["fp16"] == flops["fp32"] > 0


def test_experts_follow_a_plain_loop_that_casts_them(settings_for):
    assert_experts_follow_cast_weights(settings_for, "fp16", "cuda", alg="zero_bubble")
