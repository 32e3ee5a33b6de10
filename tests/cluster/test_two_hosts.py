"""Two Ray nodes that share neither a network stack nor a disk."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from raypipe.io.storage import copy_tree, locate
from tests import reference
from tests.cluster.nodes import Nodes, s3_server
from tests.commands import finish, start, write_config
from tests.harness import assert_same_weights

HEAD = "10.213.0.1"
WORKER = "10.213.0.2"
pytestmark = [pytest.mark.whole_cluster, pytest.mark.timeout(600)]


@pytest.fixture
def other_host(tmp_path_factory):
    """A prefix that runs a command in other namespaces, with a veth link to here and without the tests' files."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if os.geteuid() != 0 or not shutil.which("ip") or interfaces != ["lo"]:
        pytest.skip("needs iproute2 and a network of its own: unshare --map-root-user --net, with lo up")
    script = f"mount -t tmpfs none {tmp_path_factory.getbasetemp()} && echo && sleep 3000"
    holder = start("--net", "--mount", "sh", "-c", script, program=["unshare"])
    holder.stdout.readline()
    worker_prefix = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
    subprocess.run(f"ip link add to-worker type veth peer name to-head netns {holder.pid}".split(), check=True)
    for prefix, device, address in (([], "to-worker", HEAD), (worker_prefix, "to-head", WORKER)):
        for command in (f"addr add {address}/24 dev {device}", f"link set {device} up", "link set lo up"):
            subprocess.run([*prefix, "ip", *command.split()], check=True)
    yield worker_prefix
    subprocess.run(["ip", "link", "del", "to-worker"], check=True)
    os.killpg(holder.pid, signal.SIGKILL)
    holder.communicate()


def test_a_run_spans_two_hosts_with_its_results_in_a_bucket(
    _weed, other_host, settings_for, rows, tmp_path, monkeypatch
):
    (tmp_path / "s3").mkdir()
    with (
        s3_server(tmp_path / "s3", HEAD) as variables,
        Nodes(HEAD, RAYPIPE_CACHE=str(tmp_path / "cache"), **variables) as nodes,
    ):
        nodes.start_head(1)
        other_cache = {"RAYPIPE_CACHE": str(tmp_path / "other-cache")}
        nodes.start_worker(1, WORKER, command_prefix=other_host, variables=other_cache)
        settings = settings_for("gpt2", rows, rows, stages=4, cpus_per_stage=0.5, checkpoint={"every": 2})
        config = write_config(tmp_path / "run.yaml", settings)
        expected = reference.train(settings, rows).model.state_dict()
        assert subprocess.run([*other_host, "test", "-e", settings["model"]]).returncode == 1

        refusal = finish(nodes.raypipe("train", config, "stages=2", "cpus_per_stage=1"), status=2)
        assert "Sending model.safetensors" in refusal
        assert "to 1 of the nodes" in refusal
        assert f"runs on a node that can't see out={settings['out']}" in refusal
        assert not Path(settings["out"]).exists()

        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        # The second run of each pair resumes with other stages, so each host reads what the other wrote.
        for transport in ("gloo", "ray"):
            command = ["train", config, f"transport={transport}", f"out=s3://runs/{transport}"]
            assert "Sending" not in finish(nodes.raypipe(*command, "steps=2"))
            assert "Resuming after step 2" in finish(nodes.raypipe(*command, "stages=2", "cpus_per_stage=1"))
            copy_tree(locate(f"s3://runs/{transport}"), tmp_path / transport)
            assert_same_weights(tmp_path / transport / "model", expected)
            assert len(list((tmp_path / transport).glob("logs/stage-*.log"))) == 4

        assert "2 done" in finish(
            nodes.raypipe("sweep", config, "stages=2", "sweep.alg=[gpipe,1f1b]", "out=s3://runs/sweep")
        )
        trials = [path for path in locate("s3://runs/sweep").iterdir() if path.is_dir()]
        for trial in trials:
            copy_tree(trial / "model", tmp_path / trial.name)
            assert_same_weights(tmp_path / trial.name, expected)
