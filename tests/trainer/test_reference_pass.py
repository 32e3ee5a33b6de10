"""The reference's log-probabilities are computed once, shared by runs, and kept for a resume."""

import math
import shutil

import pytest

from raypipe.engine.stage import Stage
from raypipe.io.cache_contents import list_cache
from raypipe.trainer import reference_pass
from tests.harness import assert_matches, evaluate, evaluate_run, run
from tests.tasks.preference.cases import case, follow


@pytest.fixture
def computed(monkeypatch, tmp_path):
    """The training examples that go through the first stage for the reference. The cache starts empty."""
    monkeypatch.setenv("RAYPIPE_CACHE", str(tmp_path / "cache"))
    indices = []
    original = Stage.evaluate

    def record(stage, name, micro_batches=None):
        if name is None and stage.worker == 0:
            indices.extend(int(index) for micro_batch in micro_batches for index in micro_batch)
        return original(stage, name, micro_batches)

    monkeypatch.setattr(Stage, "evaluate", record)
    return indices


def test_each_row_is_computed_once_for_all_runs_of_a_model_and_only_if_it_is_used(settings_for, computed):
    run(case(settings_for, "dpo", steps=2)[0])
    assert sorted(computed) == list(range(20))
    run(case(settings_for, "dpo", batch=7, agg=2, steps=9, lora=True, seed=1, preference={"beta": 0.3})[0])
    assert sorted(computed) == list(range(31))
    assert {entry.path.suffix for entry in list_cache() if entry.path.parent.name == "reference"} == {
        ".parquet",
        ".checksum",
    }

    run(case(settings_for, "dpo", steps=1, precision="bf16")[0])
    run(case(settings_for, "dpo", "llama", steps=1)[0])
    assert len(computed) == 31 + 10 + 10


def test_a_resumed_run_needs_no_cache_and_survives_the_loss_of_both_copies(settings_for, computed, tmp_path):
    settings, rows = case(settings_for, "dpo", steps=6)
    folder = run(settings | {"steps": 4}).path
    shutil.rmtree(tmp_path / "cache/reference")
    run(settings | {"steps": 5})
    assert len(computed) == 31

    for path in (folder / "reference").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert_matches(run(settings), follow(settings, rows))
    assert len(computed) == 62


@pytest.mark.extended
def test_an_interrupted_pass_goes_on_from_its_last_save(settings_for, computed, monkeypatch):
    settings, rows = case(settings_for, "kto")
    monkeypatch.setattr(reference_pass, "_MICRO_BATCHES_PER_SAVE", 4)
    recording = Stage.evaluate

    def interrupt(stage, name, micro_batches=None):
        if len(computed) == 20 and stage.worker == 0:
            raise KeyboardInterrupt
        return recording(stage, name, micro_batches)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stage, "evaluate", interrupt)
        run(settings)
    assert_matches(run(settings), follow(settings, rows))
    assert sorted(computed) == list(range(31))


@pytest.mark.extended
def test_a_run_is_scored_against_its_start_and_a_lone_model_against_itself(settings_for, computed, tmp_path, capsys):
    settings, _ = case(settings_for, "dpo")
    result = run(settings)
    shutil.rmtree(tmp_path / "cache/reference")
    shutil.rmtree(result.path / "reference")
    assert evaluate_run(result.path).metrics["margin"] == pytest.approx(result.metrics["margin"], abs=1e-6)

    alone = evaluate(settings | {"model": result.path / "model", "out": tmp_path / "alone"})
    assert alone.metrics["eval_loss"] == pytest.approx(math.log(2))
    assert "is its own reference" in capsys.readouterr().err
