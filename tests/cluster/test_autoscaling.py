"""cluster.yaml, and Ray's real autoscaler with its node types. The nodes that it launches are processes here."""

import shlex
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE
from ray.autoscaler._private.util import validate_config

from raypipe.config import load_config
from raypipe.errors import ConfigError
from raypipe.runtime.autoscaler import AutoscalerLimits, NodeType
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.reservation import check_capacity
from raypipe.runtime.resources import choose_devices, choose_stage_resources
from raypipe.trainer import validation
from tests import reference
from tests.cluster.nodes import Nodes
from tests.commands import finish, write_config
from tests.harness import assert_same_weights, wait_until

ROOT = Path(__file__).parents[2]
CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_cluster_yaml_passes_rays_schema_and_keeps_its_promises():
    validate_config(CLUSTER)
    assert CLUSTER["provider"]["type"] == "aws"
    node_types = dict(CLUSTER["available_node_types"])
    head_type = node_types.pop(CLUSTER["head_node_type"])
    assert head_type["resources"] == {"CPU": 0}
    for node_type in node_types.values():
        assert node_type["min_workers"] == 0
        assert node_type["resources"]["GPU"]
        assert node_type["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    assert "--dashboard-host=127.0.0.1" in CLUSTER["head_start_ray_commands"][-1]
    assert all((ROOT / path).exists() for path in CLUSTER["file_mounts"].values())


def test_the_rayjob_asks_for_no_more_than_its_pods_have():
    spec = yaml.safe_load((ROOT / "examples/rayjob.yaml").read_text())["spec"]
    overrides = shlex.split(spec["entrypoint"])[2:]
    config = validation.validate_config(load_config(None, overrides))
    (worker_group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    container = worker_group["template"]["spec"]["containers"][0]
    gpus_per_pod = int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert config.stages * config.replicas <= worker_group["maxReplicas"] * gpus_per_pod


def test_gpus_that_have_yet_to_be_launched_count_up_to_the_limit_on_all_workers():
    # The best three nodes have 4 + 4 + 1 = 9 GPUs.
    node_types = (NodeType("one", cpus=4, gpus=1, max_nodes=9), NodeType("four", cpus=48, gpus=4, max_nodes=2))
    limits = AutoscalerLimits(head_cpus=0, head_gpus=0, node_types=node_types, max_worker_nodes=3)
    cluster = Cluster(cpus_by_node=(0,), gpus_by_node=(0,), free_cpus=0, memory=0, may_grow=True, limits=limits)
    settings = {"model": "-", "task": "-", "data.train": "-"}
    with pytest.raises(ConfigError, match="Set stages to the number of GPUs"):
        choose_devices(load_config(settings), cluster)
    devices = choose_devices(load_config(settings | {"stages": 9}), cluster)
    assert (devices.device, devices.transport) == ("cuda", "nccl")
    assert choose_stage_resources(devices, cluster) == {"CPU": 1, "GPU": 1}
    check_capacity({"CPU": 1, "GPU": 1}, 9, cluster, print)
    with pytest.raises(ConfigError, match=r"can never fit.*has room for 9"):
        check_capacity({"CPU": 1, "GPU": 1}, 10, cluster, print)


def count_raylets(head):
    count = 0
    for process in psutil.Process(head.pid).children(recursive=True):
        with suppress(psutil.Error):
            if process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE:
                count += 1
    return count


def start_autoscaling_head(nodes, folder):
    """Start a head with the node types of cluster.yaml, and a provider that launches them as local processes."""
    node_types = {}
    for name, node_type in CLUSTER["available_node_types"].items():
        node_types[FAKE_HEAD_NODE_TYPE if name == "head" else name] = node_type
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "use_node_id_as_ip": True,
        "gcs_address": f"127.0.0.1:{nodes.port}",
        "head_node_id": FAKE_HEAD_NODE_ID,
        "launch_multiple": True,
    }
    local_cluster = CLUSTER | {
        "available_node_types": node_types,
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "provider": provider,
        "idle_timeout_minutes": 0.1,
        "file_mounts": {},
        "auth": {},
    }
    variables = {
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    cluster_file = write_config(folder / "cluster.yaml", local_cluster)
    return nodes.start_head(0, f"--autoscaling-config={cluster_file}", variables=variables)


@pytest.mark.whole_cluster
@pytest.mark.timeout(600)
def test_the_autoscaler_goes_from_no_worker_to_enough_and_back(settings_for, rows, tmp_path):
    settings = settings_for("gpt2", rows, stages=2)
    config = write_config(tmp_path / "run.yaml", settings)
    with Nodes() as nodes:
        head = start_autoscaling_head(nodes, tmp_path)

        refusal = finish(nodes.raypipe("train", config, "stages=auto"), status=2)
        assert "has yet to launch its GPU nodes (4 of gpu_worker" in refusal
        refusal = finish(nodes.raypipe("train", config, "replicas=9"), status=2)
        assert "can never fit: it needs 1 CPU and 1 GPU for each of 18" in refusal
        assert count_raylets(head) == 1

        # These nodes only claim to have GPUs, so the stages take their cores: each more than half of a node's.
        run = nodes.raypipe("train", config, "device=cpu", "cpus_per_stage=25")
        wait_until(lambda: run.poll() is not None or count_raylets(head) == 3)
        assert count_raylets(head) == 3
        assert "Waiting for the cluster to provide 25 CPU for each of 2 stages" in finish(run)
        wait_until(lambda: count_raylets(head) == 1)
    assert_same_weights(Path(settings["out"], "model"), reference.train(settings, rows).model.state_dict())


@pytest.mark.whole_cluster
def test_a_fixed_cluster_refuses_what_its_nodes_can_never_hold(settings_for, rows, tmp_path):
    config = write_config(tmp_path / "run.yaml", settings_for("gpt2", rows, stages=2, cpus_per_stage=2))
    with Nodes(RAY_enable_autoscaler_v2="1") as nodes:
        nodes.start_head(3)
        assert "can launch no node that would help, and has room for 1" in finish(nodes.raypipe("train", config), 2)
