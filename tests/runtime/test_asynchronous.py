"""On real actors, each asynchronous algorithm gives what its definition gives, whatever the timing."""

import random
import time
from functools import partial

import pytest

from tests.async_cases import REPLAY_OPTIONS, assert_follows_replay, case
from tests.harness import assert_same_weights, run, weights
from tests.runtime.helpers import run_after_load


@pytest.fixture(
    scope="module", params=[pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)]
)
def stages(request):
    return request.param


@pytest.mark.extended
@pytest.mark.sampled(6)
@pytest.mark.parametrize("agg", [1, 3])
@pytest.mark.parametrize("model", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("alg", REPLAY_OPTIONS)
def test_actors_follow_the_definition(actors, settings_for, stages, alg, model, agg):
    settings, rows = case(settings_for, alg, model, stages, agg, optimizer="adamw" if stages == 3 else "momentum")
    assert_follows_replay(run(settings, actors(stages)), settings, rows)


@pytest.mark.extended
@pytest.mark.parametrize(("alg", "transport"), [("stale", "gloo"), ("aggmsnag_ws_ga", "ray")])
def test_random_delays_change_no_bit(actors, settings_for, monkeypatch, stages, alg, transport):
    pipeline = actors(stages)
    settings, _ = case(settings_for, alg, "t5", stages, transport=transport)
    undelayed = run(settings, pipeline)

    def add_delays(stage):
        rng = random.Random(stage.index)

        def call_after_delay(method, *args):
            time.sleep(rng.choice([0, 0, 0.002, 0.02]))
            return method(*args)

        stage_transport = stage.executor.transport
        stage_transport.send = partial(call_after_delay, stage_transport.send)
        stage_transport.receive = partial(call_after_delay, stage_transport.receive)

    run_after_load(monkeypatch, pipeline, add_delays)
    settings, _ = case(settings_for, alg, "t5", stages, transport=transport)  # with a new `out`
    delayed = run(settings, pipeline)
    assert_same_weights(delayed.path / "model", weights(undelayed.path / "model"), tolerance=0)
    assert list(delayed.steps["loss"]) == list(undelayed.steps["loss"])
