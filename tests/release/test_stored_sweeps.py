"""Sweeps that a release wrote resume and report, and their trials evaluate and export."""

import json
import statistics

import pandas as pd
import pytest

import raypipe
from tests.commands import finish, start
from tests.harness import TOLERANCE, assert_same_weights, evaluate_run, snapshot
from tests.release import stored

pytestmark = pytest.mark.parametrize("release", stored.RELEASES)


def trials_of(sweep):
    return sorted(path.parent for path in sweep.glob("*/run.json"))


def test_a_finished_sweep_is_known_to_be_finished_and_is_left_alone(release, tmp_path):
    folder, settings = stored.restore(release, "sweeps/finished", tmp_path)
    files = snapshot(folder)
    results = raypipe.run_sweep(settings, quiet=True)
    assert sorted(results["trial"]) == [trial.name for trial in trials_of(folder)]
    assert list(results["status"]) == ["done"] * 4
    assert snapshot(folder) == files


@pytest.mark.extended
def test_a_killed_sweep_keeps_what_is_done_and_resumes_its_other_trials(release, tmp_path):
    folder, settings = stored.restore(release, "sweeps/unfinished", tmp_path)
    record = json.loads((folder / "sweep.json").read_text())
    (done,) = [trial for trial in trials_of(folder) if stored.record_of(trial)["finished"]]
    files = snapshot(done)
    times = {trial: stored.step_times(trial, stored.saved_step(trial)) for trial in trials_of(folder)}
    assert len(times) == 5

    finish(start("sweep", folder.with_suffix(".yaml")), seconds=220)
    results = raypipe.load_results(folder)
    assert list(results["status"]) == ["done"] * 6
    assert sorted(results["trial"]) == [trial.name for trial in trials_of(folder)]
    assert snapshot(done) == files
    for trial, seconds in times.items():
        assert stored.step_times(trial, len(seconds)) == seconds
    for trial in trials_of(folder):
        stored.assert_ended_as_if_undisturbed(release, trial, settings["steps"])
    assert len(raypipe.load_evals(folder)) == 6 * settings["steps"] // settings["eval_every"]
    assert json.loads((folder / "sweep.json").read_text())["contents"] == record["contents"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_every_trial_is_exported_and_evaluated(release, state, tmp_path):
    folder, _ = stored.restore(release, f"sweeps/{state}", tmp_path)
    assert len(trials_of(folder)) >= 4
    for trial in trials_of(folder):
        expected = stored.undisturbed(release, trial, stored.saved_step(trial))
        assert_same_weights(raypipe.export(trial, tmp_path / trial.name, quiet=True), expected.model.state_dict())
        loss = evaluate_run(trial).metrics["eval_loss"]
        assert loss == pytest.approx(stored.eval_loss_of(release, expected), rel=TOLERANCE)


@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_a_report_gives_the_mean_loss_of_the_trials_that_are_done(release, state, tmp_path):
    folder, settings = stored.restore(release, f"sweeps/{state}", tmp_path)
    losses = {}
    for trial in trials_of(folder):
        record = stored.record_of(trial)
        if record["finished"]:
            loss = stored.eval_loss_of(release, stored.undisturbed(release, trial, settings["steps"]))
            losses.setdefault(record["config"]["alg"], []).append(loss)
    page = raypipe.write_report(folder, by="alg", metrics="eval_loss", stats="mean", plots="none", quiet=True)
    summary = pd.read_csv(page.parent / "summary.csv", index_col="alg")
    means = {alg: statistics.mean(values) for alg, values in losses.items()}
    assert summary.iloc[:, -1].to_dict() == pytest.approx(means, rel=TOLERANCE)
