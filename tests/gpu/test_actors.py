"""Ray actors on GPUs, over each transport. One card is enough, except for the tests of NCCL between cards.

The tests that share a card come first, because actors restart when their share of a card changes.
"""

import json
import os

import pandas as pd
import pytest
import torch

from tests import emulated_cuda, reference, zoo
from tests.async_cases import REPLAY_OPTIONS, assert_follows_replay, case
from tests.gpu.settings import ADAMW, ALGS, CUDA, LOOPED_CUTS, TWO_SEGMENT_CUTS
from tests.harness import assert_matches, run

pytestmark = pytest.mark.gpu


LAYOUTS = {"apart": TWO_SEGMENT_CUTS, "loop": LOOPED_CUTS}
slow_if_emulated = pytest.mark.slow if emulated_cuda.is_on() else lambda test: test


@pytest.mark.sampled(5)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("alg", ALGS)
@pytest.mark.parametrize("transport", ["gloo", "ray"])
def test_actors_that_share_a_card_give_the_plain_loop(actors, settings_for, rows, transport, alg, layout):
    pipeline = actors(2, "cuda", gpus=0.5)
    assert_gives_the_plain_loop(pipeline, settings_for, rows, transport=transport, alg=alg, cuts=LAYOUTS[layout])


@slow_if_emulated  # the model must outweigh the forecast's fixed allowance
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision": "fp32", "alg": "gpipe", "recompute": True},
        {"lora": True},
        {"alg": "pipedream", "agg": 2},
        {"alg": "aggmsnag_ws_ga"},
    ],
    ids=str,
)
def test_the_forecast_of_memory_holds(actors, settings_for, tmp_path, changes):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 64, "num_attention_heads": 8}
    zoo.build("llama", vocab_size=16000, **sizes).save_pretrained(tmp_path / "model")
    rows = zoo.ragged_rows(64, shortest=200, longest=256)
    # An asynchronous pipeline holds all its copies of the weights only from the third step on.
    settings = settings_for(tmp_path / "model", rows, optimizer=ADAMW, batch=32, steps=3, device="cuda", **changes)
    pipeline = actors(2, "cuda", gpus=0.5)
    path = run(settings, pipeline).path
    predicted = [stage["memory"] for stage in json.loads((path / "plan.json").read_text())["forecast"]]
    ratios = predicted / pd.read_parquet(path / "stages.parquet").groupby("stage")["peak_memory"].max()
    assert ratios.between(0.9, 1.3).all(), ratios
    # What has to fit on the card is what the allocator reserves. A plan leaves it 4% more than the forecast.
    reserved = pipeline.run_on_stages(lambda stage: torch.cuda.max_memory_reserved(stage.device))
    assert (pd.Series(reserved) / predicted <= 1.04).all(), (reserved, predicted)
    assert f"precision: {changes.get('precision', 'bf16')}" in (path / "config.yaml").read_text()


@pytest.mark.sampled(7)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("alg", ALGS)
def test_nccl_on_one_card_gives_the_plain_loop(actors, settings_for, rows, alg, layout):
    pipeline = pass_for_two_hosts(actors(2, "cuda", gpus=0.5))
    assert_gives_the_plain_loop(pipeline, settings_for, rows, transport="nccl", alg=alg, cuts=LAYOUTS[layout])


@pytest.mark.sampled(6)
@pytest.mark.parametrize("alg", REPLAY_OPTIONS)
def test_over_nccl_asynchronous_algorithms_follow_their_definitions(actors, settings_for, alg):
    pipeline = pass_for_two_hosts(actors(2, "cuda", gpus=0.5))
    settings, rows = case(settings_for, alg, transport="nccl", **CUDA)
    assert_follows_replay(run(settings, pipeline), settings, rows)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("alg", ALGS)
def test_nccl_between_cards_gives_the_plain_loop(actors, settings_for, rows, alg, layout):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL between cards needs two GPUs")
    pipeline = actors(2, "cuda", gpus=1.0)
    assert_gives_the_plain_loop(pipeline, settings_for, rows, transport="nccl", alg=alg, cuts=LAYOUTS[layout])


def pass_for_two_hosts(pipeline):
    """NCCL refuses two ranks on one card of one host. With a host id each, they talk over loopback sockets."""

    def set_host_id(_):
        os.environ["NCCL_HOSTID"] = f"stage-{os.getpid()}"

    for worker in range(2):
        pipeline.on_device(worker, set_host_id)
    return pipeline


def assert_gives_the_plain_loop(pipeline, settings_for, rows, **changes):
    eval_rows = zoo.ragged_rows(13, seed=1)
    settings = settings_for("gpt2", rows, eval_rows, **CUDA, **changes)
    expected = reference.train(settings, rows, "cuda")
    result = run(settings, pipeline)
    assert_matches(result, expected)
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected.model, eval_rows), rel=1e-5)
