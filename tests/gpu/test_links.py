"""NCCL's links: how they are opened, used and closed, and what a run does when they hang or fail."""

import os
import re
from contextlib import contextmanager

import pytest
import torch
import yaml

import raypipe
from raypipe.config import Devices
from tests import emulated_cuda, reference
from tests.harness import assert_matches, run, run_with_restarts, start_actors
from tests.runtime.helpers import config_without_model

pytestmark = [pytest.mark.gpu, pytest.mark.emulated_gpu]  # they read the emulated NCCL's log, or make it fail
CUDA = {"device": "cuda", "precision": "fp32", "cuts": ["transformer.h.2"]}
FIRST_TRANSFER = "The first transfer between stages 0 and 1 over nccl"
PROBLEMS = {
    "hang": r"did not end within 3 s \(connect_timeout=3\)\..* IOMMU.* NCCL_P2P_DISABLE=1.* NCCL_SOCKET_IFNAME",
    "abort": r"failed\. The process of stage \d died\. NCCL's last error: NET/IB: Got completion with error 12",
    "p2p": r"failed\. Stage \d: NCCL's last error: Cuda failure 217 'peer access.* NCCL_P2P_DISABLE=1",
}


def read_nccl_log(device):
    return list(emulated_cuda.nccl_log())


def start_with_fault(fault, transports):
    """Return a function for `run_with_restarts`, in whose stages NCCL always has this fault."""

    @contextmanager
    def start(config, devices: Devices, notify):
        transports.append(devices.transport)
        with start_actors(config, {"CPU": 0.125, "GPU": 1}) as pipeline:
            for worker in range(devices.workers):
                pipeline.on_device(worker, lambda _: os.environ.update(EMULATED_NCCL_FAULT=fault))
            yield pipeline

    return start


@pytest.mark.parametrize("fault", ["hang", *(pytest.param(name, marks=pytest.mark.slow) for name in ("p2p", "abort"))])
def test_when_nccl_does_not_work_a_run_falls_back_to_gloo(cluster, settings_for, rows, capsys, fault):
    settings = settings_for("gpt2", rows, transport=None, connect_timeout=3, retries=int(fault == "abort"), **CUDA)
    transports = []
    result = run_with_restarts(settings, start_with_fault(fault, transports))
    # A process may die of anything, so that gets a second try.
    assert transports == (["nccl", "nccl", "gloo"] if fault == "abort" else ["nccl", "gloo"])
    assert re.search(f"Warning: {FIRST_TRANSFER} {PROBLEMS[fault]}", capsys.readouterr().err)
    assert yaml.safe_load((result.path / "config.yaml").read_text())["transport"] == "gloo"
    assert_matches(result, reference.train(settings, rows, "cuda"))


@pytest.mark.parametrize("fault", ["p2p", "abort", pytest.param("hang", marks=pytest.mark.slow)])
def test_a_run_that_names_nccl_ends_with_the_cause_and_the_fix(cluster, settings_for, rows, fault):
    settings = settings_for("gpt2", rows, transport="nccl", connect_timeout=3, retries=int(fault != "abort"), **CUDA)
    transports = []
    with pytest.raises(raypipe.RunError, match=f"{FIRST_TRANSFER} {PROBLEMS[fault]}.* transport=gloo"):
        run_with_restarts(settings, start_with_fault(fault, transports))
    assert transports == ["nccl"]


def test_stages_get_nccls_variables_from_the_command_and_an_allocator_that_does_not_fragment(cluster, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")  # Ray has started without it, as on a cluster
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "of-the-head")
    with start_actors(config_without_model(stages=1, device="cuda"), {"CPU": 0.125, "GPU": 0.25}) as pipeline:
        environment = pipeline.on_device(0, lambda _: dict(os.environ))
        allocator_settings = pipeline.on_device(0, lambda _: torch._C._accelerator_getAllocatorSettings())
    assert environment["NCCL_P2P_DISABLE"] == "1"
    assert environment["NCCL_SOCKET_IFNAME"] == "lo", "the node's own value did not win"
    assert allocator_settings == "expandable_segments:True"


def test_receives_wait_for_no_computation_and_both_ends_shut_down_in_one_order(cluster, settings_for, rows):
    settings = settings_for("gpt2", rows, transport="nccl", alg="zero_bubble", **CUDA)
    with start_actors(config_without_model(stages=2, device="cuda"), {"CPU": 0.125, "GPU": 1}) as pipeline:
        assert_matches(run(settings, pipeline), reference.train(settings, rows, "cuda"))
        pipeline.unload()
        logs = [pipeline.on_device(worker, read_nccl_log) for worker in range(2)]

    compute_stream = torch.cuda.default_stream().stream_id
    last_operations = []
    for log in logs:
        streams = {}
        for entry in log:
            streams.setdefault(entry.operation, set()).add(entry.stream)
        assert compute_stream not in streams["recv"]
        assert streams["send"] == streams["wait"] == {compute_stream}
        assert "abort" not in streams

        operation_of = {entry.communicator: entry.operation for entry in log if entry.operation in ("send", "recv")}
        shut_down = [entry.communicator for entry in log if entry.operation == "shutdown"]
        assert sorted(shut_down) == sorted(operation_of)
        last_operations.append([operation_of[communicator] for communicator in shut_down[-2:]])
    assert last_operations == [["send", "recv"], ["recv", "send"]]  # both close the link from 0 to 1 first
