"""A run on three real nodes that loses one of them."""

import json
from contextlib import contextmanager

import pandas as pd
import pytest
import yaml

from tests import zoo
from tests.cluster.nodes import Nodes
from tests.commands import kill_tree, write_config
from tests.harness import assert_same_weights, run, wait_until, weights

ELASTIC = {"stages": 3, "min_stages": 2, "node_timeout": 2, "cpus_per_stage": 1, "checkpoint": {"every": 20}}
# Small steps, which don't magnify the rounding that other cuts bring.
OPTIMIZER = {"lr": 0.01, "momentum": 0.9}


class RunOnThreeNodes:
    """`raypipe train` on a head that has no cores and three nodes that have one each."""

    def __init__(self, nodes, settings, folder):
        self.nodes = nodes
        self.out = folder / "elastic"
        self.log = folder / "elastic.log"
        self.config_file = write_config(folder / "elastic.yaml", settings | {"out": str(self.out)})
        nodes.start_head(0)
        self.workers = [nodes.start_worker(1) for _ in range(3)]
        self.start_command()

    def start_command(self, *overrides):
        with self.log.open("a") as log:
            self.driver = self.nodes.raypipe("train", self.config_file, *overrides, stdout=log, stderr=log)

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.driver.poll() is not None)
        assert condition(), self.log.read_text()

    def wait_for_line(self, text):
        self.wait_for(lambda: text in self.log.read_text())

    def lose_a_node_after_a_checkpoint(self):
        self.wait_for(lambda: any(self.out.glob("checkpoints/*/manifest.json")))
        kill_tree(self.workers.pop().pid)

    def finish(self):
        """Wait for the end, and return the number of stages that trained each step."""
        assert self.driver.wait(300) == 0, self.log.read_text()
        return pd.read_parquet(self.out / "stages.parquet").groupby("step").size()


@pytest.fixture
def start_run(tmp_path):
    @contextmanager
    def start(settings):
        with Nodes("127.0.0.2", RAYPIPE_CACHE=str(tmp_path / "cache")) as nodes:  # on 127.0.0.1 Ray allows one node
            yield RunOnThreeNodes(nodes, settings, tmp_path)

    return start


def assert_as_if_undisturbed(out, settings):
    agg = yaml.safe_load((out / "config.yaml").read_text())["agg"]
    undisturbed = run(settings | {"min_stages": None, "agg": agg})
    assert_same_weights(out / "model", weights(undisturbed.path / "model"))
    losses = pd.read_parquet(out / "steps.parquet")["loss"]
    assert list(losses) == pytest.approx(list(undisturbed.steps["loss"]), rel=1e-5)


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_a_run_that_loses_a_node_for_good_ends_on_the_other_two(start_run, settings_for, rows):
    settings = settings_for("gpt2-dropout", rows, zoo.ragged_rows(5), OPTIMIZER, steps=80, agg=None, **ELASTIC)
    with start_run(settings) as elastic:
        elastic.lose_a_node_after_a_checkpoint()
        stages = elastic.finish()
    assert "The cluster has room for 2 of the 3 stages" in elastic.log.read_text()
    assert (stages[20], stages[80]) == (3, 2)
    assert_as_if_undisturbed(elastic.out, settings)


@pytest.mark.whole_cluster
@pytest.mark.timeout(900)
@pytest.mark.parametrize("alg", ["sync", "pipedream"])
def test_a_run_grows_back_when_a_node_returns_and_its_command_may_be_killed_meanwhile(
    start_run, settings_for, rows, alg
):
    layout = {"cuts": ["transformer.h.1", "transformer.h.3", "lm_head"], "placement": [0, 1, 2, 0]}
    settings = settings_for("gpt2-dropout", rows, None, OPTIMIZER, steps=300, alg=alg, **layout, **ELASTIC)
    with start_run(settings) as elastic:
        elastic.lose_a_node_after_a_checkpoint()
        elastic.wait_for_line("Resuming after step")
        elastic.driver.kill()
        elastic.driver.wait()
        elastic.start_command("stages=auto")  # which alone would give two stages, as it does when a GPU is gone
        elastic.wait_for(lambda: elastic.log.read_text().count("Resuming after step") == 2)
        elastic.nodes.start_worker(1)
        stages = elastic.finish()
    assert "The cluster has room for 3 stages again" in elastic.log.read_text()
    assert list(stages[stages.diff() != 0]) == [3, 2, 3]
    assert json.loads((elastic.out / "plan.json").read_text())["placement"] == layout["placement"]
    assert_as_if_undisturbed(elastic.out, settings)


@pytest.mark.whole_cluster
@pytest.mark.timeout(900)
def test_a_model_that_does_not_fit_on_the_other_nodes_waits_for_a_new_one(start_run, settings_for, tmp_path):
    # With its process, a third of this model is predicted to take 1,070 MiB, and a half 1,290 MiB.
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "head_dim": 192}
    zoo.build("llama", **sizes).save_pretrained(tmp_path / "wide")
    changes = ELASTIC | {"steps": 12, "checkpoint": {"every": 2}, "memory": "1200MiB"}
    settings = settings_for(tmp_path / "wide", zoo.ragged_rows(10), None, {"name": "adamw", "lr": 1e-4}, **changes)
    with start_run(settings) as elastic:
        elastic.lose_a_node_after_a_checkpoint()
        elastic.wait_for_line("The model does not fit on 2 stages, so the run waits for nodes. Stage")
        elastic.nodes.start_worker(1)
        assert list(elastic.finish()) == [3] * 12
