import pytest
import torch

from raypipe.optim.roots import root_plus_


@pytest.mark.parametrize("floor", [1e-11, 1e-8, 1e-3])
def test_it_has_the_bits_of_a_plain_root_at_every_magnitude(floor):
    exponents = torch.rand(10_000, generator=torch.Generator().manual_seed(0)) * 60 - 50
    squares = torch.cat([10**exponents, torch.tensor([0.0, torch.inf, torch.nan])])
    torch.testing.assert_close(
        root_plus_(squares.clone(), floor), squares.sqrt() + floor, rtol=0, atol=0, equal_nan=True
    )
