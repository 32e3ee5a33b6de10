"""Evaluating and exporting a run's checkpoints, and describing data."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import peft
import pytest
import transformers

import raypipe
from raypipe import ConfigError
from raypipe.api import describe_data
from tests import samples
from tests.harness import assert_same_weights, evaluate, evaluate_run, run, snapshot, weights

TASK = "classification"
SCORES = ["step", "epoch", "total_time", "set", "eval_loss", "acc", "f1", "mcc"]


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    """Three epochs from a model with no head, and the same run stopped after the first."""
    folder = tmp_path_factory.mktemp("original")
    changes = {"steps": 12, "checkpoint.keep": "all", "checkpoint.every_epochs": 1, "freeze": "bert.embeddings"}
    settings = samples.settings(folder, tiny("masked_lm"), TASK, **changes)
    made = run(settings), run(settings | {"steps": 4, "out": folder / "short"})
    (folder / "a.csv").unlink()  # none of this needs the training data
    return made


@pytest.fixture
def past(original, tmp_path):
    return shutil.copytree(original[0].path, tmp_path / "run")


def test_each_checkpoint_scores_what_it_did_in_training_on_any_number_of_stages(original, past):
    (past / "evals.parquet").unlink()
    result = evaluate_run(past, ["stages=3", "eval_batch=3"], every=True)
    assert list(result.evals["step"]) == [4, 8, 12]
    for table in (result.evals, pd.read_parquet(past / "evals.parquet")):
        pd.testing.assert_frame_equal(table[SCORES], original[0].evals[SCORES], rtol=1e-5)


def test_an_unreadable_checkpoint_is_skipped_with_a_warning(past, capsys):
    (past / "checkpoints/step-4/stage-0.safetensors").write_bytes(b"cut")
    path = past / "checkpoints/step-8/stage-1.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert list(evaluate_run(past, every=True).evals["step"]) == [12]
    assert re.search(r"step-4 is damaged(.|\n)*step-8 is damaged", capsys.readouterr().err)
    with pytest.raises(ConfigError, match=r"step 5 in .* does not exist\. Choose from: 8, 12"):
        raypipe.evaluate(past, step=5)


def test_scores_on_other_data_join_the_runs_own(original, past, tmp_path):
    path = samples.write_csv(tmp_path / "test.csv", samples.records(TASK, 7, seed=2)[::-1])
    result = evaluate_run(past, [f"data.eval={path}"], step=4)
    table = pd.read_parquet(past / "evals.parquet")
    assert list(zip(table["step"], table["set"], strict=True)) == [(4, "eval"), (4, "test"), (8, "eval"), (12, "eval")]
    direct = evaluate(
        {"model": original[1].path / "model", "task": TASK, "data.eval": path, "out": tmp_path / "direct"}
    )
    assert result.metrics["eval_loss"] == pytest.approx(direct.metrics["eval_loss"], rel=1e-5)


def test_no_evaluation_replaces_one_of_other_data_or_settings(past, tmp_path):
    for seed, more in ((2, []), (2, []), (3, []), (3, ["data.eval_max_length=9"])):
        path = samples.write_csv(tmp_path / "test.csv", samples.records(TASK, 3, seed))
        evaluate_run(past, [f"data.eval={path}", *more])
    table = pd.read_parquet(past / "evals.parquet").query("step == 12")
    assert len(set(table["set"])) == len(set(table["eval_loss"])) == len(table) == 4


def test_an_exported_checkpoint_is_the_model_of_a_run_that_ended_there(original, past, tmp_path):
    folder = raypipe.export(past, tmp_path / "new/model", step=4, quiet=True)
    assert_same_weights(folder, weights(original[1].path / "model"), tolerance=0)
    assert transformers.pipeline("text-classification", folder)("so be it")[0]["label"] in samples.CLASSES
    with pytest.raises(ConfigError, match="exists already"):
        raypipe.export(past, folder)


@pytest.mark.parametrize("merge", [True, False])
def test_a_lora_checkpoint_is_exported_as_its_run_was(tiny, tmp_path, merge):
    result = run(samples.settings(tmp_path, tiny(TASK), TASK, lora={"r": 2, "merge": merge}))
    folder = raypipe.export(result.path, tmp_path / "exported", quiet=True)
    files = [
        {path.name: path.read_bytes() for path in model_folder.glob("*.safetensors")}
        for model_folder in (folder, result.path / "model")
    ]
    assert files[0] == files[1] != {}
    assert merge or peft.PeftConfig.from_pretrained(folder).r == 2
    assert evaluate_run(result.path).metrics["eval_loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-5)


def test_evaluating_a_config_never_writes_over_a_training_run(original, past):
    before = snapshot(past)
    with pytest.raises(ConfigError, match="holds a training run"):
        raypipe.evaluate(past / "config.yaml", [f"out={past}"])
    assert snapshot(past) == before


def test_named_sets_are_scored_apart(tiny, tmp_path):
    settings = samples.settings(tmp_path, tiny(TASK), TASK, **{"checkpoint.every_epochs": 2, "steps": 9})
    sets = {"dev": settings["data.eval"], "test": samples.records(TASK, 5, seed=3)}
    result = run(settings | {"data.eval": sets})
    assert list(result.evals["set"]) == ["dev", "test"] * 3
    assert sorted(path.name for path in (result.path / "checkpoints").iterdir()) == ["step-8", "step-9"]
    for name, rows in sets.items():
        alone = evaluate({"model": result.path / "model", "task": TASK, "data.eval": rows, "out": tmp_path / name})
        assert result.metrics[f"{name}_eval_loss"] == pytest.approx(alone.metrics["eval_loss"], rel=1e-5)
    assert result.metrics["eval_loss"] == result.metrics["dev_eval_loss"] != result.metrics["test_eval_loss"]


def test_data_counts_the_classes(tiny, tmp_path):
    text = describe_data({"model": tiny(TASK), "task": TASK, "data.train": samples.write_split(tmp_path, TASK, "a", 7)})
    assert " ".join(text.split()).endswith("class examples bad 3 fine 2 good 2")


def test_data_shows_lengths_before_truncation_and_what_packing_saves(tiny, tmp_path):
    rows = [{"input_ids": [9] * length, "labels": [9] * (length // 10 + 1)} for length in range(1, 101)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    settings = {
        "model": tiny("seq2seq"),
        "task": "seq2seq",
        "data.train": tmp_path / "rows.json",
        "batch": 20,
        "agg": 1,
    }
    text = " ".join(describe_data(settings, ["data.max_length=80"]).split())
    assert "data.train has 100 rows: 100 examples, 20 (20.0%) truncated at 80" in text
    assert "input 50 75 90 99 100 target 6 8 10 10 11" in text
    assert f"padded to 80 {np.minimum(np.arange(1, 101), 80).mean() / 80:.1%} 1.00" in text
    density, per_row = map(float, re.search(r"packed ([\d.]+)% ([\d.]+)", text).groups())
    assert density > 80 and per_row > 1.3
