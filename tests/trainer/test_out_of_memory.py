"""Running out of memory leads to leaner plans, which give the same result."""

import json
from contextlib import nullcontext

import pytest

import raypipe
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.errors import StageMemoryError
from tests.harness import assert_same_weights, run, run_with_restarts, weights

LAYOUT = {"cuts": ["transformer.h.1", "transformer.h.3"], "placement": [0, 1, 0], "checkpoint": {"every": 2}}


def short_of_memory(fits, plans):
    """Return a function for `run_with_restarts`, whose stage 0 is full at step 3 unless `fits(plan)`."""

    class SmallPipeline(LocalPipeline):
        def load(self, job, plan, out):
            super().load(job, plan, out)
            plans.append((plan.schedule, plan.recomputed))
            train = self.stages[0].loader.training_batches

            def fail_at_step_3(steps):
                if 3 in steps and not fits(plan):
                    raise StageMemoryError("Stage 0 ran out of GPU memory.", worker=0)
                return train(steps)

            object.__setattr__(self.stages[0].loader, "training_batches", fail_at_step_3)

    return lambda config, devices, notify: nullcontext(SmallPipeline())


def test_the_full_stage_recomputes_and_then_all_do_under_a_leaner_schedule(settings_for, rows, capsys):
    settings = settings_for("gpt2-dropout", rows, schedule="zero_bubble", **LAYOUT)
    plans = []
    result = run_with_restarts(settings, short_of_memory(lambda plan: plan.schedule == "1f1b", plans))
    assert plans == [("zero_bubble", []), ("zero_bubble", [0, 2]), ("1f1b", [0, 1, 2])]
    stderr = capsys.readouterr().err
    assert "(1 of 3) with recompute=[0,2], which needs less memory" in stderr
    assert "(2 of 3) with recompute=true schedule=1f1b, which" in stderr
    assert json.loads((result.path / "plan.json").read_text())["schedule"] == "1f1b"

    undisturbed = run(settings_for("gpt2-dropout", rows, schedule="zero_bubble", **LAYOUT))
    assert_same_weights(result.path / "model", weights(undisturbed.path / "model"), tolerance=0)


@pytest.mark.extended
@pytest.mark.parametrize("alg", ["gpipe", "pipedream", "aggmsnag_ws_ga"])
def test_a_named_alg_is_kept_and_its_result_too(settings_for, rows, alg):
    plans = []
    settings = settings_for("gpt2-dropout", rows, alg=alg, **LAYOUT)
    result = run_with_restarts(settings, short_of_memory(lambda plan: len(plan.recomputed) == 3, plans))
    assert len({schedule for schedule, _ in plans}) == 1
    assert [recomputed for _, recomputed in plans] == [[], [0, 2], [0, 1, 2]]
    undisturbed = run(settings_for("gpt2-dropout", rows, alg=alg, **LAYOUT))
    # Under gpipe, a last segment that recomputes adds the terms of the tied head's gradient in another order.
    tolerance = 1e-7 if alg == "gpipe" else 0
    assert_same_weights(result.path / "model", weights(undisturbed.path / "model"), tolerance)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("retries", "attempts", "message"),
    [
        (9, 3, "That has happened twice in a row. Resume out=.* with more stages"),
        (0, 1, "It has had its 0 retries. Resume out=.* with recompute=true or more stages"),
    ],
)
def test_the_run_ends_when_no_leaner_plan_or_no_retry_is_left(settings_for, rows, retries, attempts, message):
    plans = []
    with pytest.raises(raypipe.RunError, match=message):
        run_with_restarts(
            settings_for("gpt2", rows, retries=retries, **LAYOUT), short_of_memory(lambda _: False, plans)
        )
    assert len(plans) == attempts
