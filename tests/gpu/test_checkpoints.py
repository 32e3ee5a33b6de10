"""A run on a GPU resumes from its checkpoints."""

import pytest

from tests import reference
from tests.gpu.settings import ADAMW, CUDA, TWO_SEGMENT_CUTS
from tests.harness import assert_matches, assert_same_weights, run, weights

pytestmark = pytest.mark.gpu


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(settings_for, rows):
    unbroken = run(settings_for("gpt2-dropout", rows, optimizer=ADAMW, cuts=TWO_SEGMENT_CUTS, **CUDA))
    settings = settings_for("gpt2-dropout", rows, optimizer=ADAMW, cuts=TWO_SEGMENT_CUTS, **CUDA)
    run(settings | {"steps": 2})
    assert_same_weights(run(settings).path / "model", weights(unbroken.path / "model"), tolerance=0)


def test_a_resumed_run_gives_the_plain_loop(settings_for, rows):
    settings = settings_for("gpt2", rows, optimizer=ADAMW, cuts=TWO_SEGMENT_CUTS, **CUDA)
    first_part = run(settings | {"steps": 2})
    result = run(settings)
    assert_matches(result, reference.train(settings, rows, "cuda"))
    assert list(result.steps["seconds"][:2]) == list(first_part.steps["seconds"]), "it started again"
