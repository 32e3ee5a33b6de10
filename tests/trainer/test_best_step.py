"""`best` exports and keeps the best evaluated step, and `patience` stops the run, with or without a resume."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raypipe
from raypipe import Callback, ConfigError
from raypipe.checkpoint.manager import SourceCheckpoint
from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import load_config
from raypipe.report.trials import TrialSet
from raypipe.results.best_step import count_evaluations_since_best, find_best_step
from raypipe.results.tables import RunTables
from tests import reference, samples, zoo
from tests.harness import assert_same_weights, evaluate_run, export_run, job_of, run, snapshot, weights


@pytest.fixture
def overfitting(settings_for):
    """Settings whose evaluation loss falls and then rises, the best step, its weights, and the plain loop's losses."""
    rows = [{"input_ids": [5, 6, 7, 8, 9, 10, 11, 12]}] * 4
    eval_rows = [{"input_ids": [5, 6, 7, 9, 8, 12, 10, 6]}]
    optimizer = {"name": "adam", "lr": 0.05, "eps": 1e-4, "clip": None}
    settings = settings_for("llama", rows, eval_rows, optimizer, batch=4, steps=24, eval_every=2)
    settings["checkpoint"] = {"every": 5, "keep": 1}
    models = {step: reference.train(settings | {"steps": step}, rows).model for step in range(2, 25, 2)}
    losses = {step: reference.evaluation_loss(model, eval_rows) for step, model in models.items()}
    best = min(losses, key=losses.get)
    assert 2 < best < 16 and best % 5
    up_to_best = run(settings | {"steps": best, "out": f"{settings['out']}-short"})
    return settings, best, weights(up_to_best.path / "model"), losses


def saved_steps(result):
    return CheckpointStore.of_run(result.path).complete_steps()


class Interrupt(Callback):
    def __init__(self, step):
        self.step = step

    def on_evaluation(self, run, metrics):
        if run.step == self.step:
            raise KeyboardInterrupt


def test_the_best_step_is_exported_and_kept_through_a_resume(overfitting, tmp_path):
    settings, best, best_weights, losses = overfitting
    settings |= {"best": "eval_loss"}
    with pytest.raises(KeyboardInterrupt):
        run(settings, callbacks=[Interrupt(22)])
    result = run(settings)
    assert saved_steps(result) == [best, 24]
    assert_same_weights(result.path / "model", best_weights, tolerance=0)
    assert_same_weights(export_run(result.path, tmp_path / "again"), weights(result.path / "model"), tolerance=0)
    for metrics in (result.metrics, run(settings).metrics, raypipe.load_results(result.path).iloc[0]):
        assert (metrics["best_step"], metrics["eval_loss"]) == (best, pytest.approx(losses[best], rel=1e-4))
    assert list(evaluate_run(result.path).evals["step"]) == [best]
    assert TrialSet.load([result.path], ["alg"], [], None).score == "eval_loss"
    card = (result.path / "model/README.md").read_text()
    assert f"step {best}, which had the best `eval_loss`" in card and f"{result.metrics['eval_loss']:.5g}" in card


@pytest.mark.extended
def test_a_run_that_starts_from_anothers_checkpoint_takes_its_best_step_along(overfitting, tmp_path):
    settings, best, best_weights, _ = overfitting
    settings |= {"best": "eval_loss"}
    source = SourceCheckpoint(run(settings | {"steps": 20}).path, 20)
    result = run(settings | {"out": str(tmp_path / "clone")}, start_from=source)
    assert saved_steps(result) == [best, 24]
    assert_same_weights(result.path / "model", best_weights, tolerance=0)


def test_patience_counts_on_after_a_resume_and_can_be_raised(overfitting):
    settings, best, best_weights, _ = overfitting
    settings |= {"patience": 3, "checkpoint": {"every": 2}}
    with pytest.raises(KeyboardInterrupt):
        run(settings, callbacks=[Interrupt(best + 4)])
    result = run(settings)
    assert result.steps["step"].max() == best + 6
    assert_same_weights(result.path / "model", best_weights, tolerance=0)
    assert raypipe.load_results(result.path)["status"][0] == "done"

    before = snapshot(result.path)
    run(settings)
    assert snapshot(result.path) == before
    assert run(settings | {"patience": 4}).steps["step"].max() == best + 8


