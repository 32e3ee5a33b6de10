"""Plans are balanced, repeat, and fit."""

import json

import pytest

from raypipe import ConfigError
from raypipe.engine.pipeline import LocalPipeline
from raypipe.planner import choose
from raypipe.planner.costs import Costs, UnitCost
from tests import zoo
from tests.harness import job_of, run


def plan_of(settings):
    return choose.choose_plan(job_of({"device": "cpu", "transport": "gloo", "stages": 2} | settings), LocalPipeline())


@pytest.fixture
def known_costs(monkeypatch):
    """Seconds by module name, in the place of timings, which are too noisy on a tiny model to test against."""

    def use(seconds):
        def costs(job, *_):
            times = [next((each for key, each in seconds.items() if key in unit.name), 0.0) for unit in job.graph.units]
            return Costs(40, [UnitCost(time, 2 * time, 10_000, 0, [1000]) for time in times], 0.0)

        monkeypatch.setattr(choose, "_costs", costs)

    return use


def test_cuts_follow_cost_and_not_the_layer_count(settings_for, rows, known_costs):
    known_costs({"layers.0": 3.0, "layers": 1.0})
    plan = plan_of(settings_for("llama", rows, alg="1f1b", agg=10))
    assert plan.cuts[0] == "model.layers.1"
    assert max(stage.idle for stage in plan.forecast) < 0.1


def test_a_heavy_tied_head_stays_with_the_embedding(settings_for, rows, known_costs, monkeypatch):
    known_costs({"lm_head": 4.0, ".h.": 1.0})
    monkeypatch.setitem(choose._BYTES_PER_SECOND, "gloo", 1e4)  # two seconds for the embedding's gradient
    plan = plan_of(settings_for("gpt2", rows))
    assert (plan.placement, plan.ties) == ([0, 1, 0], ())


def test_the_same_command_gets_the_same_plan_without_measuring_again(settings_for, rows, monkeypatch):
    first = plan_of(settings_for("gpt2", rows, stages=3))
    monkeypatch.setattr(choose, "measure", None)
    assert plan_of(settings_for("gpt2", rows, stages=3, seed=1)) == first


def test_agg_grows_until_the_plan_fits_and_a_plan_that_cannot_is_refused(settings_for):
    rows = zoo.ragged_rows(32, shortest=200, longest=200)
    settings = settings_for("llama", rows, batch=32, agg=None)
    roomy = plan_of(settings)
    tight = plan_of(settings | {"memory": max(stage.memory for stage in roomy.forecast) // 2})
    assert roomy.agg < tight.agg
    with pytest.raises(ConfigError, match=r"which is [\d.]+ .iB more than its 10.0 KiB of memory. To fit, use more"):
        plan_of(settings | {"memory": "10KiB"})


def test_the_run_folder_holds_the_plan(settings_for, rows):
    result = run(settings_for("gpt2", rows, cuts=["transformer.h.1", "transformer.h.3"], steps=1, alg="gpipe"))
    plan = json.loads((result.path / "plan.json").read_text())
    assert (plan["format"], plan["placement"], plan["schedule"]) == (1, [0, 1, 0], "gpipe")
    assert all(stage["memory"] > 0 and 0 <= stage["idle"] < 1 for stage in plan["forecast"])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"stages": 9}, "Set stages to 8 or less"),
        ({"cuts": ["transformer.h.22"]}, r"Did you mean transformer\.h\.2\?"),
        ({"cuts": ["transformer.h.2", "transformer.h.1"]}, "in running order"),
        ({"cuts": ["transformer.wte"]}, "the first segment would be empty"),
        ({"cuts": ["transformer.h.1"], "stages": 3}, "Give at least 2 cuts"),
        ({"cuts": ["transformer.h.1"], "placement": [0, 1, 0]}, "Give one stage for each"),
        ({"cuts": ["transformer.h.1"], "placement": [0, 0]}, "should use each stage"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_fix(settings_for, rows, layout, message):
    with pytest.raises(ConfigError, match=message):
        plan_of(settings_for("gpt2", rows, **layout))
