"""Callbacks see a run's steps, evaluations, saves and end, and can stop it without losing anything."""

from pathlib import Path

import pytest

import raypipe
from raypipe import Callback, ConfigError
from raypipe.checkpoint.manager import CheckpointManager
from raypipe.errors import StageLostError
from tests import reference
from tests.harness import assert_matches, assert_same_weights, run, weights


class Recorder(Callback):
    def __init__(self, stop_at=None):
        self.calls = []
        self.stop_at = stop_at

    def on_start(self, run):
        self.calls.append(("start", run.step, run.steps))

    def on_step(self, run, metrics):
        self.calls.append(("step", run.step, metrics["loss"]))
        if run.step == self.stop_at:
            run.stop()

    def on_evaluation(self, run, metrics):
        self.calls.append(("evaluation", metrics["step"], metrics["eval_loss"]))

    def on_save(self, run, checkpoint):
        self.calls.append(("save", checkpoint.name, (checkpoint / "manifest.json").is_file()))

    def on_end(self, run, result):
        self.calls.append(("end", run.step, (result.path / "model/config.json").is_file()))

    def list(self, kind):
        return [call[1:] for call in self.calls if call[0] == kind]


def test_a_stopped_run_exports_its_step_and_resumes_to_the_same_result(settings_for, rows):
    settings = settings_for("llama", rows, rows, eval_every=2, checkpoint={"every": 2})
    first = Recorder(stop_at=3)
    stopped = run(settings, callbacks=[first])
    assert_matches(stopped, reference.train(settings | {"steps": 3}, rows))
    assert (first.calls[0], first.calls[-1]) == (("start", 0, 5), ("end", 3, True))
    assert first.list("step") == list(enumerate(stopped.steps["loss"], start=1))
    assert first.list("evaluation") == list(zip([2, 3], stopped.evals["eval_loss"], strict=True))
    assert first.list("save") == [("step-2", True), ("step-3", True)]
    assert raypipe.load_results(stopped.path)["status"][0] == "stopped"

    second = Recorder()
    assert_matches(run(settings, callbacks=[second]), reference.train(settings, rows))
    assert second.calls[0] == ("start", 3, 5) and [step for step, _ in second.list("step")] == [4, 5]


def test_an_asynchronous_run_is_unchanged_by_a_callback_and_stops_when_it_next_drains(settings_for, rows):
    changes = {"alg": "stale", "cuts": ["model.layers.2"], "checkpoint": {"every": 4}}
    result = run(settings_for("llama", rows, steps=9, **changes), callbacks=[Recorder(stop_at=2)])
    expected = run(settings_for("llama", rows, steps=4, **changes))
    assert_same_weights(result.path / "model", weights(expected.path / "model"), tolerance=0)


def test_a_stage_that_is_lost_after_the_stop_does_not_end_the_run_any_earlier(settings_for, rows, monkeypatch):
    save = CheckpointManager.save

    def lose_stage_once(*arguments, **options):
        monkeypatch.setattr(CheckpointManager, "save", save)
        raise StageLostError("Stage 1 died.")

    monkeypatch.setattr(CheckpointManager, "save", lose_stage_once)
    settings = settings_for("llama", rows)
    assert_matches(run(settings, callbacks=[Recorder(stop_at=3)]), reference.train(settings | {"steps": 3}, rows))


def test_an_error_in_a_callback_is_raised_after_the_step_is_saved(settings_for, rows):
    class Faulty(Callback):
        def on_step(self, run, metrics):
            if run.step == 2:
                raise ZeroDivisionError("mine")

    settings = settings_for("llama", rows)
    with pytest.raises(ZeroDivisionError, match="mine"):
        run(settings, callbacks=[Faulty()])
    assert Path(settings["out"], "checkpoints/step-2/manifest.json").is_file()
    assert_matches(run(settings), reference.train(settings, rows))


def test_what_is_no_callback_is_refused_at_once(settings_for, rows):
    class Misspelt(Callback):
        def on_step_end(self, run, metrics):
            run.stop()

    cases = [
        ([Callback], "Pass an instance"),
        (Callback(), "should be a list"),
        ([Misspelt()], "on_step_end would never"),
    ]
    for callbacks, message in cases:
        with pytest.raises(ConfigError, match=message):
            raypipe.train(settings_for("llama", rows), callbacks=callbacks)
