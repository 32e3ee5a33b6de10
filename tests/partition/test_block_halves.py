"""A cut inside a block changes no result."""

import pytest

from raypipe import ConfigError
from raypipe.partition import units
from raypipe.planner.cpu_pooling import find_pooled_units
from tests import reference, samples, zoo
from tests.async_cases import assert_follows_replay, case
from tests.engine.test_adapters import LORA, assert_follows_peft
from tests.generation.test_generation import BEAMS, expected_tokens, save_varied_model
from tests.harness import assert_matches, assert_same_weights, evaluate, job_of, predictions, run, weights

CUTS_INSIDE_BLOCKS = {"cuts": ["transformer.h.0.ln_2", "transformer.h.2.ln_2"], "placement": [0, 1, 0]}


@pytest.fixture
def halved(monkeypatch):
    """Halve every block, however small."""
    monkeypatch.setattr(units, "MIN_PARAMETERS_TO_HALVE", 0)


def cut_names(settings):
    graph = job_of(settings).graph
    return [graph.units[index].name for index in graph.cut_points]


def test_only_a_large_block_is_halved(settings_for, rows, tmp_path):
    zoo.build("gpt2", n_embd=320, n_layer=1).save_pretrained(tmp_path / "wide")
    assert "transformer.h.0.ln_2" in cut_names(settings_for(tmp_path / "wide", rows))
    with pytest.raises(ConfigError, match=r"no layer transformer\.h\.0\.ln_2 to cut at"):
        job_of(settings_for("gpt2", rows, **CUTS_INSIDE_BLOCKS))


@pytest.mark.parametrize("changes", [{"alg": "zero_bubble"}, {"alg": "gpipe", "recompute": True}], ids=str)
def test_training_gives_the_plain_loop(halved, settings_for, rows, changes):
    settings = settings_for("gpt2", rows, **CUTS_INSIDE_BLOCKS, **changes)
    assert_matches(run(settings), reference.train(settings, rows))


def test_dropout_draws_the_same_as_on_one_stage(halved, settings_for, rows):
    unsplit = run(settings_for("gpt2-dropout", rows, stages=1))
    split = run(settings_for("gpt2-dropout", rows, recompute=True, **CUTS_INSIDE_BLOCKS))
    assert_same_weights(split.path / "model", weights(unsplit.path / "model"), tolerance=1e-6)


@pytest.mark.parametrize("alg", ["stale", "aggmsnag_ws_ga"])
def test_asynchronous_algorithms_follow_their_definitions(halved, settings_for, alg):
    settings, rows = case(settings_for, alg, **CUTS_INSIDE_BLOCKS)
    assert_follows_replay(run(settings), settings, rows)


def test_adapters_follow_peft(halved, settings_for, rows):
    result, model = assert_follows_peft(settings_for("gpt2", rows, lora=LORA), rows)
    split = run(settings_for("gpt2", rows, lora=LORA, **CUTS_INSIDE_BLOCKS))
    assert_same_weights(split.path / "model", model.merge_and_unload().state_dict())
    assert list(split.steps["loss"]) == pytest.approx(list(result.steps["loss"]), rel=1e-5)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("task", "architecture"), [("seq2seq", "t5"), ("causal_lm", "gpt2"), ("causal_lm", "llama")])
def test_generated_tokens_are_those_of_generate(halved, tmp_path, task, architecture):
    settings = samples.settings(tmp_path, save_varied_model(tmp_path, task, architecture), task, generate=BEAMS, agg=3)
    cuts = cut_names(settings)
    assert any(unit.begins_with for unit in job_of(settings).graph.units)
    lines = predictions(evaluate(settings | {"cuts": cuts}))
    assert [line["tokens"] for line in lines] == expected_tokens(settings)


def test_the_planner_knows_that_a_classifier_reads_one_token_of_its_last_half(halved, tiny, tmp_path):
    job = job_of(samples.settings(tmp_path, tiny("classification", "bert"), "classification"))
    in_blocks = [index for index, unit in enumerate(job.graph.units) if ".layer." in unit.name]
    assert find_pooled_units(job) & set(in_blocks) == set(in_blocks[-2:])
