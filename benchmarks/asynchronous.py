"""Time every asynchronous algorithm beside `gpipe` and `zero_bubble`, on the same two actors."""

import argparse
import math
from functools import partial

import numpy as np

from benchmarks.actors import BenchmarkActors, PlannedJob, PlanTiming, start_actors
from benchmarks.cases import ALGORITHMS, MODELS, make_settings
from benchmarks.rounds import format_mebibytes, format_placement, format_spread, print_header, print_row, run_in_rounds


def main() -> None:
    """Print the speed and the memory of each algorithm."""
    parser = argparse.ArgumentParser("python -m benchmarks.asynchronous", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    parser.add_argument(
        "--algs", type=lambda text: text.split(","), default=ALGORITHMS, help="the first is the baseline"
    )
    parser.add_argument("--steps", type=int, default=4, help="timed, while the pipeline is full")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()

    with start_actors([args.model], ["batch=4", "agg=2", *args.overrides], make_settings) as actors:
        planned_jobs = {alg: actors.plan_job(args.model, alg=alg) for alg in args.algs}
        measurements = {alg: partial(_time_full_pipeline, actors, planned_jobs[alg], args.steps) for alg in args.algs}
        timings = run_in_rounds(measurements, args.rounds)

    baseline_seconds = np.array([run.step_seconds for run in timings[args.algs[0]]])
    print_header("`alg`", "Placement", "Seconds a step", "Throughput", "Computing", "Peak MiB", "Predicted MiB")
    for alg, runs in timings.items():
        plan = planned_jobs[alg].plan
        seconds = [run.step_seconds for run in runs]
        busy_fractions = np.mean([run.busy_fractions for run in runs], axis=0)
        print_row(
            f"`{alg}`",
            format_placement(plan.placement),
            format_spread(seconds),
            format_spread(list(baseline_seconds / seconds)),
            "; ".join(f"{fraction:.0%}" for fraction in busy_fractions),
            format_mebibytes(runs[0].peak_bytes),
            format_mebibytes(stage.memory for stage in plan.forecast),
        )


def _time_full_pipeline(actors: BenchmarkActors, planned: PlannedJob, steps: int) -> PlanTiming:
    """Time `steps` steps, after those that fill an asynchronous pipeline and before those that drain it."""
    fill_steps = 0
    if planned.job.config.is_asynchronous:
        fill_steps = math.ceil((len(planned.plan.segments) - 1) / planned.plan.agg)
    return actors.time_plan(planned, warmup_steps=1 + fill_steps, timed_steps=steps, drain_steps=fill_steps)


if __name__ == "__main__":
    main()
