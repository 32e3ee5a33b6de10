"""An operation on a ghost gives the shape, dtype and strides that it gives on data, and never a number."""

import pytest
import torch

from raypipe.errors import SplitError
from raypipe.partition.ghost import Ghost

OPERATIONS = [
    lambda x: x + 1,
    lambda x: x + 1.0,
    lambda x: x + torch.ones(2, 1, 1, dtype=torch.float64),
    lambda x: x.sum(0),
    lambda x: x.sum(0, keepdim=True),
    lambda x: x.max(1).indices,
    lambda x: x.split(2)[1],
    lambda x: torch.cat([x, x], 1),
    torch.zeros_like,
]


@pytest.mark.parametrize("repeat", range(2))  # the second time, the results come from the cache
def test_shapes_dtypes_and_strides_are_those_of_real_tensors(repeat):
    for real in (torch.ones(3, 4), torch.ones(4, 3).T, torch.ones(4, 3), torch.ones(3, 4, dtype=torch.int64)):
        for operation in OPERATIONS:
            actual = operation(Ghost(real.shape, real.dtype, real.device, real.stride()))
            expected = operation(real)
            assert (actual.shape, actual.dtype, actual.stride()) == (expected.shape, expected.dtype, expected.stride())


def test_a_ghost_gives_ghosts_and_never_a_number():
    ghost = Ghost((2, 3), torch.float32, torch.device("cpu"))
    result = (ghost @ torch.ones(3, 5)).tanh()
    assert isinstance(result, Ghost)
    assert result.shape == (2, 5)
    assert torch.ones_like(ghost).sum() == 2 * 3
    for use in (lambda: result.sum().item(), lambda: bool(result[0, 0] > 0), result.nonzero):
        with pytest.raises(SplitError):
            use()
