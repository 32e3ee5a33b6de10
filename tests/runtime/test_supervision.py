"""Stages that are frozen, slow or short of memory; and saving on a timer or a signal."""

import ctypes
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pandas as pd
import psutil
import pytest
import ray
import torch

import raypipe
from raypipe.checkpoint.store import CheckpointStore
from raypipe.errors import StageLostError, Terminated
from raypipe.runtime import watchdog
from raypipe.runtime.actor import ActorClient
from raypipe.runtime.rpc import SIDE_THREAD_COUNTS
from raypipe.runtime.supervisor import StageSupervisor
from tests.harness import assert_same_weights, run, run_with_restarts, start_actors, wait_until, weights
from tests.runtime.helpers import config_without_model, run_after_load
from tests.runtime.stuck_actors import HungWhileItAnswers, SlowToImport, SpinningWithTheGil, StoppedBeforeItsFirstAnswer

COMMON = {"cuts": ["transformer.h.1", "lm_head"], "steps": 40, "checkpoint": {"every": 1000}, "alg": "1f1b"}


def before_update(step, action):
    """Return a function for `run_after_load`, with which stage 0 calls `action(stage)` before its step-th update."""

    def install(stage):
        if stage.index != 0:
            return
        update = stage.optimizer.step
        update_numbers = count(1)

        def act_then_update(*args, **kwargs):
            if next(update_numbers) == step:
                action(stage)
            return update(*args, **kwargs)

        stage.optimizer.step = act_then_update

    return install


def wait_until_told_to_stop(stage):
    deadline = time.monotonic() + 120
    while stage.gate._last_allowed_step > 1e9 and time.monotonic() < deadline:
        time.sleep(0.01)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Terminated)])
def test_a_signal_saves_the_step_under_way(actors, settings_for, rows, monkeypatch, tmp_path, number, error):
    settings = settings_for("gpt2-dropout", rows, **COMMON)
    reached_step_7 = tmp_path / "reached-step-7"

    def pause(stage):
        reached_step_7.touch()
        wait_until_told_to_stop(stage)

    def send_signal():
        wait_until(reached_step_7.exists)
        os.kill(os.getpid(), number)

    previous_handler = signal.signal(number, signal.default_int_handler)
    with monkeypatch.context() as patch:
        run_after_load(patch, actors(2), before_update(7, pause))
        threading.Thread(target=send_signal, daemon=True).start()
        with pytest.raises(error):
            run(settings, actors(2))
    assert signal.signal(number, previous_handler) is signal.default_int_handler

    (saved_step,) = CheckpointStore(Path(settings["out"], "checkpoints")).complete_steps()
    assert saved_step in (7, 8)
    assert len(pd.read_parquet(f"{settings['out']}/steps.parquet")) == saved_step
    undisturbed = run(settings_for("gpt2-dropout", rows, **COMMON))
    assert_same_weights(run(settings, actors(2)).path / "model", weights(undisturbed.path / "model"), tolerance=0)


@pytest.mark.extended
@pytest.mark.sampled(2)
@pytest.mark.parametrize("alg", ["1f1b", "stale"])
def test_only_a_synchronous_run_saves_on_a_timer_and_that_changes_no_bit(actors, settings_for, rows, monkeypatch, alg):
    common = COMMON | {"alg": alg, "checkpoint": {"every": 1000, "keep": "all", "minutes": 1e-6}}
    run_after_load(monkeypatch, actors(2), before_update(3, lambda stage: time.sleep(1)))
    result = run(settings_for("gpt2-dropout", rows, **common), actors(2))
    undisturbed = run(settings_for("gpt2-dropout", rows, **common))
    assert (len(CheckpointStore(result.path / "checkpoints").complete_steps()) > 1) == (alg == "1f1b")
    assert list(result.steps["step"]) == list(range(1, 41))
    assert_same_weights(result.path / "model", weights(undisturbed.path / "model"), tolerance=0)


