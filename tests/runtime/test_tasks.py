"""Generating, scoring and preparing data, beside real actors."""

import pytest
import torch
from typer.testing import CliRunner

import raypipe
from raypipe import ConfigError
from raypipe.cli import app
from tests import samples, zoo
from tests.generation.test_generation import BEAMS, GREEDY, expected_tokens, save_varied_model
from tests.harness import assert_same_weights, evaluate, job_of, predictions, run, weights
from tests.tasks.images.cases import case
from tests.tasks.test_user_task import Vowels


@pytest.mark.extended
@pytest.mark.parametrize(
    ("task", "model", "search", "transport"), [("seq2seq", "t5", BEAMS, "gloo"), ("causal_lm", "gpt2", GREEDY, "ray")]
)
def test_actors_generate_the_tokens_of_generate(actors, tmp_path, task, model, search, transport):
    settings = samples.settings(
        tmp_path, save_varied_model(tmp_path, task, model), task, generate=search, transport=transport, segments=4
    )
    assert [line["tokens"] for line in predictions(evaluate(settings, actors(2)))] == expected_tokens(settings)


@pytest.mark.extended
@pytest.mark.parametrize("task", ["image_classification", "user_task"])
def test_actors_give_the_result_of_one_thread(actors, tiny, tmp_path, task):
    if task == "user_task":
        settings = samples.settings(tmp_path, tiny("masked_lm"), "masked_lm") | {"task": Vowels()}
    else:
        settings = samples.settings(tmp_path, tiny(task), task)
    expected = run(settings | {"out": tmp_path / "local"})
    result = run(settings, actors(2))
    assert_same_weights(result.path / "model", weights(expected.path / "model"))
    assert predictions(result)[0]["prediction"] == predictions(expected)[0]["prediction"]


@pytest.mark.extended
def test_actors_give_the_result_of_one_thread_on_chats_with_images(actors, settings_for, image_model, tmp_path):
    changes = {"train_towers": True, "generate": {"max_new_tokens": 3}, "segments": 4}
    settings, _, _ = case(settings_for, image_model("idefics3"), **changes)
    expected = run(settings | {"out": tmp_path / "local"})
    result = run(settings, actors(2))
    assert_same_weights(result.path / "model", weights(expected.path / "model"))
    assert predictions(result) == predictions(expected)


@pytest.mark.extended
@pytest.mark.sampled(2)
@pytest.mark.parametrize("suffix", ["txt", "csv"])
def test_workers_prepare_the_same_rows_after_torch_and_ray_have_started(cluster, tiny, tmp_path, monkeypatch, suffix):
    torch.ones(999, 999).square().sum()
    path = tmp_path / f"a.{suffix}"
    if suffix == "txt":
        path.write_text(zoo.TEXT * 4, encoding="utf-8")
    else:
        samples.write_csv(path, samples.records("masked_lm", 1500))
    settings = {"model": tiny("masked_lm"), "task": "masked_lm", "data.train": path}
    tables = []
    for workers in (1, 2):
        monkeypatch.setenv("RAYPIPE_CACHE", str(tmp_path / str(workers)))
        tables.append(job_of(settings | {"data.workers": workers}).train.table)
    assert tables[0] == tables[1]


@pytest.mark.extended
def test_a_workers_refusal_reaches_the_user(tiny):
    rows = [{"input_ids": [5, 6]}] * 600 + [{"input_ids": [5, 999]}]
    with pytest.raises(ConfigError, match=r"^data\.train, row 601: input_ids holds 999"):
        job_of({"model": tiny("causal_lm"), "task": "causal_lm", "data": {"train": rows, "workers": 2}})


@pytest.mark.extended
def test_the_commands_score_and_export_what_python_trained(cluster, tiny, tmp_path):
    settings = samples.settings(tmp_path, tiny("classification"), "classification", stages=1, cpus_per_stage=0.25)
    trained = raypipe.train(settings | {"data.train": None}, data=samples.records("classification", 31), quiet=True)
    scored = CliRunner().invoke(app, ["eval", str(trained.path), "--all", f"out={tmp_path / 'scores'}"])
    assert scored.exit_code == 0, scored.output
    assert f"{trained.metrics['eval_loss']:.5g}" in scored.stdout
    assert (tmp_path / "scores/evals.parquet").exists()
    assert f"Predictions: {tmp_path / 'scores/predictions'}" in scored.stdout
    assert CliRunner().invoke(app, ["export", str(trained.path), str(tmp_path / "model"), "--step", "4"]).exit_code == 0
    assert_same_weights(tmp_path / "model", weights(trained.path / "model"), tolerance=0)
