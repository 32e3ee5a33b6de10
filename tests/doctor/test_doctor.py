"""`raypipe doctor` on CPUs. tests/gpu/test_doctor.py has it on GPUs."""

import os
import re
import string

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raypipe
from raypipe.config import Devices
from raypipe.doctor.bug_report import remove_secrets
from raypipe.doctor.command import run_doctor
from raypipe.doctor.devices import _explain_unusable_gpus
from raypipe.doctor.findings import Findings
from raypipe.doctor.training import TOLERANCES, TinyRun
from tests.cluster.nodes import Nodes
from tests.commands import finish, start, write_config
from tests.harness import observed
from tests.runtime.helpers import config_without_model

SECRETS = {"HF_TOKEN": "hf_" + "a1B2" * 8, "AWS_SECRET_ACCESS_KEY": "wJalr/K7MD+ENG", "NCCL_AUTH_KEY": "opensesame"}


def check_training(tmp_path, hook, precisions, stages=2, replicas=1):
    config = config_without_model(replicas=replicas)
    devices = Devices.of(config, "cpu", stages)
    tiny_run = TinyRun(tmp_path, config, devices)
    findings = Findings(print)
    for precision in precisions:
        tiny_run.check(observed(hook), devices, precision, findings)
    return findings


@pytest.mark.extended
def test_the_command_passes_here_and_its_report_holds_no_secret(tmp_path):
    config_file = write_config(tmp_path / "run.yaml", {"model": "unread", "stages": 2, "out": str(tmp_path / "a/b")})
    environment = os.environ | SECRETS | {"NCCL_DEBUG_FILE": f"/logs/{SECRETS['HF_TOKEN']}", "NCCL_DEBUG": "WARN"}
    output = finish(start("doctor", config_file, "--report", tmp_path / "report.txt", env=environment))
    assert len(re.findall(r"^ok +Stage \d on .*torch.* free", output, re.M)) == 2
    assert re.search(r"^ok +Link 0-1 over gloo, in one node: [\d.]+ GB/s", output, re.M)
    assert re.findall(r"^ok +Training in (\w+) over gloo", output, re.M) == ["fp32", "bf16", "fp16"]
    assert re.search(r"^not checked +GPUs and NCCL", output, re.M)
    assert "Every stage can see out=" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.txt", "run.yaml"]

    report = (tmp_path / "report.txt").read_text()
    assert "The CPUs are sound" in report
    assert "'NCCL_DEBUG': 'WARN', 'NCCL_DEBUG_FILE': '/logs/[removed]'" in report
    assert not any(secret in report for secret in SECRETS.values())


@pytest.mark.slow
def test_a_gpu_that_torch_can_not_use_is_a_failure(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 535.104.05\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    output = finish(start("doctor", "precision=fp32", env=environment), status=1)
    assert re.search(r"^FAILED .* has 1 GPU, which a run would not use\.\n +\w", output, re.M)


@pytest.mark.whole_cluster
def test_every_node_of_a_cluster_gets_a_stage(tmp_path):
    with Nodes("127.0.0.2", RAYPIPE_CACHE=str(tmp_path)) as nodes:
        nodes.start_head(0)
        for cpus in (1, 1, 4):
            nodes.start_worker(cpus)
        output = finish(nodes.raypipe("doctor", "precision=fp32"))
        refusal = finish(nodes.raypipe("doctor", "stages=2", "cpus_per_stage=4", "node_timeout=0"), status=1)
    assert "Even when idle, the nodes that are up have room for 1 of the 2 stages" in refusal
    assert re.findall(r"Link (\d-\d) over gloo, between nodes", output) == ["0-1", "0-2", "1-2"]
    assert re.search(r"^not checked +Whether all nodes can see a run's folder", output, re.M)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.extended)])
def test_a_stage_that_computes_wrongly_is_found(tmp_path, precision):
    def spoil_one_gradient(pipeline):
        layer = pipeline.stages[1].model.get_submodule("model.layers.1.mlp.up_proj")
        layer.register_full_backward_pre_hook(lambda _, grads: (grads[0] * (1 + 5 * TOLERANCES[precision]),))

    findings = check_training(tmp_path, spoil_one_gradient, [precision])
    assert not findings.is_sound
    assert re.match(r"FAILED .* the update of model\.layers\.1\..* is off by", findings.lines[0])


@pytest.mark.extended
def test_a_stage_that_gives_nan_is_found(tmp_path):
    def spoil_one_weight(pipeline):
        pipeline.stages[0].model.get_parameter("model.layers.0.mlp.up_proj.weight").data[0, 0] = torch.nan

    assert not check_training(tmp_path, spoil_one_weight, ["fp32"]).is_sound


@pytest.mark.extended
@pytest.mark.parametrize(("stages", "replicas"), [(1, 1), (3, 2), pytest.param(24, 1, marks=pytest.mark.slow)])
def test_sound_stages_pass_however_many_they_are(tmp_path, stages, replicas):
    findings = check_training(tmp_path, lambda pipeline: None, TOLERANCES, stages, replicas)
    assert findings.is_sound, findings.lines


@pytest.mark.parametrize(
    ("cuda", "driver", "advice"),
    [(None, "580.1", "CPU build"), ("13.0", "550.54.15", "needs driver 580"), ("12.8", "550.54.15", "--num-gpus=0")],
)
def test_the_reason_why_a_gpu_is_unused_is_named(cuda, driver, advice):
    assert advice in _explain_unusable_gpus(cuda, driver)


@pytest.mark.parametrize(
    ("overrides", "report", "message"),
    [
        (["batch=4"], None, "batch has no effect on `raypipe doctor`, which takes: device, stages"),
        (["stage=4"], None, "Did you mean stages"),
        (["stages=0"], None, "stages=0"),
        (["transport=ncl"], None, "Did you mean nccl"),
        (["transport=nccl", "device=cpu"], None, "transport=nccl needs a GPU for each stage"),
        ([], "no/such/folder.txt", "Name a file in a folder that exists"),
    ],
)
def test_a_mistake_in_the_command_is_named_before_anything_starts(overrides, report, message):
    with pytest.raises(raypipe.ConfigError, match=message):
        run_doctor(None, overrides, report)


def test_a_config_is_neither_overwritten_by_the_report_nor_passed_with_a_misspelt_key(tmp_path):
    config_file = write_config(tmp_path / "run.yaml", {"trasport": "ray", "sweep": {"alg": ["gpipe"]}})
    content = config_file.read_bytes()
    with pytest.raises(raypipe.ConfigError, match="would overwrite a file that is not a report"):
        run_doctor(None, [], str(config_file))
    assert config_file.read_bytes() == content
    with pytest.raises(raypipe.ConfigError, match="Did you mean transport"):
        run_doctor(config_file, [], None)


@given(
    st.text(string.ascii_uppercase + string.digits + "+=", min_size=12, max_size=40),
    st.sampled_from(["s3://me:{}@bucket/run", "gs://bucket/run?access_token={}&x=1", "Authorization: Bearer {}"]),
)
def test_no_credential_stays_in_a_report(secret, place):
    assert secret not in remove_secrets(f"It failed at {place.format(secret)} today.", {})
    assert remove_secrets(f"a {secret} b", {"MY_PASSWORD": secret, "HOME": "a b"}) == "a [removed] b"
