"""Three scalar segments in float64, whose final weights are known for each algorithm."""

import copy
import math

import pytest
import torch
from torch import nn

from tests.harness import run_module

INITIAL_WEIGHTS = (0.9, 1.1, 0.8)
ROWS = [(1 + 0.1 * i, 0.2 * (-1) ** i) for i in range(8)]  # (input, target)
OPTIMIZERS = {"sgd": {"lr": 0.1, "momentum": 0.9}, "adamw": {"lr": 0.05, "weight_decay": 0.1}}
# (optimizer, agg, alg, final weights). `derive_weights` below works the weights out from the algorithms' definitions
# (docs/asynchronous.md, after Eliad et al. 2021), with nothing from raypipe.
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


def run_chain(x, weights):
    """Return the input of each segment, and then the output."""
    values = [x]
    for weight in weights:
        values.append(math.tanh(weight * values[-1]))
    return values


def take_step(optimizer, gradient):
    """Return a copy of an optimizer of one weight, one step later."""
    optimizer = copy.deepcopy(optimizer)
    optimizer.param_groups[0]["params"][0].grad = torch.tensor(gradient, dtype=torch.float64)
    optimizer.step()
    return optimizer


def weight_of(optimizer):
    return optimizer.param_groups[0]["params"][0].item()


def derive_weights(optimizer_name, agg, alg):
    """Train the three weights one micro-batch at a time, with the chain rule written out."""
    build = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer_name]
    options = OPTIMIZERS[optimizer_name]
    versions = [[build([torch.tensor(weight, dtype=torch.float64)], **options)] for weight in INITIAL_WEIGHTS]
    gradients = [[], [], []]
    mean_squares = [0.0, 0.0, 0.0]
    for slot, (x, target) in enumerate(ROWS):
        step = slot // agg
        forward_weights = []
        for segment in range(3):
            finished_slots = slot if alg == "sync" else max(0, slot - (2 - segment))
            version = finished_slots // agg
            optimizer = versions[segment][version]
            gradient = sum(gradients[segment][version * agg : finished_slots]) if alg == "aggmsnag" else 0.0
            for _ in range(step - version if "msnag" in alg else 0):
                optimizer = take_step(optimizer, gradient)
                gradient = 0.0
            forward_weights.append(weight_of(optimizer))

        values = run_chain(x, forward_weights)
        output_grad = (values[-1] - target) / agg
        for segment in reversed(range(3)):
            current_weight = weight_of(versions[segment][step])
            weight = forward_weights[segment] if alg == "pipedream" or "_ws" in alg else current_weight
            product_grad = output_grad * (1 - math.tanh(weight * values[segment]) ** 2)
            output_grad = product_grad * weight
            gradient = product_grad * values[segment]
            if alg.endswith("_ga") and step > 0:
                (state,) = versions[segment][step].state.values()
                mean_squares[segment] = 0.999 * mean_squares[segment] + 0.001 * state["momentum_buffer"].item() ** 2
                typical_step = options["lr"] * (math.sqrt(mean_squares[segment] / (1 - 0.999 ** (step + 1))) + 1e-8)
                gradient /= 1 + abs(current_weight - forward_weights[segment]) / typical_step
            gradients[segment].append(gradient)
            if (slot + 1) % agg == 0:
                versions[segment].append(take_step(versions[segment][step], sum(gradients[segment][-agg:])))
    return [weight_of(history[-1]) for history in versions]


@pytest.mark.parametrize(("optimizer", "agg", "alg", "expected"), VECTORS)
def test_the_known_weights_follow_from_the_definitions(optimizer, agg, alg, expected):
    assert derive_weights(optimizer, agg, alg) == pytest.approx(expected, rel=0, abs=1e-8)


@pytest.mark.parametrize(("optimizer", "agg", "alg", "expected"), VECTORS)
def test_the_engine_gives_the_known_weights(tmp_path, optimizer, agg, alg, expected):
    model = nn.Sequential(*map(Scalar, INITIAL_WEIGHTS))
    rows = [tuple(torch.tensor([[x], [target]], dtype=torch.float64)) for x, target in ROWS]
    settings = {"alg": alg, "stages": 3, "batch": agg, "agg": agg, "data.shuffle": False, "out": tmp_path / "run"}
    settings["optimizer"] = OPTIMIZERS[optimizer] | {"name": optimizer, "clip": None, "schedule": "constant"}
    run_module(settings, model, half_square, rows)
    assert [weight.item() for weight in model.parameters()] == pytest.approx(expected, rel=0, abs=1e-8)
