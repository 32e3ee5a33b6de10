"""Plans for the asynchronous algorithms."""

import re
from itertools import pairwise

import pytest
import yaml

from raypipe import ConfigError
from tests import zoo
from tests.harness import run
from tests.planner.test_choose import plan_of, plan_with
from tests.unflushed import assert_follows_replay, case


@pytest.mark.sampled(3)
@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("model", ["gpt2", "t5"])
@pytest.mark.parametrize("alg", ["stale", "2bw"])
def test_the_planner_keeps_tied_weights_together(settings_for, alg, model, stages):
    plan = plan_of(case(settings_for, alg, model, stages, cuts=None, placement=None)[0] | {"agg": stages})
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
def test_cuts_that_part_a_tie_are_refused_with_a_layout_that_works(settings_for, rows, cuts):
    settings = settings_for("gpt2", rows, alg="stale", cuts=cuts)
    with pytest.raises(ConfigError, match=r"tied weight transformer\.wte\.weight") as caught:
        plan_of(settings)
    fix = {key: yaml.safe_load(value) for key, value in re.findall(r"(\w+)=(\[.*?\])", str(caught.value))}
    assert "placement" in fix
    assert plan_of(settings | fix).ties == ()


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
        plan_of(settings_for("llama", rows, **changes))


def test_the_forecast_counts_copies_and_repeated_passes(settings_for, rows):
    def plan(alg):
        cuts = [f"model.layers.{index}" for index in (1, 2, 3)]
        short = zoo.ragged_rows(4, shortest=2, longest=2)
        return plan_with(settings_for("llama", short, alg=alg, stages=4, cuts=cuts, batch=1, agg=1), {"layers": 1.0})

    stale, stashed, predicted = map(plan, ("stale", "pipedream", "msnag"))
    size = 4 * stale.forecast[0].parameters
    assert stashed.forecast[0].memory - stale.forecast[0].memory >= 3 * size
    assert predicted.forecast[0].memory - stale.forecast[0].memory >= size
    assert (stale.step_seconds, stashed.step_seconds) == pytest.approx((4, 3), rel=0.01)
    assert max(stage.idle for stage in stashed.forecast) < 0.01
