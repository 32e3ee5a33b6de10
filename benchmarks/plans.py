"""The planner's choice beside other plans: `python -m benchmarks.plans [MODEL ...] [key=value ...]`."""

import statistics
import sys
from collections import defaultdict

from benchmarks.actors import Bench, Pace, bench
from benchmarks.cases import MODELS
from raypipe.engine.job import Job
from raypipe.plan import Plan

WARM_UP, TIMED, ROUNDS = 1, 2, 2
CONTIGUOUS = 2  # of all single cuts, this many with the best forecasts are run


def main(arguments: list[str]) -> None:
    names = [each for each in arguments if "=" not in each] or list(MODELS)
    with bench(names, [each for each in arguments if "=" in each]) as actors:
        for name in names:
            plans = candidates(actors, name)
            runs: dict[str, list[Pace]] = defaultdict(list)
            for turn in range(ROUNDS):
                for label in list(plans)[:: -1 if turn % 2 else 1]:
                    runs[label].append(actors.time(*plans[label], WARM_UP, TIMED))
            report(name, {label: plan for label, (_, plan) in plans.items()}, runs)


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
    print(f"\n| {name} | Schedule | Placement | Predicted | Seconds a step | Computing |\n{'| --- ' * 6}|")
    for label, plan in plans.items():
        seconds = [each.seconds for each in runs[label]]
        cells = [label, plan.schedule, "".join(map(str, plan.placement)), f"{plan.step_seconds:.2f}"]
        cells.append(f"{statistics.mean(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})")
        cells.append(f"{statistics.mean(each.seconds * sum(each.busy) for each in runs[label]):.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
