"""An operation on a ghost gives the form that it gives on data, however often it is repeated."""

import pytest
import torch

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


@pytest.mark.parametrize("turn", range(2))
def test_forms_are_those_of_real_tensors(turn):
    for real in (torch.ones(3, 4), torch.ones(4, 3).T, torch.ones(4, 3), torch.ones(3, 4, dtype=torch.int64)):
        for operation in OPERATIONS:
            found, expected = operation(Ghost(real.shape, real.dtype, real.device, real.stride())), operation(real)
            assert (found.shape, found.dtype, found.stride()) == (expected.shape, expected.dtype, expected.stride())
