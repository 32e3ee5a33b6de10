"""From a job and its devices to a plan."""

from functools import partial

import numpy as np

from raypipe.config import Config
from raypipe.data.batching import micro_batches
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import ConfigError
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.plan import Plan
from raypipe.planner.costs import Costs, cached_costs
from raypipe.planner.forecast import Setting, forecast
from raypipe.planner.layout import given_layout
from raypipe.planner.measure import device_name, measure
from raypipe.planner.search import Cuts, best, best_cuts, excess
from raypipe.schedules import SCHEDULES
from raypipe.schedules.build import evaluation_program, training_program
from raypipe.schedules.check import check

# Assumed, not measured: gloo and object refs as on loopback, NCCL as on PCIe 3.
_BYTES_PER_SECOND = {"nccl": 10e9, "gloo": 1.2e9, "ray": 0.7e9}
_SAMPLED_STEPS = 16
_MEASURED_TOKENS = 4096  # more rows than this are extrapolated, so that measuring fits where training does


def choose_plan(job: Job, pipeline: Pipeline) -> Plan:
    """`job.config` has its devices resolved. If `agg` is open, it is doubled for as long as memory is short."""
    config = job.config
    assert config.stages is not None and config.transport is not None
    memory = config.memory or pipeline.memory()
    agg = config.agg or min(config.batch, max(4, 2 * config.stages))
    costs = _costs(job, pipeline, agg)
    plan = _plan(job, costs, agg, memory)
    while excess(plan, memory) and config.agg is None and plan.agg < config.batch:
        plan = _plan(job, costs, min(2 * plan.agg, config.batch), memory)
    if excess(plan, memory) and config.memory:
        raise ConfigError(shortage(plan, config, memory))
    check(training_program(plan))
    check(evaluation_program(plan))
    return plan


def shortage(plan: Plan, config: Config, memory: int) -> str:
    stage, need = max(enumerate(each.memory for each in plan.forecast), key=lambda pair: pair[1])
    remedies = ["use more stages", "lower data.max_length"]
    remedies += [] if config.recompute else ["set recompute=true"]
    remedies += ["raise agg"] if plan.agg < config.batch else []
    return (
        f"Stage {stage} is predicted to need {show_bytes(need)}, which is {show_bytes(need - memory)} more than its "
        f"{show_bytes(memory)} of memory. To fit, {', or '.join(remedies)}."
    )


def show_bytes(count: int) -> str:
    unit, size = next(
        ((unit, size) for unit, size in (("GiB", 2**30), ("MiB", 2**20)) if count >= size), ("KiB", 2**10)
    )
    return f"{count / size:.1f} {unit}"


def _plan(job: Job, costs: Costs, agg: int, memory: int) -> Plan:
    config, graph = job.config, job.graph
    assert config.stages is not None and config.transport is not None
    sizes = [rows * length for rows, length in _shapes(job, agg)]
    most = max(*sizes, int(job.train.lengths.max()))
    copies = OPTIMIZERS[config.optimizer.name].state_copies(config.optimizer)
    setting = Setting(graph, costs, round(np.mean(sizes)), most, copies, _BYTES_PER_SECOND[config.transport])
    layout = given_layout(config, graph, config.stages)

    def candidate(schedule: str, cuts: Cuts, placement: tuple[int, ...]) -> Plan:
        segments = graph.segments(cuts, placement, config.recompute)
        return forecast(Plan(segments, schedule, agg, graph.ties(segments)), setting)

    plans = [
        candidate(schedule, *layout)
        if layout
        else best_cuts(partial(candidate, schedule), setting, config.stages, memory)
        for schedule in _schedules(config)
    ]
    return best(plans, memory)


def _schedules(config: Config) -> list[str]:
    if config.alg in SCHEDULES:
        return [config.alg]
    return [config.schedule] if config.schedule else [name for name, each in SCHEDULES.items() if each.pipelined]


def _shapes(job: Job, agg: int) -> list[tuple[int, int]]:
    """The rows and the length of the micro-batches of some steps. The seed plays no part, so runs share a plan."""
    lengths = job.train.lengths
    rows = np.random.default_rng(0).permutation(len(lengths))[: _SAMPLED_STEPS * job.config.batch]
    steps = np.array_split(rows, range(job.config.batch, len(rows), job.config.batch))
    full = [step for step in steps if len(step) == len(steps[0])]
    return [(len(group), int(lengths[group].max())) for step in full for group in micro_batches(step, lengths, agg)]


def _costs(job: Job, pipeline: Pipeline, agg: int) -> Costs:
    rows, length = (round(mean) for mean in np.mean(_shapes(job, agg), axis=0))
    length = max(length, 2)
    rows = max(1, min(rows, _MEASURED_TOKENS // length))
    model = job.model.config.to_json_string(use_diff=False), sorted(job.graph.sizes.items())
    key = model, job.config.task, job.config.optimizer.name, rows, length, pipeline.on_first_device(device_name)
    return cached_costs(key, lambda: pipeline.on_first_device(partial(measure, job, rows, length)))
