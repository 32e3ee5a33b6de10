"""Time the planner's choice beside other plans: `python -m benchmarks.plans [MODEL ...] [key=value ...]`."""

import statistics
import sys
from functools import partial

from benchmarks.actors import BenchmarkActors, PlannedJob, PlanTiming, start_actors
from benchmarks.cases import MODELS, make_settings
from benchmarks.rounds import format_placement, format_spread, print_header, print_row, run_in_rounds

WARMUP_STEPS = 1
TIMED_STEPS = 2
ROUNDS = 2
SINGLE_CUT_PLANS = 2
"""Of all plans with a single cut, this many with the best forecasts are timed."""


def main(arguments: list[str]) -> None:
    """Print a table of plans for each model."""
    names = [argument for argument in arguments if "=" not in argument] or list(MODELS)
    overrides = [argument for argument in arguments if "=" in argument]
    with start_actors(names, overrides, make_settings) as actors:
        for name in names:
            candidates = _plan_candidates(actors, name)
            measurements = {}
            for label, planned in candidates.items():
                measurements[label] = partial(actors.time_plan, planned, WARMUP_STEPS, TIMED_STEPS)
            _print_comparison(name, candidates, run_in_rounds(measurements, ROUNDS))


def _plan_candidates(actors: BenchmarkActors, name: str) -> dict[str, PlannedJob]:
    """Return the planner's choice and the alternatives to it, by their labels."""
    chosen = actors.plan_job(name)
    plan = chosen.plan
    candidates = {
        "Chosen": chosen,
        "The same cuts, whole backward": actors.plan_job(
            name, cuts=plan.cuts, placement=plan.placement, alg="interleaved"
        ),
        "`alg=1f1b`": actors.plan_job(name, alg="1f1b"),
        "Twice the `agg`": actors.plan_job(name, agg=2 * plan.agg),
    }

    graph = chosen.job.graph
    single_cut_jobs = [actors.plan_job(name, cuts=[graph.units[cut].name], agg=plan.agg) for cut in graph.cut_points]
    single_cut_jobs.sort(key=lambda planned: planned.plan.step_seconds)
    for rank, planned in enumerate(single_cut_jobs[:SINGLE_CUT_PLANS], start=1):
        candidates[f"Contiguous {rank}"] = planned
    return candidates


def _print_comparison(name: str, candidates: dict[str, PlannedJob], timings: dict[str, list[PlanTiming]]) -> None:
    print_header(name, "Schedule", "Placement", "Predicted", "Seconds a step", "Computing")
    for label, runs in timings.items():
        plan = candidates[label].plan
        busy_seconds = statistics.mean(run.step_seconds * sum(run.busy_fractions) for run in runs)
        print_row(
            label,
            plan.schedule,
            format_placement(plan.placement),
            f"{plan.step_seconds:.2f}",
            format_spread([run.step_seconds for run in runs]),
            f"{busy_seconds:.2f}",
        )


if __name__ == "__main__":
    main(sys.argv[1:])
