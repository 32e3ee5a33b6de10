"""Every asynchronous algorithm beside `gpipe` and `zero_bubble`, on the same two actors."""

import argparse
import statistics
from collections import defaultdict

from benchmarks.actors import Pace, bench
from benchmarks.cases import MODELS

ALGS = ["gpipe", "zero_bubble", "stale", "pipedream", "2bw", "msnag", "aggmsnag", "msnag_ws", "aggmsnag_ws"]
ALGS += [f"{name}_ga" for name in ALGS[2:] if name != "2bw"]
MIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.asynchronous", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    parser.add_argument("--algs", type=lambda text: text.split(","), default=ALGS, help="the first is the baseline")
    parser.add_argument("--steps", type=int, default=4, help="timed, while the pipeline is full")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    with bench([options.model], ["batch=4", "agg=2", *options.overrides]) as actors:
        plans = {alg: actors.plan(options.model, alg=alg) for alg in options.algs}
        runs: dict[str, list[Pace]] = defaultdict(list)
        for turn in range(options.rounds):
            for alg in options.algs[:: -1 if turn % 2 else 1]:
                job, plan = plans[alg]
                lag = -(-(len(plan.segments) - 1) // plan.agg) if job.config.is_asynchronous else 0
                runs[alg].append(actors.time(job, plan, 1 + lag, options.steps, lag))
    seconds = {alg: statistics.mean(each.seconds for each in runs[alg]) for alg in runs}
    print("| `alg` | Placement | Seconds a step | Throughput | Computing | Peak MiB | Predicted MiB |")
    print(f"{'| --- ' * 7}|")
    for alg, (_, plan) in plans.items():
        busy = map(statistics.mean, zip(*(each.busy for each in runs[alg]), strict=True))
        cells = [f"`{alg}`", "".join(map(str, plan.placement)), f"{seconds[alg]:.2f}"]
        cells += [f"{seconds[options.algs[0]] / seconds[alg]:.2f}", ", ".join(f"{each:.0%}" for each in busy)]
        cells += [", ".join(str(each // MIB) for each in runs[alg][0].memory)]
        print(f"| {' | '.join(cells)} | {', '.join(str(each.memory // MIB) for each in plan.forecast)} |")


if __name__ == "__main__":
    main()
