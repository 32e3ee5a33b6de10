"""Trying many plans on one set of actors, which saves starting them each time."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from raypipe.config import load_config
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.planner.choose import choose_plan
from raypipe.planner.hardware import MeasuredHardware
from raypipe.results.tables import StageReport
from raypipe.runtime.cluster import connect
from raypipe.runtime.launcher import actor_pipeline
from raypipe.runtime.resources import choose_devices, stage_resources
from raypipe.schedules.plan import Plan
from raypipe.trainer.preparation import prepare
from raypipe.trainer.validation import validate_config


class Pace(NamedTuple):
    seconds: float
    """Of a step."""
    busy: list[float]
    memory: list[int]
    """These two by stage: the share of the time spent computing, and the peak bytes."""


class Bench(NamedTuple):
    pipeline: Pipeline
    jobs: dict[str, Job]
    logs: Path

    def plan(self, name: str, **changes: Any) -> tuple[Job, Plan]:
        job = replace(self.jobs[name], config=self.jobs[name].config.with_changes(**changes))
        return job, choose_plan(job, MeasuredHardware(job, self.pipeline))

    def time(self, job: Job, plan: Plan, before: int, timed: int, after: int = 0) -> Pace:
        """One stretch of steps, of which those in the middle are timed."""
        reports: list[StageReport] = []
        self.pipeline.load(job, plan, self.logs)
        self.pipeline.run_on_stages(
            partial(Stage.train, steps=range(1, before + timed + after + 1)),
            lambda stages: reports.extend(report for stage in stages for report in stage.reports),
        )
        table = pd.DataFrame(reports).pivot(index="step", columns="worker")
        ends, middle = table["elapsed"].astype(float), slice(before + 1, before + timed)
        seconds = ends.diff().loc[middle]
        busy = (seconds * (1 - table["idle"].loc[middle])).sum() / seconds.sum()
        pace = (ends.loc[before + timed].max() - ends.loc[before].max()) / timed
        return Pace(pace, list(busy), list(table["peak_memory"].max()))


@contextmanager
def bench(
    names: list[str], overrides: list[str], settings_for: Callable[[str, Path], Mapping[str, Any]]
) -> Iterator[Bench]:
    """`settings_for` gets a name, and a folder for its files."""
    with tempfile.TemporaryDirectory() as scratch, LogCapture() as chatter, connect() as cluster:
        chatter.capture()
        jobs = []
        for name in names:
            config = validate_config(load_config(settings_for(name, Path(scratch)), overrides))
            workload = prepare(config, Display()).workload
            jobs.append(workload.to_job(resolve(workload.config, choose_devices(config, cluster))))
        devices = choose_devices(jobs[0].config, cluster)
        with actor_pipeline(jobs[0].config, devices, stage_resources(devices, cluster), print) as pipeline:
            yield Bench(pipeline, dict(zip(names, jobs, strict=True)), Path(scratch))
