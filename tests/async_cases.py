"""Models, layouts and settings for the tests of the asynchronous algorithms."""

import pytest

from tests import zoo
from tests.harness import TOLERANCE, assert_same_weights
from tests.replay import Replay

# The arguments of `Replay` that make up each algorithm.
REPLAY_OPTIONS = {
    "stale": {"stash": False, "predict": None, "penalty": False},
    "stale_ga": {"stash": False, "predict": None, "penalty": True},
    "stale_ws": {"stash": True, "predict": None, "penalty": False},
    "stale_ws_ga": {"stash": True, "predict": None, "penalty": True},
    "msnag": {"stash": False, "predict": "momentum", "penalty": False},
    "msnag_ga": {"stash": False, "predict": "momentum", "penalty": True},
    "msnag_ws": {"stash": True, "predict": "momentum", "penalty": False},
    "msnag_ws_ga": {"stash": True, "predict": "momentum", "penalty": True},
    "aggmsnag": {"stash": False, "predict": "aggregate", "penalty": False},
    "aggmsnag_ga": {"stash": False, "predict": "aggregate", "penalty": True},
    "aggmsnag_ws": {"stash": True, "predict": "aggregate", "penalty": False},
    "aggmsnag_ws_ga": {"stash": True, "predict": "aggregate", "penalty": True},
    "2bw": {"stash": True, "delayed": True},
}

# The cuts and the placement for each model and number of stages. Tied weights stay on one stage.
LAYOUTS = {
    "llama": {
        2: (["model.layers.2"], [0, 1]),
        3: (["model.layers.1", "model.layers.2", "model.layers.3"], [0, 1, 2, 1]),
        4: (["model.layers.1", "model.layers.2", "model.layers.3"], [0, 1, 2, 3]),
    },
    "gpt2": {
        2: (["transformer.h.1", "transformer.h.3"], [0, 1, 0]),
        3: (["transformer.h.0", "transformer.h.2", "lm_head"], [0, 1, 2, 0]),
        4: (["transformer.h.1", "transformer.h.2", "transformer.h.3", "transformer.ln_f"], [0, 1, 2, 3, 0]),
    },
    "t5": {
        2: (["encoder.block.1", "decoder.embed_tokens"], [0, 1, 0]),
        3: (["encoder.block.1", "decoder.embed_tokens", "decoder.block.1", "lm_head"], [0, 1, 0, 2, 0]),
        4: (
            ["encoder.block.0", "encoder.block.1", "decoder.embed_tokens", "decoder.block.0", "lm_head"],
            [0, 1, 2, 0, 3, 0],
        ),
    },
}
# A large eps, or Adam would blow the rounding noise of a zero gradient (a key's bias) up to a full step.
ADAM = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
OPTIMIZERS = {
    "momentum": {"name": "sgd", "lr": 0.3, "momentum": 0.9, "weight_decay": 0.05},
    "nesterov": {"name": "sgd", "lr": 0.3, "momentum": 0.9, "nesterov": True},
    "sgd": {"name": "sgd", "lr": 0.3, "weight_decay": 0.05},
    "adam": {"name": "adam", "betas": (0.8, 0.9)} | ADAM,
    "adamw": {"name": "adamw"} | ADAM,
    "nadamw": {"name": "nadamw"} | ADAM,
    "adafactor": {"name": "adafactor", "lr": 0.003, "weight_decay": 0.1},
}


def case(settings_for, alg, model="gpt2", stages=2, agg=3, optimizer="momentum", **changes):
    """Return settings and rows for 7 steps. The pipeline drains after the fifth, and the fourth has a single row."""
    cuts, placement = LAYOUTS[model][stages]
    task = "seq2seq" if model == "t5" else "causal_lm"
    rows = zoo.task_rows(task, 22, longest=12)
    if alg == "2bw":  # which needs a step to be at least as long as the pipeline is deep
        agg = max(agg, len(cuts))
    defaults = {
        "alg": alg,
        "task": task,
        "stages": stages,
        "cuts": cuts,
        "placement": placement,
        "batch": 7,
        "steps": 7,
        "agg": agg,
        "checkpoint": {"every": 5},
    }
    optimizer_settings = OPTIMIZERS[optimizer] | {"schedule": "linear", "warmup": 1}
    return settings_for(model, rows, optimizer=optimizer_settings, **defaults | changes), rows


def assert_follows_replay(result, settings, rows):
    """Check a run's losses, gradient norms and weights against the replay, and return the replay."""
    expected = Replay(settings, rows, **REPLAY_OPTIONS[settings["alg"]])
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=TOLERANCE)
    assert list(result.steps["grad_norm"]) == pytest.approx(expected.norms, rel=1e-4)
    assert_same_weights(result.path / "model", expected.model.state_dict())
    return expected
