"""Three scalar segments in float64, whose final weights are known for each algorithm."""

import pytest
import torch
from torch import nn

from tests.harness import run_module

OPTIMIZERS = {"sgd": {"lr": 0.1, "momentum": 0.9}, "adamw": {"lr": 0.05, "weight_decay": 0.1}}
# (optimizer, agg, alg, final weights). The weights are the test vectors of the project's specification of the
# algorithms, which follows Eliad et al. 2021 (FTPipe). They were not recorded from this engine.
VECTORS = [
    ("sgd", 1, "sync", (0.728811416, 0.830244793, 0.171777491)),
    ("sgd", 1, "stale", (0.729976955, 0.829224694, 0.152386923)),
    ("sgd", 1, "pipedream", (0.737267708, 0.834952677, 0.152096191)),
    ("sgd", 1, "msnag", (0.729879486, 0.830092656, 0.163861664)),
    ("sgd", 1, "msnag_ws", (0.734335136, 0.832175558, 0.163558023)),
    ("sgd", 1, "stale_ws_ga", (0.824803537, 0.967705362, 0.142180046)),
    ("sgd", 2, "sync", (0.838800281, 0.996298152, 0.565805828)),
    ("sgd", 2, "stale", (0.838898284, 0.996165237, 0.564249244)),
    ("sgd", 2, "pipedream", (0.839818276, 0.996570811, 0.564244612)),
    ("sgd", 2, "msnag", (0.838873431, 0.996218995, 0.564835954)),
    ("sgd", 2, "aggmsnag", (0.838858421, 0.996235145, 0.565069097)),
    ("adamw", 1, "sync", (0.511966266, 0.704612163, 0.416681345)),
    ("adamw", 1, "stale", (0.508106891, 0.700283154, 0.412690947)),
    ("adamw", 1, "pipedream", (0.510776318, 0.699328004, 0.412717094)),
    ("adamw", 1, "msnag", (0.510199935, 0.703098287, 0.416646730)),
    ("adamw", 2, "sync", (0.686424382, 0.880364656, 0.586105373)),
    ("adamw", 2, "stale", (0.686555195, 0.880236705, 0.585836915)),
    ("adamw", 2, "aggmsnag", (0.686448096, 0.880338357, 0.586054390)),
]


class Scalar(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([weight], dtype=torch.float64))

    def forward(self, x):
        return (self.weight * x).tanh()


def half_square(output, target):
    return (output - target).square().mean() / 2


@pytest.mark.parametrize(("optimizer", "agg", "alg", "expected"), VECTORS)
def test_the_engine_gives_the_known_weights(tmp_path, optimizer, agg, alg, expected):
    model = nn.Sequential(*map(Scalar, (0.9, 1.1, 0.8)))
    rows = [tuple(torch.tensor([[1 + 0.1 * i], [0.2 * (-1) ** i]], dtype=torch.float64)) for i in range(8)]
    settings = {"alg": alg, "stages": 3, "batch": agg, "agg": agg, "data.shuffle": False, "out": tmp_path / "run"}
    settings["optimizer"] = OPTIMIZERS[optimizer] | {"name": optimizer, "clip": None, "schedule": "constant"}
    run_module(settings, model, half_square, rows)
    assert [weight.item() for weight in model.parameters()] == pytest.approx(expected, rel=0, abs=1e-8)
