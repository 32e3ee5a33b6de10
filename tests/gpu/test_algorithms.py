"""On a GPU, every `alg` and precision gives its reference. All stages run in one thread."""

import pytest

from raypipe.schedules.algorithms import ASYNC_ALGORITHMS
from raypipe.schedules.synchronous import SCHEDULES
from tests import reference, zoo
from tests.async_cases import REPLAY_OPTIONS, assert_follows_replay, case
from tests.engine.test_precision import assert_follows_autocast
from tests.gpu.settings import ALGS, CUDA, LOOPED_CUTS, TWO_SEGMENT_CUTS
from tests.harness import assert_matches, assert_same_weights, run, weights

pytestmark = pytest.mark.gpu


def test_the_grids_of_this_file_leave_out_no_alg():
    assert set(ALGS) == {*SCHEDULES, "sync", "ddp"}
    assert {ASYNC_ALGORITHMS[name] for name in REPLAY_OPTIONS} == set(ASYNC_ALGORITHMS.values())


@pytest.mark.parametrize("alg", ALGS)
def test_synchronous_algorithms_give_the_plain_loop(settings_for, rows, alg):
    settings = settings_for("gpt2", rows, alg=alg, **CUDA)
    assert_matches(run(settings), reference.train(settings, rows, "cuda"))


@pytest.mark.parametrize("alg", REPLAY_OPTIONS)
def test_asynchronous_algorithms_follow_their_definitions(settings_for, alg):
    settings, rows = case(settings_for, alg, stages=3, optimizer="adamw", **CUDA)
    assert_follows_replay(run(settings), settings, rows)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_autocast(settings_for, precision):
    assert_follows_autocast(settings_for, "llama", precision, "cuda")


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("cuts", [TWO_SEGMENT_CUTS, LOOPED_CUTS], ids=["apart", "loop"])
def test_dropout_does_not_depend_on_the_cuts_or_on_recomputation(settings_for, rows, cuts, recompute):
    one_stage = run(settings_for("gpt2-dropout", rows, stages=1, **CUDA))
    split = run(settings_for("gpt2-dropout", rows, cuts=cuts, recompute=recompute, **CUDA))
    assert_same_weights(split.path / "model", weights(one_stage.path / "model"), tolerance=1e-6)


def test_dropout_differs_between_seeds_and_steps(settings_for):
    rows = zoo.ragged_rows(1, shortest=20)
    losses = []
    for seed in (0, 1):
        settings = settings_for("gpt2-dropout", rows, optimizer={"lr": 0}, steps=2, batch=1, agg=1, seed=seed, **CUDA)
        losses += list(run(settings).steps["loss"])
    assert len(set(losses)) == 4
