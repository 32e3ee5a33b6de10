"""`raypipe.train` on a cluster that it is given, with stages that fail."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import torch
from torch import nn

import raypipe
from raypipe.config import load_config
from raypipe.engine.stage import Stage
from tests import reference, zoo
from tests.harness import (
    assert_matches,
    assert_same_weights,
    run,
    stage_processes,
    start_actors,
    wait_until,
    weights,
)
from tests.tasks.test_plain_module import SETTINGS, plain_loop


@pytest.mark.parametrize("transport", ["gloo", pytest.param("ray", marks=pytest.mark.slow)])
def test_an_exception_in_a_middle_stage_is_reported_at_once_and_ends_every_actor(
    cluster, settings_for, rows, transport
):
    cuts = ["model.layers.1", "model.layers.2"]
    settings = settings_for("llama", rows, stages=3, cuts=cuts, device="cpu", transport=transport)

    def break_a_layer(stage: Stage):
        def fail(*_):
            raise ArithmeticError("the layer gave up")

        stage.model.get_submodule("model.layers.1.mlp").register_forward_hook(fail)

    with pytest.raises(raypipe.RunError) as caught, start_actors(load_config(settings)) as pipeline:
        run(settings, pipeline)
        pipeline.run_on_stages(break_a_layer)
        assert len(stage_processes()) == 3
        started = time.monotonic()
        pipeline.run_on_stages(lambda stage: stage.train(range(1, 100)))
    assert str(caught.value) == "Stage 1 failed: ArithmeticError: the layer gave up"
    assert time.monotonic() - started < 30, "the driver waited for the blocked stages"
    wait_until(lambda: not stage_processes())


@pytest.mark.slow
def test_a_killed_stage_restarts_from_the_last_checkpoint_and_loses_nothing(cluster, settings_for, rows, capsys):
    common = {"steps": 60, "checkpoint": {"every": 10}, "cuts": ["transformer.h.2"], "schedule": "1f1b"}
    undisturbed = run(settings_for("gpt2-dropout", rows, **common))
    settings = settings_for("gpt2-dropout", rows, device="cpu", cpus_per_stage=0.5, **common)

    def kill_one_stage():
        wait_until(Path(settings["out"], "checkpoints/step-10/manifest.json").exists)
        os.kill(stage_processes()[-1].pid, signal.SIGKILL)

    threading.Thread(target=kill_one_stage, daemon=True).start()
    result = raypipe.train(settings)
    assert "Restarting from the last checkpoint (1 of 3)" in capsys.readouterr().err
    assert list(result.steps["step"]) == list(range(1, 61))
    assert_same_weights(result.path / "model", weights(undisturbed.path / "model"), tolerance=0)
    assert ray.is_initialized(), "raypipe shut down a Ray that was not its own"


@pytest.mark.extended
def test_a_run_waits_for_a_busy_cluster_and_says_what_for(cluster, settings_for, rows, capsys):
    wait_until(lambda: ray.available_resources().get("CPU") == sum(cluster.cpus_by_node))
    occupant = ray.util.placement_group([{"CPU": sum(cluster.cpus_by_node)}])
    assert occupant.wait(60)
    settings = settings_for("llama", rows, device="cpu", stages=1, cpus_per_stage=1)
    with ThreadPoolExecutor(1) as executor:
        running = executor.submit(raypipe.train, settings)
        try:
            wait_until(lambda: "Waiting for the cluster to provide 1 CPU" in capsys.readouterr().err)
        finally:
            ray.util.remove_placement_group(occupant)
        assert_matches(running.result(), reference.train(settings, rows))


@pytest.mark.slow
def test_a_plain_module_trains_on_actors(cluster, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    rows = [(torch.randn(3), index % 2) for index in range(11)]
    loss = nn.CrossEntropyLoss()
    expected, _ = plain_loop(model, loss, rows)
    settings = SETTINGS | {"device": "cpu", "out": tmp_path / "run"}
    raypipe.train(settings, model=model, loss=loss, data=rows)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    with pytest.raises(raypipe.ConfigError, match="the loss function has changed"):
        raypipe.train(settings, model=model, loss=nn.MultiMarginLoss(), data=rows)


@pytest.mark.slow
def test_stages_on_several_nodes_connect_through_a_tcp_store(cluster, settings_for, rows):
    settings = settings_for("gpt2", rows, zoo.ragged_rows(3), stages=2, device="cpu")
    with start_actors(load_config(settings)) as pipeline:
        pipeline.devices = [device._replace(node=str(index)) for index, device in enumerate(pipeline.devices)]
        assert_matches(run(settings, pipeline), reference.train(settings, rows))
