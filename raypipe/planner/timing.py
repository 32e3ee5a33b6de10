"""Timing each unit on a stage's device."""

import statistics
import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from raypipe.data.batching import BatchShape
from raypipe.engine.job import Job
from raypipe.optim.norm import squared_norm
from raypipe.optim.optimizers import StageOptimizer
from raypipe.planner.costs import Timings
from raypipe.planner.pooling import pooled_units
from raypipe.planner.walk import Trial, Walk
from raypipe.schedules.plan import PassCosts

_MOST_REPEATS = 7
_ENOUGH_SECONDS = 0.7


def time_units(job: Job, shape: BatchShape, device: torch.device) -> Timings:
    walk = Walk(job, shape, device, partial(_time, device), pooled=pooled_units(job) if device.type == "cpu" else ())
    return Timings(walk.run(), _update_seconds(job, device))


def _time(device: torch.device, trial: Trial, output: Any) -> PassCosts:
    list(trial(True))  # the first run builds kernels and faults memory in
    runs: list[list[float]] = []
    while len(runs) < _MOST_REPEATS and sum(map(sum, runs)) < _ENOUGH_SECONDS:
        runs.append([end - start for start, end in pairwise(_now(device) for _ in trial(True))])
    return PassCosts(*map(statistics.median_low, zip(*runs, strict=True)))


def _update_seconds(job: Job, device: torch.device) -> float:
    size = sum(weight.numel for weight in job.graph.weights.values() if weight.trained)
    weight = nn.Parameter(
        torch.ones(min(max(size // 1024, 64), 65536 if device.type == "cuda" else 4096), 1024, device=device)
    )
    optimizer, timings = StageOptimizer({"weight": weight}, job.config.optimizer), []
    for _ in range(3):
        weight.grad = gradient = torch.ones_like(weight)
        start = _now(device)
        optimizer.step(0.0, squared_norm([gradient], device).sqrt())
        timings.append(_now(device) - start)
    return min(timings) / weight.numel()


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