@pytest.mark.extended
def test_a_damaged_best_checkpoint_gives_way_to_the_next_best_with_a_warning(overfitting, capsys):
    settings, best, _, losses = overfitting
    settings |= {"best": "ppl", "checkpoint": {"every": 2, "keep": "all"}}
    folder = run(settings | {"steps": 20}).path
    (folder / f"checkpoints/step-{best}/stage-0.safetensors").write_bytes(b"")
    assert run(settings).metrics["best_step"] == sorted(losses, key=losses.get)[1]
    assert "the best `ppl` of the saved steps" in (folder / "model/README.md").read_text()
    assert f"Step {best} had the best ppl, but its checkpoint is missing or damaged" in capsys.readouterr().err


@pytest.mark.parametrize("alg", ["sync", "stale"])
@pytest.mark.extended
def test_the_untrained_model_may_be_the_best_on_the_named_set(settings_for, tmp_path, alg):
    known = [{"input_ids": [5, 30, 31]}]
    model = run(settings_for("llama", known, steps=20)).path / "model"
    rows = [{"input_ids": [5, 6, 7]}] * 4
    settings = settings_for(model, rows, alg=alg, batch=4, eval_at_start=True, best="other_eval_loss")
    other = zoo.write_rows(tmp_path / "other.jsonl", known)
    settings["data"]["eval"] = {"same": settings["data"]["train"], "other": other}
    result = run(settings)
    assert result.metrics["best_step"] == 0 and saved_steps(result) == [0, 4, 5]
    assert_same_weights(result.path / "model", weights(settings["model"]), tolerance=0)


def test_scores_on_other_data_play_no_part_and_a_dropped_best_keeps_its_checkpoint(overfitting, capsys):
    settings, best, _, _ = overfitting
    chosen = settings | {"best": "eval_loss"}
    with pytest.raises(KeyboardInterrupt):
        run(chosen, callbacks=[Interrupt(16)])
    easier = evaluate_run(settings["out"], [f"data.eval={settings['data']['train']}"], step=15)
    result = run(chosen)
    assert easier.metrics["eval_loss"] < result.metrics["eval_loss"] and result.metrics["best_step"] == best

    assert saved_steps(run(settings | {"steps": 26})) == [best, 26]
    assert f"It keeps the checkpoint of step {best}" in capsys.readouterr().err


@pytest.mark.extended
def test_best_that_is_added_on_a_resume_keeps_the_best_step_from_then_on(overfitting):
    settings, best, _, losses = overfitting
    run(settings | {"steps": best + 2})
    result = run(settings | {"best": "eval_loss"})
    assert result.metrics["best_step"] == min((step for step in losses if step > best), key=losses.get) < 24


def test_a_metric_that_the_run_lacks_is_refused_early_or_costs_no_step(settings_for, rows, tiny, tmp_path):
    for metric in ("acc", "loss", "eval-loss", "eval_ppl"):
        with pytest.raises(ConfigError, match="Choose from: eval_loss, ppl"):
            job_of(settings_for("llama", rows, rows, best=metric))
    with pytest.raises(ConfigError, match="patience is set, but there is nothing to evaluate on"):
        job_of(settings_for("llama", rows, patience=2))

    settings = samples.settings(tmp_path, tiny("classification"), "classification", eval_every=3)
    with pytest.raises(ConfigError, match="best=em is not among this run's metrics"):
        run(settings | {"best": "em"})
    assert CheckpointStore.of_run(Path(settings["out"])).complete_steps() == [3]
    result = run(settings | {"best": "acc"})
    assert json.loads((result.path / "run.json").read_text())["best_step"] == result.metrics["best_step"]


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, math.inf, math.nan]), max_size=8), st.sampled_from(["acc", "mse"]))
def test_the_best_is_the_first_of_equals_and_never_nan(values, metric):
    tables = RunTables(None, evals=[{"step": step, "set": "eval", metric: value} for step, value in enumerate(values)])
    best, waited = None, 0
    for step, value in enumerate(values):
        is_better = best is None or (value > values[best] if metric == "acc" else value < values[best])
        best, waited = (step, 0) if is_better and not math.isnan(value) else (best, waited + 1)
    config = load_config({"model": "m", "task": "t", "data": {"train": "a", "eval": "b"}, "best": metric})
    assert (find_best_step(tables, config, range(8)), count_evaluations_since_best(tables, config)) == (best, waited)
