"""Modules that touch their own weights or buffers, or give no finite numbers, under the asynchronous algorithms."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from raypipe import RaypipeError
from tests.harness import run_module

ROWS = list(torch.randn(12, 2, 4, generator=torch.Generator().manual_seed(1)).unbind())
PAIRS = [tuple(row) for row in ROWS]


@pytest.fixture
def train(tmp_path):
    """A function that trains a two-layer model, whose first layer is of a given class, and returns it."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def train_model(first_layer, alg, loss=F.mse_loss, **changes):
        torch.manual_seed(0)
        model = nn.Sequential(first_layer(4, 4), nn.Linear(4, 4))
        optimizer = {"name": "sgd", "lr": 0.1, "clip": None, "schedule": "constant"}
        settings = {"alg": alg, "batch": 2, "agg": 1, "data.shuffle": False, "optimizer": optimizer, "eval_every": 3}
        run_module(settings | changes | {"out": next(folders)}, model, loss, PAIRS, PAIRS[:2])
        return model

    return train_model


class Moving(nn.Linear):
    """Moves its weight to other memory in every forward pass."""

    def forward(self, x):
        self.weight.data = self.weight.data.clone()
        return super().forward(x)


class Clamping(nn.Linear):
    """Replaces the values of its weight in every forward pass."""

    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.1, 0.1)
        return super().forward(x)


class Poisoned(nn.Linear):
    """Its weights' gradient is NaN for the first row, and nothing else is."""

    def forward(self, x):
        return super().forward(x) + 0 * ((x[:, :1] - ROWS[0][0, 0]).abs() * self.bias.abs()).sqrt()


@pytest.mark.parametrize("alg", ["stale", "pipedream"])
def test_moving_a_weight_to_other_memory_changes_nothing(train, alg):
    torch.testing.assert_close(train(Moving, alg).state_dict(), train(nn.Linear, alg).state_dict())


def test_replacing_the_values_of_a_weight_stops_the_run(train):
    with pytest.raises(RaypipeError, match=r"replaces the values of 0\.weight"):
        train(Clamping, "stale")


def test_a_gradient_that_is_not_finite_skips_only_its_own_segment(train, capsys):
    expected = train(Poisoned, "stale", steps=0)
    trained = train(Poisoned, "stale", steps=2)
    assert "Step 1 was skipped by the segments that it reached" in "".join(capsys.readouterr())
    for step, rows in enumerate([PAIRS[:2], PAIRS[2:4]]):
        inputs, targets = torch.utils.data.default_collate(rows)
        expected.zero_grad()
        F.mse_loss(expected(inputs), targets).backward()
        stepped = expected[1] if step == 0 else expected
        torch.optim.SGD(stepped.parameters(), lr=0.1).step()
    torch.testing.assert_close(trained.state_dict(), expected.state_dict())


def test_with_one_segment_a_loss_that_is_not_finite_is_skipped_as_in_sync(train):
    def loss(output, targets):
        return F.mse_loss(output, targets) + (torch.inf if targets[0, 0] == ROWS[4][1, 0] else 0)

    stale = train(nn.Linear, "stale", loss, stages=1)
    sync = train(nn.Linear, "sync", loss, stages=1)
    torch.testing.assert_close(stale.state_dict(), sync.state_dict())
    assert not torch.equal(stale[1].bias, train(nn.Linear, "stale", stages=1)[1].bias)


def test_a_repeated_pass_leaves_batch_norm_alone(train):
    trained = train(lambda size, _: nn.BatchNorm1d(size), "stale")[0]
    expected = nn.BatchNorm1d(4)
    for rows in torch.stack(ROWS)[:, 0].split(2):
        expected(rows)
    torch.testing.assert_close(dict(trained.named_buffers()), dict(expected.named_buffers()))
