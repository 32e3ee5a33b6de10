import pytest
import torch

from raypipe.optim.norm import squared_norm


def test_the_norm_of_a_large_gradient_has_the_digits_of_float64():
    torch.manual_seed(0)
    tensors = [torch.rand(20_000, 768), torch.randn(5), torch.tensor(3.0)]
    expected = sum(tensor.double().square().sum().item() for tensor in tensors)
    assert squared_norm(tensors, torch.device("cpu")).item() == pytest.approx(expected, rel=1e-6)
