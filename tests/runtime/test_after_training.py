"""Preference training, callbacks, predictions and trackers on real actors."""

from pathlib import Path

import pytest
import torch

import raypipe
from tests.harness import assert_matches
from tests.tasks.preference.cases import case, follow
from tests.trackers.test_trackers import list_mlflow_runs, read_wandb, stores  # noqa: F401
from tests.trainer.test_callbacks import Recorder


@pytest.mark.extended
def test_on_real_actors_a_callback_stops_dpo_at_its_step_and_the_run_predicts(cluster, settings_for, tmp_path):
    settings, pairs = case(settings_for, "dpo", device="cpu", stages=2, cpus_per_stage=0.5)
    result = raypipe.train(settings, callbacks=[Recorder(stop_at=3)], quiet=True)
    expected = follow(settings | {"steps": 3}, pairs)
    assert_matches(result, expected)
    overrides = ["generate.max_new_tokens=4", f"out={tmp_path / 'predictions'}"]
    lines = raypipe.predict(result.path, overrides, data=pairs[:5], quiet=True)
    prompts = [torch.tensor([pair["prompt_ids"]]) for pair in pairs[:5]]
    tokens = [expected.model.generate(ids, max_new_tokens=4)[0, ids.shape[1] :].tolist() for ids in prompts]
    assert [line["tokens"] for line in lines] == tokens


@pytest.mark.slow
def test_a_sweep_is_a_group(cluster, settings_for, rows, stores, tmp_path):  # noqa: F811
    changes = {"sweep": {"seed": [0, 1]}, "device": "cpu", "stages": 1, "report_to": ["wandb", "mlflow"], "best": "ppl"}
    settings = settings_for("llama", rows, rows, **changes)
    results = raypipe.run_sweep(settings, quiet=True)
    assert results["best_step"].notna().all()
    sweep_name = Path(settings["out"]).name
    tracked = {each.info.run_name: each for each in list_mlflow_runs(stores)}
    parent = tracked.pop(sweep_name)
    assert tracked.keys() == set(results["trial"])
    assert {each.data.tags["mlflow.parentRunId"] for each in tracked.values()} == {parent.info.run_id}
    offline = {(record.display_name, record.run_group, len(history)) for record, history in read_wandb(tmp_path)}
    assert offline == {(trial, sweep_name, 5) for trial in results["trial"]}
