"""Plans are balanced, repeat, and fit."""

import json

import pytest

from raypipe import ConfigError
from raypipe.engine.devices import LinkSpeed
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.planner import hardware
from raypipe.planner.choose import choose_plan
from raypipe.planner.costs import DeviceTimings
from raypipe.schedules.plan import PassCosts
from tests import zoo
from tests.harness import LOCAL, job_of, run


def plan_measured(settings):
    """Return the plan for stages in this process, which are really measured."""
    job = job_of(LOCAL | settings)
    return choose_plan(job, hardware.MeasuredHardware(job, LocalPipeline()))


def plan_with_timings(settings, seconds_by_name, bytes_per_second=1e12):
    """Return the plan for given timings, since real ones on a tiny model are too noisy to test against.

    Each pass of a unit takes the seconds of the first key in `seconds_by_name` that is part of the unit's name.
    """
    job = job_of(LOCAL | settings)
    unit_costs = []
    for unit in job.graph.units:
        seconds = next((seconds for name, seconds in seconds_by_name.items() if name in unit.name), 0.0)
        unit_costs.append(PassCosts(seconds, seconds, seconds))
    devices = hardware.MeasuredHardware(job, LocalPipeline())
    devices.time_units = lambda shape: [DeviceTimings(unit_costs, update_seconds=0.0)] * job.config.stages
    devices.link_speed = lambda first, second: LinkSpeed(0.0, bytes_per_second)
    return choose_plan(job, devices)


def peak_memory(plan):
    return max(stage.memory for stage in plan.forecast)


@pytest.fixture
def even_rows():
    """Rows of one length, which make the equal micro-batches that the published figures are for."""
    return zoo.ragged_rows(40, shortest=8, longest=8)


def test_cuts_follow_cost_and_not_the_layer_count(settings_for, even_rows):
    plan = plan_with_timings(
        settings_for("llama", even_rows, alg="1f1b", agg=10, segments=2), {"layers.0": 3.0, "layers": 1.0}
    )
    assert plan.cuts == ["model.layers.1"]
    # 1F1B on S equal stages idles for (S - 1) / (agg + S - 1) of a step (Narayanan et al. 2021).
    assert max(stage.idle for stage in plan.forecast) == pytest.approx(1 / 11, abs=1e-3)


def test_mixed_pipe_balances_what_no_single_cut_can(settings_for, even_rows):
    settings = settings_for("llama", even_rows, agg=10)
    seconds = {"layers.1": 3.0, "layers": 1.0}
    mixed = plan_with_timings(settings, seconds)
    contiguous = plan_with_timings(settings | {"segments": 2}, seconds)
    assert len(mixed.segments) > 2
    assert mixed.step_seconds < 0.85 * contiguous.step_seconds


def test_over_a_slow_link_tied_weights_stay_together(settings_for, rows):
    plan = plan_with_timings(settings_for("gpt2", rows), {"lm_head": 4.0, ".h.": 1.0}, bytes_per_second=2e3)
    assert plan.placement[0] == plan.placement[-1]
    assert plan.ties == ()


def test_the_forecast_counts_the_wait_for_a_long_row(settings_for):
    rows = zoo.ragged_rows(1, shortest=40, longest=40) + zoo.ragged_rows(3, shortest=8, longest=8)
    settings = settings_for("llama", rows, alg="gpipe", batch=4, agg=4, cuts=["model.layers.2"])
    # A stage takes 2 s forward and 4 s back for 16 tokens. Each stage has 64 to do, and waits for 40 in either pass.
    assert plan_with_timings(settings, {"layers": 1.0}).step_seconds == pytest.approx(6 * (64 + 40) / 16, rel=1e-3)


def test_sync_takes_the_fastest_schedule(settings_for, even_rows):
    settings = settings_for("llama", even_rows, batch=8)
    seconds = {"layers": 1.0}
    times = {
        alg: plan_with_timings(settings | {"alg": alg}, seconds).step_seconds
        for alg in ("seq", "1f1b", "interleaved", "zero_bubble")
    }
    assert times["seq"] > max(times["1f1b"], times["interleaved"])
    assert times["zero_bubble"] < min(times["1f1b"], times["interleaved"])
    assert plan_with_timings(settings, seconds).step_seconds == times["zero_bubble"]


def test_the_same_command_gets_the_same_plan_without_measuring_again(settings_for, rows, monkeypatch):
    first = plan_measured(settings_for("gpt2", rows, stages=3))
    monkeypatch.setattr(hardware, "measure_timings", pytest.fail)
    assert plan_measured(settings_for("gpt2", rows, stages=3, seed=1)) == first


