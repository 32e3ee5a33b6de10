"""Whole runs, restarts, sweeps and Ray Train on a GPU, which two stages share."""

import os
import signal
import threading
from pathlib import Path

import pandas as pd
import pytest
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

import raypipe
from tests import emulated_cuda, reference
from tests.gpu.settings import ADAMW
from tests.harness import assert_matches, assert_same_weights, run, stage_processes, wait_until, weights

pytestmark = pytest.mark.gpu
SHARED_GPU = {"device": "cuda", "precision": "fp32", "stages": 2, "gpus_per_stage": 0.5}


def test_train_finds_the_gpu_and_shares_it(cluster, settings_for, rows):
    settings = settings_for("gpt2", rows, optimizer=ADAMW, stages=2, gpus_per_stage=0.5, precision="fp32")
    result = raypipe.train(settings)
    assert_matches(result, reference.train(settings, rows, "cuda"))
    assert "device: cuda" in (result.path / "config.yaml").read_text()
    stages = pd.read_parquet(result.path / "stages.parquet")
    assert stages["idle"].between(0, 1).all()
    assert (stages["peak_memory"] > 0).all()
    assert (result.steps["seconds"] > 0).all()


def test_a_killed_stage_restarts_from_the_last_checkpoint_and_loses_nothing(cluster, settings_for, rows, capsys):
    common = {"steps": 60, "checkpoint": {"every": 10}, "cuts": ["transformer.h.2"], "schedule": "1f1b"} | SHARED_GPU
    undisturbed = run(settings_for("gpt2-dropout", rows, **common))
    settings = settings_for("gpt2-dropout", rows, **common)

    def kill_one_stage():
        wait_until(Path(settings["out"], "checkpoints/step-10/manifest.json").exists)
        os.kill(stage_processes()[-1].pid, signal.SIGKILL)

    threading.Thread(target=kill_one_stage, daemon=True).start()
    result = raypipe.train(settings)
    assert "Restarting from the last checkpoint (1 of 3)" in capsys.readouterr().err
    assert_same_weights(result.path / "model", weights(undisturbed.path / "model"), tolerance=0)


@pytest.mark.slow
def test_each_trial_of_a_sweep_gives_the_plain_loop(cluster, settings_for, rows):
    settings = settings_for("gpt2", rows, **SHARED_GPU)
    raypipe.run_sweep(settings | {"sweep": {"alg": ["gpipe", "1f1b"]}})
    results = pd.read_parquet(Path(settings["out"], "results.parquet"))
    assert list(results["status"]) == ["done", "done"]
    expected = reference.train(settings, rows, "cuda").model.state_dict()
    for trial in results["trial"]:
        assert_same_weights(Path(settings["out"], trial, "model"), expected)


@pytest.mark.slow
def test_ray_trains_workers_give_the_plain_loop(cluster, settings_for, rows, tmp_path):
    settings = settings_for("gpt2", rows, precision="fp32", out=None)
    result = TorchTrainer(
        raypipe.train_loop,
        train_loop_config=settings,
        # The emulated NCCL can't be torch's default group, which Ray Train sets up and raypipe does not use.
        torch_config=TorchConfig(backend="gloo" if emulated_cuda.is_on() else None),
        scaling_config=ScalingConfig(num_workers=2, use_gpu=True, resources_per_worker={"CPU": 0.25, "GPU": 0.5}),
        run_config=RunConfig(name="train", storage_path=str(tmp_path)),
    ).fit()
    expected = reference.train(settings, rows, "cuda").model
    assert_same_weights(Path(result.checkpoint.path, "model"), expected.state_dict())
