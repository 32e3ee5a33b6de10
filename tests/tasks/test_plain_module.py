"""A plain `torch.nn.Module`, trained with the user's own loss function."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import raypipe
from tests.harness import run_module

SETTINGS = {
    "batch": 6,
    "steps": 4,
    "data.shuffle": False,
    "optimizer": {"name": "sgd", "lr": 0.1, "clip": None, "schedule": "constant"},
}


class TwoHeads(nn.Module):
    """A model with a skip connection, a layer called twice, a weight used directly, and a dict as its output."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 8)
        self.shared = nn.Linear(8, 8)
        self.gain = nn.Parameter(torch.ones(8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.score = nn.Linear(8, 1)

    def forward(self, ids, *, shift):
        first = self.shared(self.words(ids)) * self.gain
        last = self.shared(self.encoder(first + shift[:, None]) + first).mean(1)
        return {"word": last @ self.words.weight.T, "score": self.score(last)[:, 0]}


def two_losses(output, targets):
    return F.cross_entropy(output["word"], targets["word"]) + F.mse_loss(output["score"], targets["score"])


def plain_loop(model, loss_function, rows, parts=1):
    """Train a copy of `model` as `SETTINGS` say, in `parts` micro-batches a step. Return it and each step's loss."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for batch in [rows[:6], rows[6:]] * 2:
        optimizer.zero_grad()
        step_loss = 0
        for indices in torch.arange(len(batch)).tensor_split(parts):
            inputs, targets = torch.utils.data.default_collate([batch[index] for index in indices])
            output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
            loss = loss_function(output, targets) * len(indices) / len(batch)
            loss.backward()
            step_loss += loss.item()
        optimizer.step()
        losses.append(step_loss)
    return model, losses


@pytest.mark.parametrize(
    "layout", [{"stages": 4, "segments": 6}, {"alg": "interleaved", "replicas": 2}, {"alg": "ddp"}], ids=str
)
def test_any_module_gives_the_plain_loop(tmp_path, layout):
    torch.manual_seed(0)
    rows = []
    for index in range(11):
        inputs = {"ids": torch.randint(9, (5,)), "shift": torch.randn(8)}
        rows.append((inputs, {"word": index % 9, "score": torch.randn(())}))
    model = TwoHeads()
    expected, losses = plain_loop(model, two_losses, rows)
    result = run_module(SETTINGS | layout | {"out": tmp_path / "run"}, model, two_losses, rows)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    assert list(result.steps["loss"]) == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("recompute", [False, True])
def test_batch_norm_is_updated_once_for_each_micro_batch_by_its_own_stage(tmp_path, recompute):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 3, 3),
        nn.BatchNorm2d(3),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.BatchNorm1d(12, affine=False),
        nn.Linear(12, 2),
    )
    rows = [(torch.randn(1, 4, 4), index % 2) for index in range(12)]
    expected, _ = plain_loop(model, F.cross_entropy, rows, parts=2)
    settings = SETTINGS | {"stages": 4, "agg": 2, "recompute": recompute, "out": tmp_path / "run"}
    result = run_module(settings, model, F.cross_entropy, rows, rows[:7])
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    inputs, targets = torch.utils.data.default_collate(rows[:7])
    expected_loss = F.cross_entropy(expected.eval()(inputs), targets).item()
    assert result.metrics["eval_loss"] == pytest.approx(expected_loss, rel=1e-5)


class Recurrent(nn.Module):
    """A stack of recurrent layers that also changes its input in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.GRU(4, 4, batch_first=True), nn.LSTM(4, 4, batch_first=True), nn.GRU(4, 2, batch_first=True)]
        )

    def forward(self, x):
        x /= 2
        for layer in self.layers:
            x, _ = layer(x)
        return x[:, -1]


@pytest.mark.parametrize("recompute", [False, True])
def test_recurrent_layers_and_an_input_changed_in_place_give_the_plain_loop(tmp_path, recompute):
    torch.manual_seed(0)
    model = Recurrent()
    rows = [(torch.randn(3, 4), index % 2) for index in range(12)]
    expected, _ = plain_loop(model, F.cross_entropy, rows)
    run_module(SETTINGS | {"stages": 3, "recompute": recompute, "out": tmp_path / "run"}, model, F.cross_entropy, rows)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": None}, "Also pass loss"),
        ({"data": []}, "data has no rows"),
        ({"data": [torch.ones(2)]}, r"row 1 is a Tensor. Give each row as a pair"),
        ({"data": [(torch.ones(2), 0), (torch.ones(3), 0)]}, r"row 2 is \(float32\[3\]; int64\[\]\)"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "should return one number"),
        ({"loss": nn.BCELoss()}, "The loss function failed"),
        ({"model": nn.Linear(2, 2)}, "calls no submodule that has weights"),
        ({"config": {"model": "gpt2"}}, "Leave model out"),
    ],
)
def test_bad_objects_are_refused_before_ray_starts(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(raypipe.ConfigError, match=message):
        raypipe.train(**{"model": model, "loss": F.cross_entropy, "data": [(torch.ones(2), 0)]} | changes)
    assert not list(tmp_path.iterdir())
