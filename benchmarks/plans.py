"""The planner's choice beside other plans: `python -m benchmarks.plans [MODEL ...] [key=value ...]`."""

import statistics
import sys
from functools import partial

from benchmarks.actors import Bench, Pace, bench
from benchmarks.cases import MODELS, settings_for
from benchmarks.rounds import in_turns, print_header, print_row, spread
from raypipe.engine.job import Job
from raypipe.schedules.plan import Plan

WARM_UP, TIMED, ROUNDS = 1, 2, 2
CONTIGUOUS = 2  # of all single cuts, this many with the best forecasts are run


def main(arguments: list[str]) -> None:
    names = [each for each in arguments if "=" not in each] or list(MODELS)
    with bench(names, [each for each in arguments if "=" in each], settings_for) as actors:
        for name in names:
            plans = candidates(actors, name)
            turns = {label: partial(actors.time, *each, WARM_UP, TIMED) for label, each in plans.items()}
            report(name, {label: plan for label, (_, plan) in plans.items()}, in_turns(turns, ROUNDS))


def candidates(actors: Bench, name: str) -> dict[str, tuple[Job, Plan]]:
    job, chosen = actors.plan(name)
    plans = {
        "Chosen": (job, chosen),
        "The same cuts, whole backward": actors.plan(
            name, cuts=chosen.cuts, placement=chosen.placement, alg="interleaved"
        ),
        "`alg=1f1b`": actors.plan(name, alg="1f1b"),
        "Twice the `agg`": actors.plan(name, agg=2 * chosen.agg),
    }
    single = [actors.plan(name, cuts=[job.graph.units[cut].name], agg=chosen.agg) for cut in job.graph.cut_points]
    best = sorted(single, key=lambda each: each[1].step_seconds)[:CONTIGUOUS]
    return plans | {f"Contiguous {rank}": each for rank, each in enumerate(best, start=1)}


def report(name: str, plans: dict[str, Plan], runs: dict[str, list[Pace]]) -> None:
    print_header(name, "Schedule", "Placement", "Predicted", "Seconds a step", "Computing")
    for label, plan in plans.items():
        placement, seconds = "".join(map(str, plan.placement)), spread([each.seconds for each in runs[label]])
        computing = statistics.mean(each.seconds * sum(each.busy) for each in runs[label])
        print_row(label, plan.schedule, placement, f"{plan.step_seconds:.2f}", seconds, f"{computing:.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
