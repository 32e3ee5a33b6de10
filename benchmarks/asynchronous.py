"""Every asynchronous algorithm beside `gpipe` and `zero_bubble`, on the same two actors."""

import argparse
import statistics
from functools import partial

from benchmarks.actors import Bench, Pace, bench
from benchmarks.cases import ALGS, MODELS, settings_for
from benchmarks.rounds import in_turns, mebibytes, print_header, print_row, spread
from raypipe.engine.job import Job
from raypipe.schedules.plan import Plan


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.asynchronous", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    parser.add_argument("--algs", type=lambda text: text.split(","), default=ALGS, help="the first is the baseline")
    parser.add_argument("--steps", type=int, default=4, help="timed, while the pipeline is full")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    with bench([options.model], ["batch=4", "agg=2", *options.overrides], settings_for) as actors:
        plans = {alg: actors.plan(options.model, alg=alg) for alg in options.algs}
        turns = {alg: partial(while_full, actors, *each, options.steps) for alg, each in plans.items()}
        runs = in_turns(turns, options.rounds)
    print_header("`alg`", "Placement", "Seconds a step", "Throughput", "Computing", "Peak MiB", "Predicted MiB")
    for alg, (_, plan) in plans.items():
        busy = map(statistics.mean, zip(*(each.busy for each in runs[alg]), strict=True))
        print_row(
            f"`{alg}`",
            "".join(map(str, plan.placement)),
            spread([each.seconds for each in runs[alg]]),
            spread([first.seconds / own.seconds for first, own in zip(runs[options.algs[0]], runs[alg], strict=True)]),
            "; ".join(f"{each:.0%}" for each in busy),
            mebibytes(runs[alg][0].memory),
            mebibytes(each.memory for each in plan.forecast),
        )


def while_full(actors: Bench, job: Job, plan: Plan, steps: int) -> Pace:
    lag = -(-(len(plan.segments) - 1) // plan.agg) if job.config.is_asynchronous else 0
    return actors.time(job, plan, 1 + lag, steps, lag)


if __name__ == "__main__":
    main()
