"""Plans for the asynchronous algorithms."""

import re
from itertools import pairwise

import pytest
import yaml

from raypipe import ConfigError
from tests import zoo
from tests.async_cases import assert_follows_replay, case
from tests.harness import run
from tests.planner.test_choose import plan_measured, plan_with_timings


@pytest.mark.sampled(3)
@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("model", ["gpt2", "t5"])
@pytest.mark.parametrize("alg", ["stale", "2bw"])
def test_the_planner_keeps_tied_weights_together(settings_for, alg, model, stages):
    settings, _ = case(settings_for, alg, model, stages, cuts=None, placement=None)
    plan = plan_measured(settings | {"agg": stages})
    assert (plan.stages, plan.ties, plan.schedule) == (stages, (), "async")
    assert alg != "2bw" or len(plan.segments) <= stages + 1
    assert all(before != after for before, after in pairwise(plan.placement))


def test_the_saved_config_holds_the_plan_that_ran(settings_for):
    settings, rows = case(settings_for, "stale_ws", "llama", 3, cuts=None, placement=None)
    result = run(settings)
    saved = yaml.safe_load((result.path / "config.yaml").read_text())
    assert_follows_replay(result, settings | {"cuts": saved["cuts"]}, rows)
    assert list(run(saved | {"out": f"{result.path}-again"}).steps["loss"]) == list(result.steps["loss"])


@pytest.mark.parametrize("cuts", [["transformer.h.2"], ["transformer.h.1", "transformer.h.2", "transformer.h.3"]])
def test_cuts_that_separate_tied_weights_are_refused_with_a_layout_that_works(settings_for, rows, cuts):
    settings = settings_for("gpt2", rows, alg="stale", cuts=cuts)
    with pytest.raises(ConfigError, match=r"tied weight transformer\.wte\.weight") as caught:
        plan_measured(settings)
    fix = {key: yaml.safe_load(value) for key, value in re.findall(r"(\w+)=(\[.*?\])", str(caught.value))}
    assert "placement" in fix
    assert plan_measured(settings | fix).ties == ()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alg": "2bw", "stages": 4, "agg": 2}, "needs agg=3 or more"),
        ({"alg": "stale", "precision": "fp16"}, "Use precision=bf16"),
        ({"alg": "2bw_ga"}, "Did you mean"),
    ],
)
def test_a_combination_with_no_definition_is_refused(settings_for, rows, changes, message):
    with pytest.raises(ConfigError, match=message):
        plan_measured(settings_for("llama", rows, **changes))


def test_the_forecast_counts_copies_and_repeated_passes(settings_for, rows):
    def plan(alg):
        cuts = [f"model.layers.{index}" for index in (1, 2, 3)]
        short_rows = zoo.ragged_rows(4, shortest=2, longest=2)
        settings = settings_for("llama", short_rows, alg=alg, stages=4, cuts=cuts, batch=1, agg=1)
        return plan_with_timings(settings, {"layers": 1.0})

    stale = plan("stale")
    stashed = plan("pipedream")
    predicted = plan("msnag")
    # By the table in docs/asynchronous.md, a segment of depth 3 stashes three copies, and a prediction takes one.
    copy_bytes = 4 * stale.forecast[0].parameters
    assert stashed.forecast[0].memory - stale.forecast[0].memory >= 3 * copy_bytes
    assert predicted.forecast[0].memory - stale.forecast[0].memory >= copy_bytes
    # Each stage has one block, whose F, B and W take a second each. Without a stash, F runs twice.
    assert (stale.step_seconds, stashed.step_seconds) == pytest.approx((4, 3), rel=0.01)
    assert max(stage.idle for stage in stashed.forecast) < 0.01
