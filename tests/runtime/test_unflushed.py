"""On real actors, each asynchronous algorithm gives what its definition gives, whatever the timing."""

import random
import time

import pytest

from tests.harness import assert_same_weights, run, weights
from tests.unflushed import PARTS, assert_follows_replay, case


@pytest.fixture(
    scope="module", params=[pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)]
)
def stages(request):
    return request.param


@pytest.mark.sampled(6)
@pytest.mark.parametrize("agg", [1, 3])
@pytest.mark.parametrize("model", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("alg", PARTS)
def test_actors_follow_the_definition(actors, settings_for, stages, alg, model, agg):
    settings, rows = case(settings_for, alg, model, stages, agg, optimizer="adamw" if stages == 3 else "momentum")
    assert_follows_replay(run(settings, actors(stages)), settings, rows)


@pytest.mark.parametrize(("alg", "transport"), [("stale", "gloo"), ("aggmsnag_ws_ga", "ray")])
def test_random_delays_change_no_bit(actors, settings_for, monkeypatch, stages, alg, transport):
    pipeline = actors(stages)
    prompt = run(case(settings_for, alg, "t5", stages, transport=transport)[0], pipeline)

    def delay(stage):
        link, draws = stage.executor.transport, random.Random(stage.index)
        for name in ("send", "receive"):
            method = getattr(link, name)
            setattr(link, name, lambda *a, method=method: time.sleep(draws.choice([0, 0, 0.002, 0.02])) or method(*a))

    load = pipeline.load
    monkeypatch.setattr(pipeline, "load", lambda *arguments: (load(*arguments), pipeline.run_on_stages(delay)))
    late = run(case(settings_for, alg, "t5", stages, transport=transport)[0], pipeline)
    assert_same_weights(late.path / "model", weights(prompt.path / "model"), tolerance=0)
    assert list(late.steps["loss"]) == list(prompt.steps["loss"])
