"""Sweeps with `search.share` on real Tune and real stages."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
import yaml

import raypipe
from tests.harness import run, stage_processes, wait_until
from tests.runtime.test_sweeps import assert_all_is_freed
from tests.sharing import assert_same_run

LORA = {"dropout": 0.2, "merge": False}


def assert_trials_repeat_alone(results, tmp_path):
    """Each trial's config.yaml, with the layout left to the planner, gives the same run."""
    layout = dict.fromkeys(["cuts", "placement", "schedule", "recompute"])
    for row in results.to_dict("records"):
        config = yaml.safe_load(Path(row["folder"], "config.yaml").read_text())
        alone = run(config | layout | {"out": str(tmp_path / "alone" / row["trial"])})
        assert_same_run(row["folder"], alone.path)


@pytest.mark.extended
def test_shared_trials_survive_a_killed_stage_and_the_rest_run_alone(cluster, settings_for, rows, tmp_path, capsys):
    grid = {"lora": [LORA, False], "optimizer.lr": [0.5, 1e38, 0.2]}
    common = {"steps": 60, "agg": 2, "checkpoint": {"every": 10}, "eval_every": 30, "device": "cpu"}
    settings = settings_for("gpt2-dropout", rows, rows[:4], optimizer={"clip": None}, sweep=grid, **common)
    settings |= {"search": {"share": True, "parallel": 2}, "cuts": ["transformer.h.2"], "cpus_per_stage": 1}
    out = Path(settings["out"])

    def kill_one_stage():
        wait_until(lambda: any(out.glob("*/checkpoints/step-10/manifest.json")))
        os.kill(stage_processes()[-1].pid, signal.SIGKILL)

    assert_all_is_freed(cluster)
    threading.Thread(target=kill_one_stage, daemon=True).start()
    start = time.monotonic()
    results = raypipe.run_sweep(settings)
    stderr = capsys.readouterr().err
    assert "3 trials on 2 stages, 2 at a time" in stderr and "Restarting from the last checkpoint (1 of 3)" in stderr
    assert re.search(r"loraFalse-\S+, .* will run alone. Only trials with lora", stderr)
    assert list(results["shared"]) == list(results["lora.r"].notna()) and results["shared"].sum() == 3
    assert list(results["status"] == "done") == list(results["optimizer.lr"] < 1)
    assert_all_is_freed(cluster)

    shared = results.query("shared and status == 'done'")
    assert 0 < shared["total_time"].sum() < time.monotonic() - start
    assert_trials_repeat_alone(shared, tmp_path)
    for folder in map(Path, shared["folder"]):
        stages = pd.read_parquet(folder / "stages.parquet")
        assert list(stages[["idle", "forward", "backward", "update"]].sum(axis=1)) == pytest.approx([1] * 120)
        log = (folder / "logs/driver.log").read_text()
        assert set(re.findall(r"Writing to out=(\S+)", log)) == {str(folder)}


@pytest.mark.extended
def test_asha_stops_a_shared_trial_and_the_next_takes_its_place(cluster, settings_for, rows, capsys):
    search = {"share": True, "parallel": 1, "scheduler": "asha", "reduction": 2}
    common = {"lora": {"r": 2}, "frozen_precision": "nf4", "steps": 6, "eval_every": 2, "device": "cpu"}
    settings = settings_for("llama", rows, rows, sweep={"optimizer.lr": [0.5, 0.0, 0.001]}, search=search, **common)
    results = raypipe.run_sweep(settings).set_index("optimizer.lr")
    assert capsys.readouterr().err.count("Starting 2 stages") == 1
    assert results["status"].to_dict() == {0.5: "done", 0.0: "stopped", 0.001: "stopped"}
    assert results["steps_done"].to_dict() == {0.5: 6, 0.0: 2, 0.001: 2} and results["shared"].all()
    assert_all_is_freed(cluster)


@pytest.mark.slow
def test_a_trial_that_cannot_fit_is_skipped_first_and_sharing_is_suggested(cluster, settings_for, rows, capsys):
    grid = {"lora.r": [2, 4, 400_000]}
    common = {"memory": "2GiB", "batch": 2, "agg": 1, "steps": 1, "device": "cpu", "cpus_per_stage": 1}
    settings = settings_for("llama", rows, sweep=grid, search={"parallel": 1}, **common)
    results = raypipe.run_sweep(settings).set_index("lora.r")
    stderr = capsys.readouterr().err
    assert results["status"].to_dict() == {2: "done", 4: "done", 400_000: "skipped"} and not results["shared"].any()
    assert "more than its 2.0 GiB of memory" in results.loc[400_000, "error"]
    assert stderr.index("is skipped: Stage") < stderr.index("With search.share=true, 2 of") < stderr.index("started")
    # With one micro-batch in a step, a lone trial keeps only one of its two stages busy.
    assert 1.3 < float(re.search(r"train (\S+) times as fast", stderr)[1]) <= 2
