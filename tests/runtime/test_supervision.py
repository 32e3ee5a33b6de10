"""Stages that are frozen, slow or short of memory; and saving on a timer or a signal."""

import ctypes
import os
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

import raypipe
from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import load_config
from raypipe.errors import StageLostError, Terminated
from tests.harness import assert_same_weights, run, run_with_restarts, start_actors, wait_until, weights

COMMON = {"cuts": ["transformer.h.1", "lm_head"], "steps": 40, "checkpoint": {"every": 1000}, "alg": "1f1b"}


def on_load(monkeypatch, pipeline, method):
    load = pipeline.load
    monkeypatch.setattr(pipeline, "load", lambda *arguments: (load(*arguments), pipeline.run_on_stages(method)))


def at_step(step, action):
    """For `on_load`: stage 0 does that just before it updates its weights for the step-th time."""

    def install(stage):
        update, calls = stage.optimizer.step, iter(range(1, 1 << 30))
        if stage.index == 0:
            stage.optimizer.step = lambda *a, **k: (next(calls) == step and action(stage), update(*a, **k))

    return install


def until_the_gate_closes(stage):
    deadline = time.monotonic() + 120
    while stage.gate._last > 1e9 and time.monotonic() < deadline:
        time.sleep(0.01)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Terminated)])
def test_a_signal_saves_the_step_under_way(actors, settings_for, rows, monkeypatch, tmp_path, number, error):
    settings, arrived = settings_for("gpt2-dropout", rows, **COMMON), tmp_path / "arrived"
    before = signal.signal(number, signal.default_int_handler)
    with monkeypatch.context() as patch:
        on_load(patch, actors(2), at_step(7, lambda stage: (arrived.touch(), until_the_gate_closes(stage))))
        threading.Thread(target=lambda: (wait_until(arrived.exists), os.kill(os.getpid(), number)), daemon=True).start()
        with pytest.raises(error):
            run(settings, actors(2))
    assert signal.signal(number, before) is signal.default_int_handler
    (saved,) = CheckpointStore(Path(settings["out"], "checkpoints")).complete_steps()
    assert saved in (7, 8) and len(pd.read_parquet(f"{settings['out']}/steps.parquet")) == saved
    undisturbed = run(settings_for("gpt2-dropout", rows, **COMMON))
    assert_same_weights(run(settings, actors(2)).path / "model", weights(undisturbed.path / "model"), tolerance=0)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("alg", ["1f1b", "stale"])
def test_only_a_synchronous_run_saves_on_a_timer_and_that_changes_no_bit(actors, settings_for, rows, monkeypatch, alg):
    common = COMMON | {"alg": alg, "checkpoint": {"every": 1000, "keep": "all", "minutes": 1e-6}}
    on_load(monkeypatch, actors(2), at_step(3, lambda stage: time.sleep(1)))
    result, undisturbed = (run(settings_for("gpt2-dropout", rows, **common), each) for each in (actors(2), None))
    assert (len(CheckpointStore(result.path / "checkpoints").complete_steps()) > 1) == (alg == "1f1b")
    assert list(result.steps["step"]) == list(range(1, 41))
    assert_same_weights(result.path / "model", weights(undisturbed.path / "model"), tolerance=0)


def test_a_slow_stage_is_not_taken_for_a_frozen_one_and_a_frozen_one_is_ended(cluster):
    def compute_holding_the_lock(_):
        start = time.monotonic()
        sum(range(10**7))
        return sum(range(int(4 * 10**7 / (time.monotonic() - start)))) > 0

    def block_holding_the_lock(_):
        ctypes.PyDLL(None).sleep(200)

    settings = {"model": "-", "task": "-", "data.train": "-", "stages": 2, "device": "cpu", "freeze_timeout": 1}
    with start_actors(load_config(settings)) as pipeline:
        assert pipeline.on_device(0, lambda _: time.sleep(2) or True)
        assert pipeline.on_device(0, compute_holding_the_lock)
        pids = [pipeline.on_device(each, lambda _: os.getpid()) for each in (0, 1)]
        with pytest.raises(StageLostError, match="Stage 1 is frozen"):
            pipeline.on_device(1, block_holding_the_lock)
        wait_until(lambda: not psutil.pid_exists(pids[1]))
        assert psutil.pid_exists(pids[0])


def test_a_stage_that_runs_out_of_memory_or_hangs_restarts_but_not_if_it_would_again(
    cluster, settings_for, rows, monkeypatch, capsys
):
    def allocate(stage):
        torch.empty(1 << 60, dtype=torch.uint8)

    faults = iter([at_step(3, lambda _: time.sleep(200)), at_step(3, allocate), at_step(1, allocate)])
    settings = settings_for("gpt2", rows, stages=1, checkpoint={"every": 2}, step_timeout=5, retries=9)

    @contextmanager
    def with_a_fault(config, devices, say):
        with start_actors(config) as pipeline:
            on_load(monkeypatch, pipeline, next(faults))
            yield pipeline

    with pytest.raises(raypipe.RunError, match=r"Stage 0 ran out of memory\. That has happened twice in a row"):
        run_with_restarts(settings, with_a_fault)
    said = capsys.readouterr().err
    assert "Step 3 has not ended within step_timeout=5 s. Restarting from the last checkpoint (1 of 9)" in said
    assert "ran out of memory. Restarting from the last checkpoint (2 of 9)" in said
