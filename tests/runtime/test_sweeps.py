"""Sweeps on real Tune."""

import os
import signal
import threading
from pathlib import Path

import pandas as pd
import pytest
import ray
import yaml
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

import raypipe
from raypipe.config.keys import KEYS
from tests import reference, samples, zoo
from tests.harness import assert_same_weights, run, stage_processes, wait_until, weights


def assert_all_is_freed(cluster):
    wait_until(lambda: not stage_processes() and ray.available_resources().get("CPU") == sum(cluster.cpus_by_node))


def test_more_trials_than_devices_queue_and_each_is_the_run_of_its_config(
    cluster, settings_for, rows, tmp_path, capsys
):
    grid = {"alg": ["gpipe", "stale"], "agg": [2, 16], "seed": [0, 1]}
    settings = settings_for(
        "gpt2-dropout", rows, rows, sweep=grid, device="cpu", cpus_per_stage=sum(cluster.cpus_by_node) / 2
    )
    raypipe.run_sweep(settings)
    out = Path(settings["out"])
    stderr = capsys.readouterr().err
    assert stderr.index("is skipped: agg=16 is more than batch=10") < stderr.index("started")
    assert stderr.count("data.train: 31 rows") == 1
    results = pd.read_parquet(out / "results.parquet")
    assert set(KEYS) <= set(results)
    table = results.groupby(["alg", "batch", "agg"]).describe()
    assert list(table["ppl", "count"]) == list(table["total_time", "count"]) == [2, 0, 2, 0]
    assert results.groupby("agg")["status"].agg(set).to_dict() == {2: {"done"}, 16: {"skipped"}}
    evals = pd.read_parquet(out / "evals.parquet")
    for row in results[results["status"] == "done"].to_dict("records"):
        config = yaml.safe_load((out / row["trial"] / "config.yaml").read_text())
        alone = run(config | {"out": str(tmp_path / row["trial"])})
        assert (row["loss"], row["ppl"]) == (alone.metrics["loss"], alone.metrics["ppl"])
        assert list(evals[evals["trial"] == row["trial"]]["eval_loss"]) == list(alone.evals["eval_loss"])
        steps = pd.read_parquet(out / row["trial"] / "steps.parquet")
        assert row["total_time"] == pytest.approx(steps["seconds"].sum())
        assert_same_weights(out / row["trial"] / "model", weights(alone.path / "model"), tolerance=0)
    assert_all_is_freed(cluster)
    zoo.write_rows(tmp_path / "train.jsonl", rows[1:])
    with pytest.raises(raypipe.ConfigError, match="the data has changed"):
        raypipe.run_sweep(settings, ["sweep.seed=[2]"])


@pytest.mark.extended
def test_an_interrupted_sweep_frees_a_cluster_that_is_not_its_own(cluster, settings_for, rows):
    settings = settings_for(
        "gpt2", rows, sweep={"seed": [0, 1]}, device="cpu", stages=1, steps=10**6, search={"parallel": 1}
    )

    def interrupt_once_a_stage_runs():
        wait_until(stage_processes)
        os.kill(os.getpid(), signal.SIGINT)

    assert_all_is_freed(cluster)  # the stages of the test before may still be ending
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_a_stage_runs, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        raypipe.run_sweep(settings)
    signal.signal(signal.SIGINT, previous_handler)
    assert_all_is_freed(cluster)


@pytest.mark.extended
def test_a_failed_trial_is_a_row_a_poor_one_is_stopped_and_a_late_metric_gets_its_column(
    cluster, tiny, tmp_path, capsys
):
    settings = samples.settings(
        tmp_path, tiny("masked_lm"), "masked_lm", steps=12, eval_every=3, stages=1, device="cpu"
    )
    settings |= {"search": {"scheduler": "asha", "reduction": 2, "parallel": 1}}
    out = Path(settings["out"])
    first = raypipe.run_sweep(settings | {"sweep": {"optimizer.lr": [1.0], "task": ["masked_lm"]}})
    assert "f1" not in first
    # The scheduler remembers that trial, so one that learns nothing is behind at its first evaluation.
    results = raypipe.run_sweep(settings | {"sweep": {"optimizer.lr": [1.0, 0.0, 1e38]}}).set_index("optimizer.lr")
    assert results["status"].to_dict() == {1.0: "done", 0.0: "stopped", 1e38: "failed"}
    assert results.loc[0.0, "steps_done"] == 3
    assert "NaN or infinite" in results.loc[1e38, "error"] or "not finite" in results.loc[1e38, "error"]
    assert_all_is_freed(cluster)

    splits = {f"data.{name}": [samples.write_split(tmp_path, "classification", name, 12)] for name in ("train", "eval")}
    results = raypipe.run_sweep(settings | {"sweep": {"task": ["classification"], **splits}, "search": {}})
    assert list(pd.read_parquet(out / "results.parquet")["f1"].notna()) == [False, False, False, True]
    capsys.readouterr()
    raypipe.write_report(out, plots="none")
    assert "2 of 4 trials are left out: 1 stopped, 1 failed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_users_tuner_takes_relative_paths_and_a_scheduler_that_pauses_and_copies_trials(
    cluster, settings_for, rows, tmp_path, monkeypatch
):
    settings = settings_for("llama", rows, rows, stages=1, device="cpu", steps=4, eval_every=2, alg="1f1b")
    base = settings | {"out": "my-sweep", "data": {"shuffle": False, "eval": "eval.jsonl"}}
    monkeypatch.chdir(tmp_path)
    scheduler = PopulationBasedTraining(
        time_attr="evaluations",
        perturbation_interval=1,
        hyperparam_mutations={"optimizer.lr": [0.25]},
        quantile_fraction=0.5,
        resample_probability=1,
        synch=True,
    )
    grid = tune.Tuner(
        raypipe.trainable(base),
        param_space={"optimizer.lr": tune.grid_search([0.5, 0.0]), "data.train": "train.jsonl"},
        tune_config=tune.TuneConfig(metric="eval_loss", mode="min", scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=tmp_path / "tune", verbose=0),
    ).fit()
    assert not grid.errors
    results = raypipe.load_results("my-sweep").set_index("optimizer.lr")
    assert results["status"].to_dict() == {0.5: "done", 0.0: "stopped", 0.25: "done"}
    expected = reference.train(settings, rows)
    assert_same_weights(Path(results.loc[0.5, "folder"], "model"), expected.model.state_dict())
    copied = pd.read_parquet(Path(results.loc[0.25, "folder"], "steps.parquet"))
    assert list(copied["lr"]) == [0.5, 0.5, 0.25, 0.25]
    assert list(copied["loss"][:3]) == pytest.approx(expected.losses[:3], rel=1e-5)
    assert grid.get_best_result().metrics["eval_loss"] == results["eval_loss"].min()
    assert_all_is_freed(cluster)
