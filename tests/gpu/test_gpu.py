"""The CUDA path. One card is enough, except for the tests of NCCL between cards."""

import json
import os
import warnings
from itertools import product

import pandas as pd
import pytest
import torch

import raypipe
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.partition.ghost import Ghost
from tests import reference, samples, zoo
from tests.async_cases import REPLAY_OPTIONS, assert_follows_replay, case
from tests.engine.test_adapters import LORA, assert_follows_peft
from tests.engine.test_precision import assert_follows_autocast
from tests.generation.test_generation import BEAMS, expected_tokens, save_varied_model
from tests.harness import assert_matches, assert_same_weights, evaluate, predictions, run, weights
from tests.models.test_added_tokens import resize, with_tokens
from tests.splitting import Case

pytestmark = pytest.mark.gpu
CUDA = {"device": "cuda", "precision": "fp32"}
TWO_SEGMENT_CUTS = ["transformer.h.2"]
LOOPED_CUTS = ["transformer.h.0", "transformer.h.2", "lm_head"]
ALGS = ["seq", "gpipe", "1f1b", "zero_bubble", "ddp"]
ADAMW = {"name": "adamw", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}


@pytest.mark.parametrize("model", [name for name in zoo.ARCHITECTURES if "dropout" not in name])
def test_every_architecture_gives_the_plain_loop(settings_for, rows, model):
    settings = settings_for(model, rows, stages=3, **CUDA)
    assert_matches(run(settings), reference.train(settings, rows, "cuda"))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("cuts", [TWO_SEGMENT_CUTS, LOOPED_CUTS], ids=["apart", "loop"])
