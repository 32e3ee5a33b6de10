"""What earlier releases stored must open. `tests/fixtures/format-1` was written in /tmp/format-1, and never changes."""

import shutil
from pathlib import Path

import pytest
import yaml

import raypipe
from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, evaluate_run, run, weights


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "stored")
    for path in (each for each in folder.rglob("*") if each.suffix in (".json", ".yaml")):
        path.write_text(path.read_text().replace("/tmp/format-1", str(folder)))
    return folder


def test_a_stored_run_is_exported_scored_and_resumed(stored, tmp_path):
    (folder,) = stored.glob("sweep/seed0-*")
    assert_same_weights(raypipe.export(folder, tmp_path / "model", quiet=True), weights(folder / "model"), tolerance=0)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    finished = raypipe.train(config, quiet=True)
    assert evaluate_run(folder).metrics["ppl"] == pytest.approx(finished.metrics["ppl"], rel=1e-5)
    resumed = run(config | {"steps": 4})
    assert list(resumed.steps["seconds"][:2]) == list(finished.steps["seconds"])
    assert_matches(
        resumed, reference.train(yaml.safe_load((stored / "sweep.yaml").read_text()) | {"steps": 4}, zoo.ragged_rows(9))
    )


def test_a_stored_sweep_is_read_reported_and_known_to_be_finished(stored):
    results = raypipe.load_results(stored / "sweep")
    assert list(results["status"]) == ["done"] and results["ppl"].notna().all()
    assert len(raypipe.load_evals(stored / "sweep")) == 1
    assert raypipe.write_report(stored / "sweep", plots="none", quiet=True).exists()
