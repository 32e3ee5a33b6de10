"""Real Ray actors give the weights and losses of one process, over each transport."""

import os
import subprocess
import sys

import psutil
import pytest

from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, run, weights


@pytest.fixture(
    scope="module",
    params=[
        2,
        pytest.param(1, marks=pytest.mark.slow),
        pytest.param(3, marks=pytest.mark.slow),
        pytest.param(4, marks=pytest.mark.slow),
    ],
)
def stages(request):
    return request.param


def test_an_actor_can_answer_pings_before_torch_is_imported():
    script = "import sys, raypipe.runtime.actor, raypipe.runtime.rpc_relay; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.sampled(5)
@pytest.mark.parametrize("transport", ["gloo", "ray"])
@pytest.mark.parametrize("alg", ["seq", "gpipe", "1f1b", "interleaved", "zero_bubble"])
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_actors_give_the_plain_loop(actors, settings_for, rows, stages, model, alg, transport):
    eval_rows = zoo.ragged_rows(13, seed=1)
    settings = settings_for(model, rows, eval_rows, stages=stages, alg=alg, transport=transport)
    if model == "gpt2" and alg in ("seq", "gpipe"):  # these separate the tied weights; the rest use the planner's cuts
        settings["cuts"] = [f"transformer.h.{layer}" for layer in range(1, stages)]
    expected = reference.train(settings, rows)
    result = run(settings, actors(stages))
    assert_matches(result, expected)
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected.model, eval_rows), rel=1e-5)


@pytest.mark.parametrize(("transport", "alg"), [("gloo", "1f1b"), ("ray", "gpipe")])
def test_with_dropout_actors_give_the_one_stage_result(actors, settings_for, rows, stages, transport, alg):
    one_stage = run(settings_for("gpt2-dropout", rows, stages=1))
    cuts = ["transformer.h.0", "transformer.h.1", "transformer.h.3", "lm_head"]
    settings = settings_for("gpt2-dropout", rows, stages=stages, cuts=cuts, alg=alg, transport=transport)
    assert_same_weights(run(settings, actors(stages)).path / "model", weights(one_stage.path / "model"), tolerance=1e-6)


def test_a_private_ray_runs_stages_at_the_priority_of_their_driver(actors, stages):
    assert actors(stages).on_device(0, lambda _: psutil.Process().nice()) == psutil.Process().nice()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) not in (2, 3, 4), reason="it starts a stage for each core")
def test_stages_that_fill_a_node_take_a_core_each_while_they_are_loaded(actors, settings_for, rows):
    cores = sorted(os.sched_getaffinity(0))
    pipeline = actors(len(cores))
    run(settings_for("llama", rows, stages=len(cores), steps=1), pipeline)
    assert pipeline.run_on_stages(lambda stage: os.sched_getaffinity(0)) == [{core} for core in cores]
    pipeline.unload()
    assert pipeline.on_device(0, lambda device: sorted(os.sched_getaffinity(0))) == cores


def test_actors_that_serve_one_run_after_another_leak_no_threads(actors, settings_for, rows, stages):
    def count_threads_after(runs):
        for _ in range(runs):
            run(settings_for("llama", rows, stages=stages, steps=1, alg="1f1b"), actors(stages))
        return actors(stages).on_device(0, lambda _: psutil.Process().num_threads())

    before = count_threads_after(1)
    assert count_threads_after(3) < before + 3


@pytest.mark.parametrize("transport", ["gloo", "ray"])
@pytest.mark.parametrize("alg", ["zero_bubble", "ddp"])
def test_replicas_give_the_plain_loop(actors, settings_for, rows, stages, alg, transport):
    replicas = 2 if stages == 4 else stages
    settings = settings_for(
        "gpt2", rows, rows, stages=stages // replicas, replicas=replicas, alg=alg, transport=transport
    )
    expected = reference.train(settings, rows)
    result = run(settings, actors(stages))
    assert_matches(result, expected)
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected.model, rows), rel=1e-5)