def test_dropout_does_not_depend_on_the_cuts_or_on_recomputation(settings_for, rows, cuts, recompute):
    one_stage = run(settings_for("gpt2-dropout", rows, stages=1, **CUDA))
    split = run(settings_for("gpt2-dropout", rows, cuts=cuts, recompute=recompute, **CUDA))
    assert_same_weights(split.path / "model", weights(one_stage.path / "model"), tolerance=1e-6)


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(settings_for, rows):
    unbroken = run(settings_for("gpt2-dropout", rows, optimizer=ADAMW, cuts=TWO_SEGMENT_CUTS, **CUDA))
    settings = settings_for("gpt2-dropout", rows, optimizer=ADAMW, cuts=TWO_SEGMENT_CUTS, **CUDA)
    run(settings | {"steps": 2})
    assert_same_weights(run(settings).path / "model", weights(unbroken.path / "model"), tolerance=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_autocast(settings_for, precision):
    assert_follows_autocast(settings_for, "llama", precision, "cuda")


@pytest.mark.parametrize("alg", REPLAY_OPTIONS)
def test_asynchronous_algorithms_follow_their_definitions(settings_for, alg):
    settings, rows = case(settings_for, alg, stages=3, optimizer="adamw", **CUDA)
    assert_follows_replay(run(settings), settings, rows)


@pytest.mark.parametrize("task", samples.KINDS)
def test_every_task_gives_the_result_of_a_cpu(tiny, tmp_path, monkeypatch, task):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = samples.settings(tmp_path, tiny(task), task)
    expected = run(settings | {"out": tmp_path / "cpu"})
    result = run(settings | CUDA)
    assert_same_weights(result.path / "model", weights(expected.path / "model"))
    assert result.metrics["eval_loss"] == pytest.approx(expected.metrics["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(("task", "model"), [("seq2seq", "t5"), ("causal_lm", "gpt2")])
def test_generated_tokens_are_those_of_generate(tmp_path, task, model):
    settings = samples.settings(tmp_path, save_varied_model(tmp_path, task, model), task, generate=BEAMS, **CUDA)
    result = evaluate(settings, LocalPipeline("cuda"))
    assert [line["tokens"] for line in predictions(result)] == expected_tokens(settings)


@pytest.mark.parametrize("options", [{}, {"dora": True, "rslora": True}], ids=["lora", "dora"])
def test_adapters_follow_peft(settings_for, rows, options):
    result, model = assert_follows_peft(settings_for("gpt2", rows, lora=LORA | options, **CUDA), rows)
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())


def test_added_tokens_are_trained_as_peft_trains_them(settings_for, saved, rows):
    rows = [{"input_ids": [zoo.VOCABULARY, *row["input_ids"], zoo.VOCABULARY + 1, zoo.END]} for row in rows]
    settings = settings_for(saved("llama", with_tokenizer=True), rows, lora=LORA, **CUDA)
    result, model = assert_follows_peft(with_tokens(settings), rows, resize)
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())


def test_a_model_with_a_tower_gives_the_plain_loop_and_the_tower_stays_off_the_device(settings_for, tmp_path):
    case = Case.build("wrapped", "gemma3", tmp_path)
    settings = settings_for(tmp_path / "model", case.rows, steps=3, agg=1, **CUDA)
    pipeline = LocalPipeline("cuda")
    result = run(settings, pipeline)
    assert list(result.steps["loss"]) == pytest.approx(reference.train(settings, case.rows, "cuda").losses, rel=1e-5)
    for stage in pipeline.stages:
        assert {type(weight) for weight in stage.model.model.vision_tower.parameters()} == {Ghost}


@pytest.mark.parametrize(
    "changes",
    [
        {"alg": "1f1b"},
        {"alg": "zero_bubble", "precision": "fp16", "optimizer": {"name": "adafactor"}, "replicas": 2},
        {"alg": "aggmsnag_ws_ga", "cuts": LOOPED_CUTS, "placement": [0, 1, 1, 0], "optimizer": {"name": "nadamw"}},
    ],
    ids=["plain", "fp16", "asynchronous"],
)
def test_raypipe_itself_never_waits_for_the_device_during_steps(settings_for, rows, changes):
    pipeline = LocalPipeline("cuda")
    run(settings_for("gpt2", rows, **CUDA | {"optimizer": ADAMW, "cuts": TWO_SEGMENT_CUTS} | changes), pipeline)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            pipeline.run_on_stages(lambda stage: stage.train(range(1, 4)))
            torch.ones(1, device="cuda").item()  # shows that a sync would be noticed
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncing_files = {warning.filename for warning in caught if "called a synchronizing" in str(warning.message)}
    assert {name for name in syncing_files if "transformers" not in name} == {__file__}


def test_train_finds_the_gpu_and_shares_it(cluster, settings_for, rows):
    settings = settings_for("gpt2", rows, optimizer=ADAMW, stages=2, gpus_per_stage=0.5, precision="fp32")
    result = raypipe.train(settings)
    assert_matches(result, reference.train(settings, rows, "cuda"))
    assert "device: cuda" in (result.path / "config.yaml").read_text()
    stages = pd.read_parquet(result.path / "stages.parquet")
    assert stages["idle"].between(0, 1).all()
    assert (stages["peak_memory"] > 0).all()
    assert (result.steps["seconds"] > 0).all()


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
    rows = zoo.ragged_rows(32, shortest=256, longest=256)
    settings = settings_for(tmp_path / "model", rows, optimizer=ADAMW, batch=32, device="cuda", **changes)
    path = run(settings, actors(2, "cuda", gpus=0.5)).path
    predicted = [stage["memory"] for stage in json.loads((path / "plan.json").read_text())["forecast"]]
    ratios = predicted / pd.read_parquet(path / "stages.parquet").groupby("stage")["peak_memory"].max()
    assert ratios.between(0.9, 1.3).all(), ratios
    assert f"precision: {changes.get('precision', 'bf16')}" in (path / "config.yaml").read_text()


@pytest.mark.parametrize("cuts", [TWO_SEGMENT_CUTS, LOOPED_CUTS], ids=["apart", "loop"])
@pytest.mark.parametrize("alg", ALGS)
@pytest.mark.parametrize("transport", ["gloo", "ray", "nccl"])
def test_actors_give_the_plain_loop(actors, settings_for, rows, transport, alg, cuts):
    if transport == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL between cards needs two GPUs")
    pipeline = actors(2, "cuda", gpus=1.0 if transport == "nccl" else 0.5)
    assert_gives_the_plain_loop(pipeline, settings_for, rows, transport=transport, alg=alg, cuts=cuts)


@pytest.mark.parametrize(
    ("alg", "cuts"), [*product(ALGS, [TWO_SEGMENT_CUTS, LOOPED_CUTS]), ("stale", None), ("msnag_ws", None)], ids=str
)
def test_nccl_on_one_card_whose_stages_pass_for_two_hosts(actors, settings_for, rows, alg, cuts):
    """NCCL refuses two ranks on one card of one host. With a host id each, they talk over loopback sockets."""

    def set_host_id(_):
        os.environ["NCCL_HOSTID"] = f"stage-{os.getpid()}"

    pipeline = actors(2, "cuda", gpus=0.5)
    for worker in range(2):
        pipeline.on_device(worker, set_host_id)
    if alg in REPLAY_OPTIONS:
        settings, rows = case(settings_for, alg, transport="nccl", **CUDA)
        assert_follows_replay(run(settings, pipeline), settings, rows)
    else:
        assert_gives_the_plain_loop(pipeline, settings_for, rows, transport="nccl", alg=alg, cuts=cuts)


def assert_gives_the_plain_loop(pipeline, settings_for, rows, **changes):
    eval_rows = zoo.ragged_rows(13, seed=1)
    settings = settings_for("gpt2", rows, eval_rows, **CUDA, **changes)
    expected = reference.train(settings, rows, "cuda")
    result = run(settings, pipeline)
    assert_matches(result, expected)
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected.model, eval_rows), rel=1e-5)
