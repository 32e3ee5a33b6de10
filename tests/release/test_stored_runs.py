"""Run folders that a release wrote resume, evaluate, export and report."""

import pandas as pd
import pytest

import raypipe
from tests.harness import TOLERANCE, assert_same_weights, evaluate_run, run, snapshot
from tests.release import stored

KINDS = ["sync", "sync-lora", "async", "async-lora"]
pytestmark = pytest.mark.parametrize("release", stored.RELEASES)


@pytest.mark.parametrize("kind", KINDS)
def test_an_interrupted_run_goes_on_from_its_checkpoint_and_ends_as_if_undisturbed(release, kind, tmp_path):
    folder, settings = stored.restore(release, f"runs/unfinished-{kind}", tmp_path)
    before, saved = stored.record_of(folder), stored.saved_step(folder)
    times = stored.step_times(folder, saved)
    assert before["finished"] is None and 0 < saved < settings["steps"]
    run(settings)
    stored.assert_ended_as_if_undisturbed(release, folder, settings["steps"])
    assert stored.step_times(folder, saved) == times
    after = stored.record_of(folder)
    assert (after["contents"], after["sets"]) == (before["contents"], before["sets"]), "a fingerprint has changed"


def test_a_run_from_before_encodings_could_be_named_may_name_one_that_was_guessed(release, tmp_path):
    folder, settings = stored.restore(release, "runs/unfinished-sync", tmp_path)
    with pytest.raises(raypipe.ConfigError, match=r"another run: its data\.encoding"):
        run(settings | {"data.encoding": "cp1251"})
    run(settings | {"data.encoding": "cp1252"})
    stored.assert_ended_as_if_undisturbed(release, folder, settings["steps"])
    with pytest.raises(raypipe.ConfigError, match=r"another run: its data\.encoding"):
        run(settings)


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_run_is_left_alone_unless_it_is_made_longer(release, kind, tmp_path):
    folder, settings = stored.restore(release, f"runs/finished-{kind}", tmp_path)
    files, times = snapshot(folder), stored.step_times(folder, settings["steps"])
    for config in (settings, folder / "config.yaml"):
        assert list(raypipe.train(config, quiet=True).steps["seconds"]) == times
    assert snapshot(folder) == files
    longer = settings["steps"] + 4
    run(settings | {"steps": longer})
    stored.assert_ended_as_if_undisturbed(release, folder, longer)
    assert stored.step_times(folder, settings["steps"]) == times


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_the_latest_checkpoint_is_exported_and_evaluated(release, state, kind, tmp_path):
    folder, _ = stored.restore(release, f"runs/{state}-{kind}", tmp_path)
    saved = stored.saved_step(folder)
    expected = stored.undisturbed(release, folder, saved)
    assert_same_weights(raypipe.export(folder, tmp_path / "exported", quiet=True), expected.model.state_dict())
    evals = evaluate_run(folder).evals
    assert (list(evals["step"]), list(evals["set"])) == ([saved], ["eval"])
    assert evals["eval_loss"][0] == pytest.approx(stored.eval_loss_of(release, expected), rel=TOLERANCE)


def test_a_report_has_the_scores_of_finished_runs_and_lists_the_unfinished(release, tmp_path):
    losses = {}
    for kind in KINDS:
        stored.restore(release, f"runs/unfinished-{kind}", tmp_path)
        folder, settings = stored.restore(release, f"runs/finished-{kind}", tmp_path)
        losses[folder.name] = stored.eval_loss_of(release, stored.undisturbed(release, folder, settings["steps"]))
    results = raypipe.load_results(tmp_path / "runs").set_index("trial")
    assert results.query("status == 'done'")["eval_loss"].to_dict() == pytest.approx(losses, rel=TOLERANCE)
    page = raypipe.write_report(tmp_path / "runs", plots="none", quiet=True)
    statuses = pd.read_csv(page.parent / "trials.csv", index_col="trial")["status"].to_dict()
    assert statuses == dict.fromkeys(losses, "done") | {f"un{name}": "stopped" for name in losses}
