"""What a run writes, and what the same folder means the second time."""

import json

import pandas as pd
import pytest
import torch
import yaml

import raypipe
from raypipe.results.run_folder import RunFolder
from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, observed, run, snapshot, weights

ADAMW = {"name": "adamw", "lr": 0.01, "eps": 1e-4}


def test_the_tables_have_their_columns_and_add_up(settings_for, rows):
    result = run(settings_for("gpt2", rows, zoo.ragged_rows(3), steps=None, epochs=2))
    steps, stages, evals = (pd.read_parquet(result.path / f"{name}.parquet") for name in ("steps", "stages", "evals"))
    assert {"step", "epoch", "loss", "lr", "grad_norm", "tokens", "seconds"} <= set(steps)
    assert list(stages)[:8] == ["step", "stage", "grad_norm", "gap", "idle", "peak_memory", "replica", "staleness"]
    shares = stages[["forward", "backward", "update", "idle"]]
    assert (shares > 0).all(axis=None) and list(shares.sum(axis=1)) == pytest.approx([1] * 16)
    assert list(evals) == ["step", "epoch", "total_time", "set", "eval_loss", "ppl"]
    assert list(steps["epoch"]) == [1] * 4 + [2] * 4
    assert len(stages) == 16
    assert list(evals["total_time"]) == pytest.approx(list(steps["seconds"].cumsum()[[3, 7]]))
    assert sorted(path.name for path in (result.path / "checkpoints").iterdir()) == ["step-4", "step-8"]


def test_a_trace_has_a_track_for_each_stage_with_its_passes_in_order(settings_for, rows):
    settings = settings_for("gpt2", rows, alg="zero_bubble", cuts=["transformer.h.2"], trace=2)
    events = json.loads((run(settings).path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == ["stage 0", "stage 1"]
    spans = pd.json_normalize([event for event in events if event["ph"] == "X"])
    assert set(spans["args.step"]) == {1, 2}
    for _, track in spans.groupby("tid"):
        assert list(track["name"].value_counts()[["forward", "backward", "step"]]) == [8, 8, 2]
        assert (track["ts"].diff().dropna().to_numpy() >= track["dur"][:-1].to_numpy() - 1).all()
    first = spans[spans["name"] == "forward"].groupby("tid")["ts"].min()
    assert first[0] < first[1]


def test_the_saved_config_repeats_the_run_bit_for_bit(settings_for, rows, tmp_path):
    settings = settings_for("gpt2-dropout", rows, optimizer=ADAMW, stages=3, agg=None)
    settings["data"]["shuffle"] = True
    first = run(settings)
    saved = yaml.safe_load((first.path / "config.yaml").read_text())
    assert saved["alg"] == "sync"
    assert all(saved[key] for key in ("cuts", "placement", "agg", "schedule"))
    again = run(saved | {"out": str(tmp_path / "again")})
    assert_same_weights(again.path / "model", weights(first.path / "model"), tolerance=0)


@pytest.mark.parametrize(("stages", "tolerance"), [(2, 0), (3, 1e-6), (1, 1e-6)])
def test_a_run_resumed_mid_epoch_ends_like_an_unbroken_one(settings_for, rows, stages, tolerance):
    common = {"optimizer": ADAMW, "cuts": ["transformer.h.1", "transformer.h.3"], "alg": "1f1b"}
    whole, settings = run(settings_for("gpt2-dropout", rows, **common)), settings_for("gpt2-dropout", rows, **common)
    run(settings | {"steps": 2})
    resumed = run(settings | {"stages": stages})
    assert list(resumed.steps["step"]) == [1, 2, 3, 4, 5]
    assert_same_weights(resumed.path / "model", weights(whole.path / "model"), tolerance)


@pytest.mark.parametrize(("before", "after"), [((2, 1), (1, 2)), ((2, 2), (3, 1))])
def test_a_run_resumes_with_other_replicas_and_the_optimizer_follows(settings_for, rows, before, after):
    settings = settings_for("gpt2", rows, optimizer=ADAMW, agg=2, alg="1f1b")
    run(settings | {"steps": 2, "stages": before[0], "replicas": before[1]})
    assert_matches(run(settings | {"stages": after[0], "replicas": after[1]}), reference.train(settings, rows))


@pytest.mark.parametrize("schedule", ["linear", "constant"])
def test_a_run_made_longer_says_if_its_rate_jumps(settings_for, rows, capsys, schedule):
    settings = settings_for("llama", rows, optimizer={"schedule": schedule})
    for steps in (1, 2):
        run(settings | {"steps": steps})
    assert ("grows from 1 to 2 steps" in capsys.readouterr().err) == (schedule == "linear")


def test_a_finished_run_is_returned_and_left_as_it_is(settings_for, rows):
    settings = settings_for("gpt2", rows, zoo.ragged_rows(3))
    first = run(settings)
    before = snapshot(first.path)
    assert raypipe.train(settings).metrics == first.metrics
    assert snapshot(first.path) == before


def test_another_run_in_the_same_folder_is_refused_and_writes_nothing(settings_for, rows, tmp_path):
    settings = settings_for("gpt2", rows)
    out = run(settings).path
    before = snapshot(out)
    for change, message in (({"seed": 1}, "its seed is 0, not 1"), ({"steps": 3}, "it has 5 steps, not 3")):
        with pytest.raises(raypipe.ConfigError, match=message):
            raypipe.train(settings | change)
    with RunFolder(out), pytest.raises(raypipe.ConfigError, match="still going"):
        raypipe.train(settings)
    zoo.write_rows(tmp_path / "train.jsonl", rows[1:])
    with pytest.raises(raypipe.ConfigError, match="the data has changed"):
        raypipe.train(settings)
    assert snapshot(out) == before


def test_a_folder_from_a_newer_raypipe_is_refused(settings_for, rows):
    settings = settings_for("gpt2", rows, steps=1)
    record = run(settings).path / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(raypipe.ConfigError, match="Upgrade raypipe"):
        raypipe.train(settings)


def test_an_evaluation_that_fails_loses_no_step_and_is_made_up_for(settings_for, rows):
    def break_evaluation(pipeline):
        pipeline.stages[0].model.eval = lambda: 1 / 0

    def forbid_training(pipeline):
        pipeline.stages[0].optimizer.step = pytest.fail

    settings = settings_for("gpt2", rows, rows, steps=3)
    with pytest.raises(ZeroDivisionError):
        run(settings, observed(break_evaluation))
    resumed, whole = run(settings, observed(forbid_training)), run(settings_for("gpt2", rows, rows, steps=3))
    assert resumed.evals["eval_loss"].tolist() == whole.evals["eval_loss"].tolist()


def test_a_model_whose_weights_have_changed_is_another_run(settings_for, rows, tmp_path):
    model = zoo.build("gpt2")
    model.save_pretrained(tmp_path / "model")
    settings = settings_for(tmp_path / "model", rows, steps=1, lora=True)
    run(settings)
    model.apply(lambda module: isinstance(module, torch.nn.Embedding) and module.reset_parameters())
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(raypipe.ConfigError, match="the model has changed since"):
        raypipe.train(settings | {"steps": 2})


def test_a_run_that_is_refused_while_loading_leaves_no_folder(settings_for, rows, tmp_path):
    def refuse(pipeline):
        raise raypipe.ConfigError("no weights")

    with pytest.raises(raypipe.ConfigError, match="no weights"):
        run(settings_for("gpt2", rows), observed(refuse))
    assert not (tmp_path / "run-0").exists()
