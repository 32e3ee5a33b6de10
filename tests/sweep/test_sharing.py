"""Which trials share stages, and why the others don't."""

from dataclasses import replace

import pytest

from raypipe.config import flatten, json_settings, load_config
from raypipe.sweep.sharing import group_trials
from raypipe.sweep.trials import Trial
from tests.harness import prepared_of


@pytest.fixture
def group(settings_for, rows):
    """From the changes of each trial to the names and kinds in each group, and the reasons of the other trials."""
    base = flatten(settings_for("llama", rows, lora={"r": 2}))
    workload = prepared_of(base).workload

    def make(**changes_by_name):
        trials = []
        for name, changes in changes_by_name.items():
            config = load_config(base | changes)
            trials.append(Trial(name, json_settings(config), config))
        groups, reasons = group_trials(trials, lambda trial: replace(workload, config=trial.config))
        return [group.kinds for group in groups], reasons

    return make


def test_trials_group_by_model_and_devices_and_those_of_equal_costs_have_one_plan(group):
    groups, reasons = group(
        plain={},
        costless={"optimizer.lr": 1, "seed": 3, "steps": 9, "lora": {"r": 2, "alpha": 1}},
        rank={"lora": {"r": 4}},
        batch={"batch": 4, "alg": "gpipe"},
        optimizer={"optimizer.name": "adamw"},
        quantized={"frozen_precision": "nf4"},
        also_quantized={"frozen_precision": "nf4", "seed": 1},
        wide={"stages": 3},
        full={"lora": False},
        stale={"alg": "stale"},
        timed={"step_timeout": 5},
    )
    assert groups == [
        {"plain": 0, "costless": 0, "rank": 1, "batch": 2, "optimizer": 3},
        {"quantized": 0, "also_quantized": 0},
    ]
    causes = {"wide": "in stages", "full": "with lora", "stale": "alg=stale is asynchronous", "timed": "step_timeout"}
    assert reasons.keys() == causes.keys() and all(cause in reasons[name] for name, cause in causes.items())
