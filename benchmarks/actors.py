"""Timing many plans on one set of actors, which saves starting them for each plan."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
from raypipe.engine.stage import Stage, StageProgress
from raypipe.planner.choose import choose_plan
from raypipe.planner.hardware import MeasuredHardware
from raypipe.results.stage_reports import StageReport
from raypipe.runtime.cluster import connect
from raypipe.runtime.launcher import start_actor_pipeline
from raypipe.runtime.resources import choose_devices, choose_stage_resources
from raypipe.schedules.plan import Plan
from raypipe.trainer.preparation import prepare
from raypipe.trainer.validation import validate_config


class PlannedJob(NamedTuple):
    """A job with the plan that the planner chose for it."""

    job: Job
    plan: Plan


class PlanTiming(NamedTuple):
    """The measurements of one run of a plan."""

    step_seconds: float
    """The mean duration of a step."""
    busy_fractions: list[float]
    """The fraction of the time that each stage spent computing."""
    peak_bytes: list[int]
    """The peak memory of each stage."""


@dataclass(frozen=True)
class BenchmarkActors:
    """Running stages, and the prepared jobs that they can be loaded with, by name."""

    pipeline: Pipeline
    jobs: dict[str, Job]
    log_folder: Path

    def plan_job(self, name: str, **overrides: Any) -> PlannedJob:
        """Plan the job `name` with some of its settings changed."""
        job = self.jobs[name]
        job = replace(job, config=job.config.with_changes(**overrides))
        return PlannedJob(job, choose_plan(job, MeasuredHardware(job, self.pipeline)))

    def load(self, planned: PlannedJob) -> None:
        """Load the model on the stages, in the place of the one that they hold."""
        self.pipeline.load(planned.job, planned.plan, self.log_folder)

    def time_plan(self, planned: PlannedJob, warmup_steps: int, timed_steps: int, drain_steps: int = 0) -> PlanTiming:
        """Train for one stretch, and time the steps between its first `warmup_steps` and its last `drain_steps`."""
        last_timed_step = warmup_steps + timed_steps
        reports: list[StageReport] = []

        def collect_reports(progress_by_stage: list[StageProgress]) -> None:
            for progress in progress_by_stage:
                reports.extend(progress.reports)

        self.load(planned)
        steps = range(1, last_timed_step + drain_steps + 1)
        self.pipeline.run_on_stages(partial(Stage.train, steps=steps), collect_reports)

        rows = []
        for report in reports:
            rows.append((report.step, report.worker, report.elapsed_seconds, report.idle, report.peak_memory))
        table = pd.DataFrame(rows, columns=["step", "worker", "end_time", "idle", "peak_bytes"])
        table = table.pivot(index="step", columns="worker")
        timed = slice(warmup_steps + 1, last_timed_step)  # pandas includes the end
        end_times = table["end_time"].astype(float)
        seconds = end_times.diff().loc[timed]
        busy_seconds = seconds * (1 - table["idle"].loc[timed])
        return PlanTiming(
            step_seconds=(end_times.loc[last_timed_step].max() - end_times.loc[warmup_steps].max()) / timed_steps,
            busy_fractions=list(busy_seconds.sum() / seconds.sum()),
            peak_bytes=list(table["peak_bytes"].max()),
        )


@contextmanager
def start_actors(
    names: list[str], overrides: list[str], make_settings: Callable[[str, Path], Mapping[str, Any]]
) -> Iterator[BenchmarkActors]:
    """Prepare a job for each name, and start the actors that the first of them needs.

    Args:
        names: The names of the jobs.
        overrides: Settings for all jobs, as `key=value`.
        make_settings: A function that returns a job's settings, given its name and a folder for its files.
    """
    with tempfile.TemporaryDirectory() as scratch, LogCapture() as log_capture, connect() as cluster:
        log_capture.capture()
        jobs: dict[str, Job] = {}
        for name in names:
            config = validate_config(load_config(make_settings(name, Path(scratch)), overrides))
            workload = prepare(config, Display()).workload
            jobs[name] = workload.to_job(resolve(workload.config, choose_devices(config, cluster)))
        first_config = jobs[names[0]].config
        devices = choose_devices(first_config, cluster)
        with start_actor_pipeline(first_config, devices, choose_stage_resources(devices, cluster), print) as pipeline:
            yield BenchmarkActors(pipeline, jobs, Path(scratch))
