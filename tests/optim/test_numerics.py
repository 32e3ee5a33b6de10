"""The norm and the square root give the results of the plain formulas."""

import pytest
import torch

from raypipe.optim.numerics import sqrt_add_eps_, squared_norm


def test_the_norm_of_a_large_gradient_has_the_digits_of_float64():
    torch.manual_seed(0)
    tensors = [torch.rand(20_000, 768), torch.randn(5), torch.tensor(3.0)]
    expected = sum(tensor.double().square().sum().item() for tensor in tensors)
    assert squared_norm(tensors, torch.device("cpu")).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("eps", [1e-11, 1e-8, 1e-3])
def test_the_fast_square_root_has_the_bits_of_a_plain_one_at_every_magnitude(eps):
    exponents = torch.rand(10_000, generator=torch.Generator().manual_seed(0)) * 60 - 50
    squares = torch.cat([10**exponents, torch.tensor([0.0, torch.inf, torch.nan])])
    expected = squares.sqrt() + eps
    torch.testing.assert_close(sqrt_add_eps_(squares, eps), expected, rtol=0, atol=0, equal_nan=True)
