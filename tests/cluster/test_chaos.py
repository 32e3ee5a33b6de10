"""A short form of `python -m tests.chaos`."""

import random

import pytest

from tests.chaos import run_with_faults

CASES = [
    ("sync", [("driver killed", "save")]),
    pytest.param("sync", [("node removed", "step")], marks=pytest.mark.slow),
    pytest.param(
        "sync with LoRA",
        [("stage frozen", "start-up"), ("node removed", "planning"), ("stage killed", "export")],
        marks=pytest.mark.slow,
    ),
    pytest.param("stale", [("stage frozen", "evaluation"), ("stage killed", "save")], marks=pytest.mark.slow),
]


@pytest.mark.extended
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("variant", "faults"), CASES)
def test_a_run_ends_as_an_undisturbed_one_does_whatever_dies_and_whenever(tmp_path, variant, faults):
    recoveries = list(run_with_faults(tmp_path, faults, random.Random(0), variants=[variant]))
    assert [(recovery.fault, recovery.phase) for recovery in recoveries] == faults
