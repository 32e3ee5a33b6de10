"""`raypipe doctor` on GPUs."""

import re

import pytest

from tests import emulated_cuda
from tests.commands import finish, start

pytestmark = [pytest.mark.gpu, pytest.mark.emulated_gpu]  # on real cards, `make test-gpu` runs the command itself


def run_doctor(*arguments, status=0, gpus=2, **variables):
    return finish(start("doctor", *arguments, env=emulated_cuda.environment(gpus, **variables)), status, seconds=230)


@pytest.mark.slow
def test_two_sound_gpus_pass_over_nccl_in_every_precision():
    output = run_doctor()
    assert len(re.findall(r"^ok +Stage \d on .*emulated.* bf16, [\d.]+ GiB of 24.0 GiB free", output, re.M)) == 2
    assert re.search(r"^ok +Link 0-1 over nccl, in one node: [\d.]+ GB/s", output, re.M)
    assert re.search(r"^ok +An all-reduce of all stages over nccl", output, re.M)
    assert re.findall(r"^ok +Training in (\w+) over nccl", output, re.M) == ["fp32", "bf16", "fp16"]
    assert re.search(r"^not checked +The driver's version", output, re.M)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("hang", r"did not end within 3 s.*\n.* ACS or the IOMMU"),
        ("p2p", r"failed.* Cuda failure 217.*\n.* can't reach each other's memory"),
    ],
    ids=["hang", "p2p"],
)
def test_a_fault_of_nccl_is_reported_with_its_cause_and_with_a_setting_that_works(fault, problem):
    output = run_doctor("connect_timeout=3", "precision=fp32", status=1, EMULATED_NCCL_FAULT=fault)
    assert re.search(f"^FAILED +The first transfer between stages 0 and 1 over nccl {problem}", output, re.M), output
    assert re.search(r"^ok +Link 0-1 over nccl with NCCL_P2P_DISABLE=1", output, re.M)
    assert re.search(r"^ok +Training in fp32 over nccl", output, re.M)
    assert "1 check failed" in output


@pytest.mark.slow
def test_two_stages_share_a_lone_gpu_and_nccl_is_said_to_be_unchecked():
    output = run_doctor("precision=bf16", gpus=1)
    assert re.search(r"^ok +Training in bf16 over gloo", output, re.M)
    assert re.search(r"^not checked +NCCL: stages share a GPU", output, re.M)
