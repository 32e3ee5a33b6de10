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
from raypipe.runtime.autoscaler import Limits, NodeType
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.reservation import check_room
from raypipe.runtime.resources import choose_devices, stage_resources
from raypipe.trainer import validation
from tests import reference
from tests.cluster.nodes import Nodes
from tests.commands import finish, write_config
from tests.harness import assert_same_weights, wait_until

ROOT = Path(__file__).parents[2]
CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_cluster_yaml_passes_rays_schema_and_keeps_its_promises():
    validate_config(CLUSTER)
    types = dict(CLUSTER["available_node_types"])
    assert types.pop(CLUSTER["head_node_type"])["resources"] == {"CPU": 0} and CLUSTER["provider"]["type"] == "aws"
    for each in types.values():
        assert each["min_workers"] == 0 and each["resources"]["GPU"]
        assert each["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    assert "--dashboard-host=127.0.0.1" in CLUSTER["head_start_ray_commands"][-1]
    assert all((ROOT / each).exists() for each in CLUSTER["file_mounts"].values())


def test_the_rayjob_asks_for_no_more_than_its_pods_have():
    spec = yaml.safe_load((ROOT / "examples/rayjob.yaml").read_text())["spec"]
    config, (group,) = (
        validation.validate_config(load_config(None, shlex.split(spec["entrypoint"])[2:])),
        spec["rayClusterSpec"]["workerGroupSpecs"],
    )
    assert config.workers <= group["maxReplicas"] * int(
        group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    )


def test_gpus_that_have_yet_to_be_launched_count_up_to_the_limit_on_all_workers():
    cluster = Cluster((0,), (0,), 0, 0, True, Limits((0, 0), (NodeType("one", 4, 1, 9), NodeType("four", 48, 4, 2)), 3))
    settings = {"model": "-", "task": "-", "data.train": "-"}
    with pytest.raises(ConfigError, match="Set stages to the number of GPUs"):
        choose_devices(load_config(settings), cluster)
    config = choose_devices(load_config(settings | {"stages": 9}), cluster)
    assert (config.device, config.transport, stage_resources(config, cluster)) == ("cuda", "nccl", {"CPU": 1, "GPU": 1})
    check_room({"CPU": 1, "GPU": 1}, 9, cluster, print)
    with pytest.raises(ConfigError, match=r"can never fit.*has room for 9"):
        check_room({"CPU": 1, "GPU": 1}, 10, cluster, print)


def raylets(head):
    found = 0
    for each in psutil.Process(head.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += each.name() == "raylet" and each.status() != psutil.STATUS_ZOMBIE
    return found


@pytest.mark.whole_cluster
@pytest.mark.timeout(600)
def test_the_autoscaler_goes_from_no_worker_to_enough_and_back(settings_for, rows, tmp_path):
    types = {
        FAKE_HEAD_NODE_TYPE if name == "head" else name: each for name, each in CLUSTER["available_node_types"].items()
    }
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
    }
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True, "use_node_id_as_ip": True}
    settings = settings_for("gpt2", rows, stages=2)
    config = write_config(tmp_path / "run.yaml", settings)
    with Nodes() as nodes:
        provider |= {
            "gcs_address": f"127.0.0.1:{nodes.port}",
            "head_node_id": FAKE_HEAD_NODE_ID,
            "launch_multiple": True,
        }
        local = {"available_node_types": types, "head_node_type": FAKE_HEAD_NODE_TYPE, "provider": provider}
        local |= {"idle_timeout_minutes": 0.1, "file_mounts": {}, "auth": {}}
        identity = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
        more = identity | {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        head = nodes.head(
            0, f"--autoscaling-config={write_config(tmp_path / 'cluster.yaml', CLUSTER | local)}", more=more
        )

        assert "has yet to launch its GPU nodes (4 of gpu_worker" in finish(
            nodes.raypipe("train", config, "stages=auto"), 2
        )
        assert "can never fit: it needs 1 CPU and 1 GPU for each of 18" in finish(
            nodes.raypipe("train", config, "replicas=9"), 2
        )
        assert raylets(head) == 1

        # These nodes only claim to have GPUs, so the stages take their cores: each more than half of a node's.
        run = nodes.raypipe("train", config, "device=cpu", "cpus_per_stage=25")
        wait_until(lambda: run.poll() is not None or raylets(head) == 3)
        assert raylets(head) == 3
        assert "Waiting for the cluster to provide 25 CPU for each of 2 stages" in finish(run)
        wait_until(lambda: raylets(head) == 1)
    assert_same_weights(Path(settings["out"], "model"), reference.train(settings, rows).model.state_dict())


@pytest.mark.whole_cluster
def test_a_fixed_cluster_refuses_what_its_nodes_can_never_hold(settings_for, rows, tmp_path):
    config = write_config(tmp_path / "run.yaml", settings_for("gpt2", rows, stages=2, cpus_per_stage=2))
    with Nodes(RAY_enable_autoscaler_v2="1") as nodes:
        nodes.head(3)
        assert "can launch no node that would help, and has room for 1" in finish(nodes.raypipe("train", config), 2)
