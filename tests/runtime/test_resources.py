"""How many cores each stage reserves."""

from raypipe.runtime.cluster import Cluster
from raypipe.runtime.resources import choose_stage_resources
from tests.harness import devices_of
from tests.runtime.helpers import config_without_model


def test_a_core_that_the_caller_holds_is_not_waited_for():
    devices = devices_of(config_without_model(stages=2, device="cpu"))

    def cores_per_stage(free_cpus):
        cluster = Cluster(cpus_by_node=(8,), gpus_by_node=(0,), free_cpus=free_cpus, memory=0, may_grow=True)
        return choose_stage_resources(devices, cluster)["CPU"]

    assert cores_per_stage(free_cpus=8) == 8 // 2
    assert cores_per_stage(free_cpus=7) == 7 // 2
    assert cores_per_stage(free_cpus=1) == 8 // 2, "when most cores are taken, the run waits for all of them"
