"""A short form of `python -m tests.chaos`."""

import random

import pytest

from tests.chaos import chaos


@pytest.mark.timeout(600)
def test_runs_end_as_undisturbed_ones_do_whatever_dies_and_whenever(tmp_path):
    faults = [
        ("driver killed", "save"),
        ("stage frozen", "evaluation"),
        ("node removed", "step"),
        ("stage killed", "save"),
    ]
    done = list(chaos(tmp_path, faults, random.Random(0), algs=("sync", "aggmsnag"), per_run=2))
    assert [(each.kind, each.moment) for each in done] == faults
    assert {each.alg for each in done} == {"sync", "aggmsnag"}
