"""`ray job submit` to a real head."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from raypipe.checkpoint.store import CheckpointStore
from tests.cluster.nodes import Nodes
from tests.commands import finish, write_config
from tests.harness import assert_same_weights, run, wait_until, weights

pytestmark = [pytest.mark.whole_cluster, pytest.mark.timeout(600)]


def test_jobs_train_sweep_fail_and_resume_and_their_results_outlive_them(settings_for, rows, tmp_path):
    common = {"steps": 400, "checkpoint": {"every": 1000}, "cuts": ["transformer.h.2"], "alg": "1f1b"}
    settings = settings_for("gpt2-dropout", rows, **common)
    project = tmp_path / "project"
    shutil.copytree(settings["model"], project / "model")
    shutil.copy(settings["data"]["train"], project)
    write_config(
        project / "run.yaml",
        settings | {"model": "model", "data": {"train": "train.jsonl", "shuffle": False}, "out": "runs/a"},
    )
    shutil.copytree(Path(__file__).parents[2] / "sweeps", project / "sweeps")
    with Nodes() as nodes:
        nodes.start_head(2, jobs=True)

        def submit(name, *command):
            return nodes.job("submit", f"--submission-id={name}", "--working-dir=.", "--", *command, cwd=project)

        out = nodes.home / "raypipe-results/runs/a"

        def has_trained_a_step():
            return any(b"train/loss" in file.read_bytes() for file in out.glob("tensorboard/*"))

        first = submit("first", "raypipe", "train", "run.yaml")
        wait_until(lambda: first.poll() is not None or has_trained_a_step())
        finish(nodes.job("stop", "first"))
        log = finish(first)
        assert f"so {out} on this node takes its place" in log
        assert "\x1b[2K" not in log
        assert "Traceback" not in log
        (saved,) = CheckpointStore(out / "checkpoints").complete_steps()
        assert 0 < saved < 400

        (project / "notes.txt").write_text("Ray now unpacks this folder somewhere else.")
        assert f"Resuming after step {saved}\n" in finish(submit("second", "raypipe", "train", "run.yaml"))
        assert_same_weights(out / "model", weights(run(settings).path / "model"), tolerance=0)

        assert "Set agg to 10 or less" in finish(submit("third", "raypipe", "train", "run.yaml", "agg=11"), status=1)
        sweep = ["raypipe", "sweep", "run.yaml", "steps=3", "sweep.seed=[0,1]", f"out={tmp_path / 'sweep'}"]
        assert "2 done" in finish(submit("fourth", *sweep))
        script = ["python", "sweeps/language_model.py", "--small"]
        overrides = ["model=model", "data.preset=null", "data.eval=train.jsonl", "data.train=train.jsonl"]
        assert "4 done" in finish(submit("fifth", *script, *overrides))
        assert (nodes.home / "raypipe-results/runs/sweep-language_model-small/report/index.html").exists()
    assert list(pd.read_parquet(tmp_path / "sweep/results.parquet")["status"]) == ["done", "done"]
