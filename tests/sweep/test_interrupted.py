"""`raypipe sweep` on a Ray of its own, killed and run again."""

import pandas as pd
import psutil
import pytest

from tests.commands import finish, start, write_config
from tests.harness import assert_same_weights, run, snapshot, wait_until, weights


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