@pytest.mark.extended
def test_a_slow_stage_is_not_taken_for_a_frozen_one_and_a_frozen_one_is_ended(cluster):
    def compute_holding_the_gil(_):
        start = time.monotonic()
        sum(range(10**7))
        terms_per_second = 10**7 / (time.monotonic() - start)
        return sum(range(int(4 * terms_per_second))) > 0

    def block_holding_the_gil(_):
        ctypes.PyDLL(None).sleep(200)

    def sleep(_):
        time.sleep(2)
        return True

    with start_actors(config_without_model(stages=2, device="cpu", freeze_timeout=1)) as pipeline:
        assert pipeline.on_device(0, sleep)
        assert pipeline.on_device(0, compute_holding_the_gil)
        pids = [pipeline.on_device(worker, lambda _: os.getpid()) for worker in (0, 1)]
        with pytest.raises(StageLostError, match="Stage 1 is frozen"):
            pipeline.on_device(1, block_holding_the_gil)
        wait_until(lambda: not psutil.pid_exists(pids[1]))
        assert psutil.pid_exists(pids[0])


@contextmanager
def supervised(actor_class, monkeypatch):
    """Yield the supervisor of one such actor, which may stand still for three seconds while it starts."""
    monkeypatch.setattr(watchdog, "_MIN_START_SECONDS", 3)
    groups = {thread.value: count for thread, count in SIDE_THREAD_COUNTS.items()}
    handle = ray.remote(concurrency_groups=groups)(actor_class).options(num_cpus=0).remote()
    try:
        if actor_class is not StoppedBeforeItsFirstAnswer:
            ray.get(handle.call.remote("ping"))  # on a busy machine, its own imports take more than three seconds
        yield StageSupervisor([ActorClient(handle, ray.get_runtime_context().get_node_id())], freeze_timeout=1)
    finally:
        ray.kill(handle)


@pytest.mark.extended
@pytest.mark.parametrize("actor_class", [StoppedBeforeItsFirstAnswer, HungWhileItAnswers, SpinningWithTheGil])
def test_a_stage_that_freezes_while_it_starts_is_noticed_and_ended(cluster, monkeypatch, actor_class):
    frozen = "Stage 0 is frozen: for 3 s it has made no progress with starting"
    with pytest.raises(StageLostError, match=frozen), supervised(actor_class, monkeypatch) as supervisor:
        supervisor.call([0], "start", timeout=120)

    def is_left():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if "".join(process.cmdline()).startswith(f"ray::{actor_class.__name__}"):
                    return True
        return False

    wait_until(lambda: not is_left(), 60)


@pytest.mark.extended
def test_a_stage_that_is_slow_to_start_is_not_taken_for_a_frozen_one(cluster, monkeypatch):
    with supervised(SlowToImport, monkeypatch) as supervisor:
        assert supervisor.call([0], "start") == [None]


@pytest.mark.extended
def test_a_stage_that_runs_out_of_memory_or_hangs_restarts_but_not_if_it_would_again(
    cluster, settings_for, rows, monkeypatch, capsys
):
    def exhaust_memory(stage):
        torch.empty(1 << 60, dtype=torch.uint8)

    faults = iter(
        [
            before_update(3, lambda _: time.sleep(200)),
            before_update(3, exhaust_memory),
            before_update(1, exhaust_memory),
        ]
    )
    settings = settings_for("gpt2", rows, stages=1, checkpoint={"every": 2}, step_timeout=5, retries=2)

    @contextmanager
    def start_with_next_fault(config, devices, notify):
        with start_actors(config) as pipeline:
            run_after_load(monkeypatch, pipeline, next(faults))
            yield pipeline

    with pytest.raises(raypipe.RunError, match=r"Stage 0 ran out of memory\. That has happened twice in a row"):
        run_with_restarts(settings, start_with_next_fault)
    stderr = capsys.readouterr().err
    assert "Step 3 has not ended within step_timeout=5 s. Restarting from the last checkpoint (1 of 2)" in stderr
    assert "ran out of memory. Restarting from the last checkpoint (2 of 2) with recompute=" in stderr
