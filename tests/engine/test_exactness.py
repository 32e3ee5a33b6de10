"""A pipeline gives the weights and losses of one process. These run in one thread, under NCCL's rules."""

import pytest
import torch

from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, run, weights

SCHEDULES = ["seq", "gpipe", "1f1b", "interleaved", "zero_bubble"]
GPT2_LAYOUTS = {
    "halves": {"stages": 2, "cuts": ["transformer.h.2"]},
    "loop": {"stages": 2, "cuts": ["transformer.h.0", "lm_head"]},
    "v": {"stages": 2, "cuts": ["transformer.h.1", "transformer.h.2", "transformer.h.3"], "placement": [0, 1, 1, 0]},
    "backwards": {"stages": 3, "cuts": ["transformer.wpe", "transformer.h.3"], "placement": [2, 1, 0]},
    "interleaved": {"stages": 2, "cuts": ["transformer.h.1", "transformer.h.2", "transformer.ln_f"]},
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("alg", [*SCHEDULES, "sync", "ddp"])
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_every_schedule_and_stage_count_gives_the_plain_loop(settings_for, rows, model, stages, alg):
    settings = settings_for(model, rows, stages=stages, alg=alg)
    expected = reference.train(settings, rows)
    assert max(expected.norms) > settings["optimizer"]["clip"]
    assert_matches(run(settings), expected)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("alg", SCHEDULES)
@pytest.mark.parametrize("layout", GPT2_LAYOUTS)
def test_any_placement_gives_the_plain_loop(settings_for, rows, layout, alg, recompute):
    settings = settings_for("gpt2", rows, alg=alg, recompute=recompute, **GPT2_LAYOUTS[layout])
    assert_matches(run(settings), reference.train(settings, rows))


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "schedule": "cosine", "clip": None},
        {"name": "sgd", "lr": 0.1, "momentum": 0.9, "nesterov": True, "schedule": "constant", "warmup": 3},
        # With the default eps, Adam blows the rounding noise of a zero gradient (a key's bias) up to a full step.
        {"name": "adam", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.1, "schedule": "linear", "warmup": 2},
        {"name": "adamw", "lr": 0.01, "eps": 1e-4, "betas": [0.8, 0.9], "weight_decay": 0.1, "schedule": "linear"},
        {"name": "nadamw", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.1, "schedule": "linear"},
    ],
    ids=lambda optimizer: f"{optimizer['name']}-{optimizer['schedule']}",
)
def test_optimizers_and_learning_rates_are_those_of_torch_and_transformers(settings_for, rows, optimizer):
    settings = settings_for("gpt2", rows, optimizer=optimizer, **GPT2_LAYOUTS["halves"])
    assert_matches(run(settings), reference.train(settings, rows))


def test_adafactor_is_that_of_transformers(settings_for, rows):
    settings = settings_for("llama", rows, optimizer={"name": "adafactor", "lr": 0.01, "weight_decay": 0.1}, stages=3)
    run(settings | {"steps": 2})
    assert_matches(run(settings), reference.train(settings, rows))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("model", [name for name in zoo.ARCHITECTURES if "dropout" not in name])
def test_other_architectures_train_and_export_with_no_code_of_their_own(settings_for, rows, model):
    settings = settings_for(model, rows, stages=3, steps=2)
    assert_matches(run(settings), reference.train(settings, rows))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("model", ["gpt2-dropout", "llama-dropout"])
def test_with_dropout_the_cuts_and_the_schedule_change_nothing(settings_for, rows, model):
    unsplit = run(settings_for(model, rows, stages=1))
    no_dropout = run(settings_for(model.removesuffix("-dropout"), rows, stages=1))
    assert unsplit.steps["loss"][0] != pytest.approx(no_dropout.steps["loss"][0], rel=1e-5), "dropout is off"
    layouts = list(GPT2_LAYOUTS.values()) if "gpt2" in model else [{"stages": stages} for stages in (2, 3, 4)]
    for index, layout in enumerate(layouts):
        split = run(settings_for(model, rows, alg=SCHEDULES[-1 - index], **layout))
        assert_same_weights(split.path / "model", weights(unsplit.path / "model"), tolerance=1e-6)
        assert list(split.steps["loss"]) == pytest.approx(list(unsplit.steps["loss"]), rel=1e-6)


def test_dropout_differs_between_seeds_steps_and_micro_batches(settings_for):
    row = zoo.ragged_rows(1, shortest=20)

    def losses(**changes):
        return list(run(settings_for("gpt2-dropout", row * 2, optimizer={"lr": 0}, steps=2, **changes)).steps["loss"])

    drawn = losses(batch=1, agg=1) + losses(batch=1, agg=1, seed=1) + losses(batch=2, agg=2)
    assert len(set(drawn)) == 6


def test_training_leaves_the_callers_weights_on_disk_alone(settings_for, rows):
    settings = settings_for("gpt2", rows)
    before = {key: tensor.clone() for key, tensor in weights(settings["model"]).items()}
    trained = weights(run(settings).path / "model")
    assert_same_weights(settings["model"], before, tolerance=0)
    assert not any(torch.equal(trained[key], before[key]) for key in before)