@pytest.fixture
def long_rows(settings_for, monkeypatch):
    """Settings under which activations take most of the memory. The process itself counts for nothing."""
    monkeypatch.setattr(hardware, "_measure_baseline", lambda device: 0)
    monkeypatch.setattr(hardware, "cached_json", lambda key, measure: json.loads(json.dumps(measure())))
    return settings_for("llama", zoo.ragged_rows(32, shortest=200, longest=200), batch=32, alg="1f1b")


def test_agg_grows_until_the_plan_fits(long_rows):
    seconds = {"layers": 1.0, "lm_head": 0.5}
    roomy = plan_with_timings(long_rows | {"agg": None}, seconds)
    cap = peak_memory(plan_with_timings(long_rows | {"agg": 4, "segments": 2}, seconds)) * 3 // 4
    tight = plan_with_timings(long_rows | {"agg": None, "memory": cap}, seconds)
    assert (roomy.agg, roomy.recomputed) == (4, [])  # the default for two stages, as docs/planning.md gives it
    assert tight.agg > 4
    assert peak_memory(tight) <= cap


@pytest.mark.sampled(3)
@pytest.mark.parametrize("share", [0.5, 0.7, 0.9])
def test_when_memory_is_short_the_free_choice_is_no_slower_than_contiguous_stages(long_rows, share):
    settings = long_rows | {"alg": "sync", "agg": 8, "stages": 3}
    seconds = {"layers": 1.0, "lm_head": 0.5}
    cap = int(share * peak_memory(plan_with_timings(settings, seconds)))
    free = plan_with_timings(settings | {"memory": cap, "segments": None}, seconds)
    contiguous = plan_with_timings(settings | {"memory": cap, "segments": 3}, seconds)
    assert peak_memory(free) <= cap
    assert free.step_seconds <= contiguous.step_seconds * 1.01


def test_only_the_stage_that_is_short_of_memory_recomputes(long_rows):
    settings = long_rows | {"cuts": ["model.layers.2"], "alg": "gpipe"}
    needs = [stage.memory for stage in plan_measured(settings).forecast]
    assert plan_measured(settings | {"memory": [needs[0] // 2, needs[1]]}).recompute_setting == [0]
    assert plan_measured(settings | {"memory": needs}).recompute_setting is False


@pytest.mark.extended
def test_a_stage_recomputes_no_more_blocks_than_its_memory_demands(long_rows):
    settings = long_rows | {"cuts": ["model.layers.3"], "alg": "gpipe"}
    blocks = [f"model.layers.{index}" for index in range(3)]
    choices = [False, blocks[:1], blocks[:2], [0]]
    needs = [plan_measured(settings | {"recompute": choice}).forecast[0].memory for choice in choices]
    for choice, need in zip(choices, needs, strict=True):
        assert plan_measured(settings | {"memory": [need, 1 << 40]}).recompute_setting == choice
    nested = plan_measured(settings | {"memory": [needs[-1] - 1, 1 << 40]})
    assert [segment.nested for segment in nested.segments] == [True, False]
    assert nested.forecast[0].memory < needs[-1]


def test_a_plan_that_cannot_fit_is_refused_with_the_shortfall(long_rows, tmp_path):
    with pytest.raises(ConfigError, match=r"which is [\d.]+ .iB more than its 10.0 KiB of memory. No setting that"):
        run(long_rows | {"memory": "10KiB"})
    assert not (tmp_path / "run-0").exists()


def test_the_run_folder_holds_the_plan(settings_for, rows):
    result = run(settings_for("gpt2", rows, cuts=["transformer.h.1", "transformer.h.3"], steps=1, alg="gpipe"))
    plan = json.loads((result.path / "plan.json").read_text())
    assert (plan["format"], plan["placement"], plan["schedule"]) == (1, [0, 1, 0], "gpipe")
    assert all(stage["memory"] > 0 and 0 <= stage["idle"] < 1 for stage in plan["forecast"])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"stages": 9}, "Set stages to 8 or less"),  # two embeddings, four blocks, the last norm and the head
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
        plan_measured(settings_for("gpt2", rows, **layout))


def test_a_network_that_has_become_slow_is_not_taken_from_the_cache(settings_for, rows):
    job = job_of(settings_for("llama", rows))

    def get_speed(measured):
        pipeline = LocalPipeline()
        pipeline.time_link = lambda transport, first, second: LinkSpeed(0.0, measured)
        return hardware.MeasuredHardware(job, pipeline).link_speed(0, 1).bytes_per_second

    fast = get_speed(1e10)
    assert [get_speed(measured) for measured in (1.2e7, 1.1e7, 2e9)] == [1.2e7, 1.2e7, fast]
