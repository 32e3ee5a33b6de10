"""`optimizer.no_decay` spares what the Trainer of transformers spares."""

import pytest
import transformers

from raypipe.optim.weight_decay import find_biases_and_norms
from tests import reference, zoo
from tests.async_cases import OPTIMIZERS, assert_follows_replay, case
from tests.harness import assert_matches, run

NO_DECAY = {"no_decay": True, "weight_decay": 0.3}


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "bert", "mamba", "t5"])
def test_the_same_parameters_are_spared(name):
    model = zoo.build_t5() if name == "t5" else zoo.build(name)
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    assert find_biases_and_norms(model) == dict(model.named_parameters()).keys() - decayed


@pytest.mark.sampled(5)
@pytest.mark.parametrize("optimizer", ["adamw", "momentum", "adam", "nadamw", "adafactor"])
def test_every_optimizer_follows_the_plain_loop(settings_for, rows, optimizer):
    settings = settings_for("llama", rows, optimizer=OPTIMIZERS[optimizer] | NO_DECAY | {"schedule": "linear"})
    assert_matches(run(settings), reference.train(settings, rows))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("alg", "optimizer"), [("msnag_ws_ga", "momentum"), ("stale_ga", "sgd"), ("aggmsnag", "adamw")]
)
def test_predictions_and_penalties_of_stale_weights_spare_them_too(settings_for, alg, optimizer):
    settings, rows = case(settings_for, alg, optimizer=optimizer)
    settings["optimizer"] |= NO_DECAY
    assert_follows_replay(run(settings), settings, rows)
