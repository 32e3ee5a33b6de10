"""The planner's choice beside other plans, on the same two actors: `python -m benchmarks.plans [MODEL ...]`."""

import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cases import MODELS, settings_for
from raypipe.config import load_config
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.plan import Plan
from raypipe.planner.choose import choose_plan
from raypipe.planner.hardware import Measured
from raypipe.results.tables import StageReport
from raypipe.run.chatter import Chatter
from raypipe.run.checks import checked
from raypipe.run.display import Display
from raypipe.run.preparation import prepare
from raypipe.runtime.actors import actor_pipeline
from raypipe.runtime.cluster import connect, stage_resources, with_devices

WARM_UP, TIMED, ROUNDS = 1, 2, 2
CONTIGUOUS = 3  # of all single cuts, this many with the best forecasts are run


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch, Chatter() as chatter, connect() as cluster:
        chatter.capture()
        folder = Path(scratch)
        configs = {name: with_devices(checked(load_config(settings_for(name, folder))), cluster) for name in names}
        first = configs[names[0]]
        with actor_pipeline(first, stage_resources(first, cluster), print) as pipeline:
            for name, config in configs.items():
                job = prepare(config, Display()).job
                plans = candidates(job, pipeline)
                time_plan(job, plans["Chosen"], pipeline, folder)  # the actors' heaps grow to their size
                runs: dict[str, list[tuple[float, float]]] = defaultdict(list)
                for turn in range(ROUNDS):
                    for label in list(plans)[:: -1 if turn % 2 else 1]:
                        runs[label].append(time_plan(job, plans[label], pipeline, folder))
                report(name, plans, runs)


def candidates(job: Job, pipeline: Pipeline) -> dict[str, Plan]:
    def plan_with(**changes: Any) -> Plan:
        changed = replace(job, config=job.config.updated(**changes))
        return choose_plan(changed, Measured(changed, pipeline))

    chosen = plan_with()
    plans = {
        "Chosen": chosen,
        "The same cuts, whole backward": plan_with(cuts=chosen.cuts, placement=chosen.placement, alg="interleaved"),
    }
    plans |= {f"`alg={alg}`": plan_with(alg=alg) for alg in ("1f1b", "interleaved")}
    plans["Twice the `agg`"] = plan_with(agg=2 * chosen.agg)
    single = [plan_with(cuts=[job.graph.units[cut].name], agg=chosen.agg) for cut in job.graph.cut_points]
    for rank, plan in enumerate(sorted(single, key=lambda plan: plan.step_seconds)[:CONTIGUOUS], start=1):
        plans[f"Contiguous {rank}"] = plan
    return plans


def time_plan(job: Job, plan: Plan, pipeline: Pipeline, logs: Path) -> tuple[float, float]:
    """The seconds of a step, and those that the stages together spend computing in it."""
    reports: list[StageReport] = []
    pipeline.load(job, plan, logs)
    pipeline.each(partial(Stage.train, steps=range(1, WARM_UP + 1)), lambda _: None)
    timed = range(WARM_UP + 1, WARM_UP + TIMED + 1)
    pipeline.each(
        partial(Stage.train, steps=timed), lambda stages: reports.extend(r for s in stages for r in s.reports)
    )
    seconds = max(each.elapsed for each in reports) / TIMED
    return seconds, seconds * sum(1 - each.idle for each in reports) / TIMED


def report(name: str, plans: dict[str, Plan], runs: dict[str, list[tuple[float, float]]]) -> None:
    print(f"\n| {name} | Schedule | Cuts | Placement | Predicted | Seconds a step | Computing |\n{'| --- ' * 7}|")
    for label, plan in plans.items():
        seconds, busy = zip(*runs[label], strict=True)
        cuts = ", ".join(".".join(cut.split(".")[-3:]).removeprefix("transformer.") for cut in plan.cuts)
        cells = [label, plan.schedule, cuts, "".join(map(str, plan.placement)), f"{plan.step_seconds:.2f}"]
        cells += [
            f"{statistics.mean(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})",
            f"{statistics.mean(busy):.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))
