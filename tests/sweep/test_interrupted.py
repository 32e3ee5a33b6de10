"""`raypipe sweep` on a Ray of its own, signalled or killed, and run again."""

import json
import os
import signal
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tests.commands import finish, start, write_config
from tests.harness import assert_same_weights, run, snapshot, wait_until, weights
from tests.sharing import assert_same_run


@pytest.mark.extended
def test_sigterm_ends_a_sweep_with_143_once_its_trials_have_saved(settings_for, rows, tmp_path):
    never = 10**6
    common = {"stages": 1, "steps": never, "checkpoint": {"every": never}, "device": "cpu", "cpus_per_stage": 0.25}
    grid = {"seed": [0, 1], "alg": ["1f1b", "stale"]}
    settings = settings_for("gpt2-dropout", rows, sweep=grid, search={"parallel": 3}, **common)
    out = Path(settings["out"])
    process = start("sweep", write_config(tmp_path / "sweep.yaml", settings))

    def trials_with_steps():
        return [events.parents[1] for events in out.glob("*/tensorboard/*") if events.stat().st_size > 2000]

    wait_until(lambda: process.poll() is not None or len(trials_with_steps()) == 3)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGTERM)
    output = finish(process, 143)
    assert "Traceback" not in output and f"with out={out}, resumes the sweep" in output
    assert output.count("started") == 3 and not (out / "results.parquet").exists()
    wait_until(lambda: not [child for child in family if child.is_running() and child.status() != "zombie"], 30)

    assert {"1f1b" in trial.name for trial in trials_with_steps()} == {True, False}
    for trial in trials_with_steps():
        saved = [json.loads(path.read_text())["step"] for path in trial.glob("checkpoints/*/manifest.json")]
        last_step = pd.read_parquet(trial / "steps.parquet")["step"].max()
        assert saved == ([last_step] if "1f1b" in trial.name else [])  # an asynchronous run saves at fixed steps only


@pytest.mark.slow
def test_a_killed_sweep_keeps_its_finished_trials_and_resumes_the_one_under_way(settings_for, rows, tmp_path):
    common = {"stages": 1, "steps": 80, "checkpoint": {"every": 10}, "alg": "1f1b"}
    settings = settings_for("gpt2-dropout", rows, sweep={"seed": [0, 1, 2]}, search={"parallel": 1}, **common)
    settings |= {"data": {"train": "train.jsonl", "shuffle": False}, "out": "sweep", "device": "cpu"}
    write_config(tmp_path / "sweep.yaml", settings)
    out, process = tmp_path / "sweep", start("sweep", "sweep.yaml", cwd=tmp_path)
    wait_until(lambda: process.poll() is not None or any(out.glob("seed1-*/checkpoints/*/manifest.json")))
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    wait_until(
        lambda: not [process for process in family if process.is_running() and process.status() != "zombie"], seconds=60
    )
    before = pd.read_parquet(out / "results.parquet")
    files = [snapshot(out / name) for name in before["trial"]]
    assert 1 <= len(before) < 3

    output = finish(start("sweep", "sweep.yaml", cwd=tmp_path))
    after = pd.read_parquet(out / "results.parquet")
    assert f"{len(before)} ended before" in output
    assert sorted(zip(after["seed"], after["status"], strict=True)) == [(0, "done"), (1, "done"), (2, "done")]
    assert [snapshot(out / name) for name in before["trial"]] == files
    assert set(after["data.train"]) == {str(tmp_path / "train.jsonl")}
    (interrupted,) = out.glob("seed1-*")
    assert list(pd.read_parquet(interrupted / "steps.parquet")["step"]) == list(range(1, 81))
    undisturbed = run(settings_for("gpt2-dropout", rows, seed=1, **common))
    assert_same_weights(interrupted / "model", weights(undisturbed.path / "model"), tolerance=0)

    whole = snapshot(out)
    assert "3 done" in finish(start("sweep", "sweep.yaml", cwd=tmp_path))
    assert "its batch is 10, not 5" in finish(start("sweep", "sweep.yaml", "batch=5", cwd=tmp_path), 2)
    assert snapshot(out) == whole


@pytest.mark.slow
def test_shared_trials_save_on_sigterm_and_resume_after_a_kill_to_the_weights_of_lone_runs(
    settings_for, rows, tmp_path
):
    common = {"lora": {"r": 2, "dropout": 0.2, "merge": False}, "steps": 400, "batch": 2, "agg": 2, "device": "cpu"}
    common["checkpoint"] = {"every": 200}
    settings = settings_for("gpt2-dropout", rows, sweep={"seed": [0, 1]}, search={"share": True}, **common)
    out, config = Path(settings["out"]), write_config(tmp_path / "sweep.yaml", settings)

    process = start("sweep", config)
    wait_until(lambda: process.poll() is not None or len(list(out.glob("*/tensorboard/*"))) == 2)
    os.killpg(process.pid, signal.SIGTERM)
    output = finish(process, 143)
    assert "Traceback" not in output and f"with out={out}, resumes the sweep" in output
    for trial in out.glob("seed*"):
        saved = [json.loads(path.read_text())["step"] for path in trial.glob("checkpoints/*/manifest.json")]
        assert max(saved, default=0) == len(pd.read_parquet(trial / "steps.parquet"))
    assert any(out.glob("*/checkpoints/*/manifest.json"))

    process = start("sweep", config)
    wait_until(lambda: process.poll() is not None or any(out.glob("*/checkpoints/step-200/manifest.json")))
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    wait_until(lambda: not [child for child in family if child.is_running() and child.status() != "zombie"], 60)

    output = finish(start("sweep", config))
    assert "2 trials on 2 stages" in output and "started, after step 200" in output
    for row in pd.read_parquet(out / "results.parquet").to_dict("records"):
        assert (row["status"], row["shared"]) == ("done", True)
        assert_same_run(out / row["trial"], run(settings_for("gpt2-dropout", rows, seed=row["seed"], **common)).path)
