"""A short form of `python -m tests.chaos`."""

import random

import pytest

from tests.chaos import chaos

SYNCHRONOUS = "sync", [("driver killed", "save"), ("node removed", "step")]
ASYNCHRONOUS = "aggmsnag", [("stage frozen", "evaluation"), ("stage killed", "save")]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("alg", "faults"), [SYNCHRONOUS, pytest.param(*ASYNCHRONOUS, marks=pytest.mark.slow)])
def test_a_run_ends_as_an_undisturbed_one_does_whatever_dies_and_whenever(tmp_path, alg, faults):
    done = list(chaos(tmp_path, faults, random.Random(0), algs=[alg]))
    assert [(each.kind, each.moment) for each in done] == faults
