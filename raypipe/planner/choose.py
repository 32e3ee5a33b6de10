"""From a job and its hardware to a plan."""

from dataclasses import replace

from raypipe.config import Config
from raypipe.engine.job import Job
from raypipe.engine.pipeline import LinkSpeed
from raypipe.planner.balance import Layout
from raypipe.planner.chart import chart
from raypipe.planner.costs import NOMINAL
from raypipe.planner.forecast import CostModel, forecast
from raypipe.planner.hardware import Hardware
from raypipe.planner.layout import check_layout, is_delayed
from raypipe.planner.search import PlanSearch, excess
from raypipe.planner.shapes import typical_and_largest
from raypipe.schedules import SCHEDULES
from raypipe.schedules.algorithms import ASYNC_SCHEDULE
from raypipe.schedules.build import evaluation_program, training_program
from raypipe.schedules.check import check_program
from raypipe.schedules.plan import Plan

_HEAP_WASTE = 1.15  # activations come and go, and leave holes


def choose_plan(job: Job, hardware: Hardware) -> Plan:
    """The fastest plan that fits, or else the one that comes nearest. `job.config` has its devices resolved."""
    config = job.config
    agg = config.agg or _default_agg(job, hardware)
    check_layout(config.with_changes(agg=agg), job.graph, config.pipeline_stages)
    setting = _counted(job, hardware, agg)
    if sum(setting.resident.values()) <= sum(setting.memory):  # or even one unit may be too much to time
        shape = hardware.bounded(typical_and_largest(job, agg * setting.replicas)[0])
        setting = replace(setting, timings=hardware.timings(shape), link=hardware.link)
    plan = _search(setting, _schedules(config), config.recompute, config.segments)
    check_program(training_program(plan))
    check_program(evaluation_program(plan))
    return replace(plan, chart=chart(forecast(plan, setting)[1]))


def _default_agg(job: Job, hardware: Hardware) -> int:
    """Doubled while the fastest schedule does not fit. No timing has a say, as `agg` decides what dropout draws."""
    config, stages = job.config, job.config.pipeline_stages
    most = max(1, config.batch // (config.workers // stages))
    needed = (len(config.cuts or ()) or (config.segments or 1) - 1) if is_delayed(config) else 0
    options = [min(most, max(4, 2 * stages, needed))]
    while options[-1] < most:
        options.append(min(most, 2 * options[-1]))
    least = None if config.is_asynchronous else stages  # tied weights may need more
    schedules = _schedules(config)
    for recompute in [False, True] if config.recompute is None else [config.recompute]:
        schedule = schedules[0] if recompute else schedules[-1]  # the leanest, or the fastest
        for agg in options if len(options) > 1 else ():
            setting = _counted(job, hardware, agg)
            if sum(setting.resident.values()) > sum(setting.memory):
                return most
            plan = _search(setting, [schedule], recompute, config.segments or least, polish=False)
            if not any(excess(plan, setting.memory)):
                return agg
    return most


def _counted(job: Job, hardware: Hardware, agg: int) -> CostModel:
    """A setting in which all devices are nominal ones."""
    config, stages = job.config, job.config.pipeline_stages
    typical, largest = typical_and_largest(job, agg * config.workers // stages)
    usual, worst = hardware.bounded(typical), hardware.bounded(largest)
    counts = hardware.counts(usual)
    nominal = NOMINAL[config.device or "cpu"].timings(counts)
    return CostModel(
        job=job,
        agg=agg,
        typical=counts,
        pace=typical.rows / usual.rows,
        largest=hardware.counts(worst),
        bulk=largest.rows / worst.rows * (_HEAP_WASTE if config.device == "cpu" else 1),
        work=nominal.units,
        timings=[nominal] * stages,
        memory=hardware.memory,
        baseline=hardware.baseline,
        link=lambda first, second: LinkSpeed(0.0, 1e10),
    )


def _search(
    setting: CostModel,
    schedules: list[str],
    recompute: bool | list[int] | None,
    segments: int | None,
    polish: bool = True,
) -> Plan:
    search, config = PlanSearch(setting, recompute), setting.job.config
    if given := check_layout(config, setting.job.graph, setting.stages):
        return search.best([search.plan(schedule, Layout(*given)) for schedule in schedules])
    return search.run(schedules, segments, polish)


def _schedules(config: Config) -> list[str]:
    if config.is_asynchronous:
        return [ASYNC_SCHEDULE]
    if config.alg in SCHEDULES:
        return [config.alg]
    if config.schedule in SCHEDULES:
        return [config.schedule]
    return ["1f1b"] if config.pipeline_stages == 1 else [name for name, each in SCHEDULES.items() if each.pipelined]
