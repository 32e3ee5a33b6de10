"""Running out of memory leads to leaner plans, which give the same result."""

import json
from contextlib import nullcontext

import pytest

import raypipe
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.errors import StageMemoryError
from tests.harness import assert_same_weights, run, run_with_restarts, weights

LAYOUT = {"cuts": ["transformer.h.3"], "checkpoint": {"every": 2}}


def short_of_memory(attempts_that_fail, plans, stage=0):
    """Return a function for `run_with_restarts`, in whose first attempts one stage is full at step 3."""

    class SmallPipeline(LocalPipeline):
        def load(self, job, plan, out):
            super().load(job, plan, out)
            plans.append(plan)
            get_batches = self.stages[stage].loader.training_batches

            def fail_at_step_3(steps):
                if 3 in steps and len(plans) <= attempts_that_fail:
                    raise StageMemoryError(f"Stage {stage} ran out of GPU memory.", stage)
                return get_batches(steps)

            object.__setattr__(self.stages[stage].loader, "training_batches", fail_at_step_3)

    return lambda config, devices, notify: nullcontext(SmallPipeline(devices.device))


def assert_as_if_undisturbed(result, settings, tolerance):
    undisturbed = run(settings | {"out": f"{result.path}-undisturbed"})
    assert_same_weights(result.path / "model", weights(undisturbed.path / "model"), tolerance)


@pytest.mark.extended
def test_each_restart_needs_less_memory_on_the_full_stage(settings_for, rows, capsys):
    settings = settings_for("gpt2-dropout", rows, schedule="gpipe", **LAYOUT)
    plans = []
    result = run_with_restarts(settings, short_of_memory(3, plans))
    memory = [plan.forecast[0].memory for plan in plans]
    assert memory == sorted(set(memory), reverse=True)
    stderr = capsys.readouterr().err
    assert "(1 of 3) with recompute=[0], which needs less memory" in stderr
    assert "(2 of 3) with recompute=true schedule=1f1b, which" in stderr
    assert "(3 of 3) with recompute=nested, which" in stderr
    assert json.loads((result.path / "plan.json").read_text())["cuts"] == plans[-1].cuts
    assert_as_if_undisturbed(result, settings, 1e-6)


@pytest.mark.extended
def test_a_stage_with_one_micro_batch_in_flight_saves_memory_by_recomputing(settings_for, rows):
    plans = []
    run_with_restarts(settings_for("gpt2", rows, alg="1f1b", **LAYOUT), short_of_memory(1, plans, stage=1))
    assert plans[1].recompute_setting == [1]


@pytest.mark.extended
@pytest.mark.parametrize("alg", ["pipedream", "aggmsnag_ws_ga"])
def test_an_asynchronous_run_keeps_its_cuts_and_its_bits(settings_for, rows, alg):
    plans = []
    settings = settings_for("llama-dropout", rows, alg=alg, **LAYOUT | {"cuts": ["model.layers.2"]})
    result = run_with_restarts(settings, short_of_memory(1, plans))
    assert [(plan.cuts, plan.recomputed) for plan in plans] == [(["model.layers.2"], []), (["model.layers.2"], [0])]
    assert_as_if_undisturbed(result, settings, tolerance=0)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("retries", "message"),
    [
        (9, "That has happened twice in a row. Resume out=.* with more stages"),
        (0, "It has had its 0 retries. Resume out=.* with recompute=true, or with more stages"),
    ],
)
def test_the_run_ends_when_no_leaner_plan_or_no_retry_is_left(settings_for, rows, retries, message):
    plans = []
    with pytest.raises(raypipe.RunError, match=message):
        run_with_restarts(settings_for("gpt2", rows, retries=retries, **LAYOUT), short_of_memory(99, plans))
    assert len(plans) == len({(plan.segments, plan.schedule) for plan in plans}) <= max(retries, 1)
