"""Timing a model's units, its optimizer and plain matrix products on a device."""

import statistics
import time
from functools import partial

import torch
from torch import Tensor, nn

from raypipe.data.batching import BatchShape
from raypipe.engine.job import Job
from raypipe.models.weight_specs import DTYPES
from raypipe.ops.layers import matmul
from raypipe.optim.numerics import squared_norm
from raypipe.optim.optimizers import StageOptimizer
from raypipe.planner.costs import DeviceTimings
from raypipe.planner.cpu_pooling import find_pooled_units
from raypipe.planner.profiler import IsolatedUnit, UnitProfiler
from raypipe.schedules.plan import PassCosts

# A unit is timed repeatedly, until one of these limits is reached. All blocks share one timing, so it must
# outlast a brief disturbance.
_MAX_REPEATS = 20
_MAX_SECONDS_PER_UNIT = 0.7

# The optimizer is timed on one matrix, which is as large as all trained weights together, within these limits.
_UPDATE_COLUMNS = 1024
_MIN_UPDATE_ROWS = 64
_MAX_UPDATE_ROWS = {"cpu": 4096, "cuda": 65536}
_UPDATE_REPEATS = 3

_CPU_CACHE_BYTES = 64 << 20
# In training, the stages compete for the memory's bandwidth, and new lengths need new kernels.
_CPU_TRAINING_SLOWDOWN = 1.12
_MATRIX_SIZES = (256, 512, 1024, 2048, 4096)
_MATRIX_REPEATS = 8
_SLOW_PRODUCT_SECONDS = 0.003


def measure_timings(job: Job, shape: BatchShape, device: torch.device) -> DeviceTimings:
    """Time each unit on a micro-batch of this shape, and the optimizer, on `device`."""
    pooled = find_pooled_units(job) if device.type == "cpu" else set()
    # In training, the other layers push a layer's weights and activations out of a CPU's caches between its passes.
    other_bytes = sum(weight.nbytes for weight in job.graph.weights.values()) if device.type == "cpu" else 0
    other_data = torch.zeros(min(other_bytes, _CPU_CACHE_BYTES), dtype=torch.uint8)
    time_unit = partial(_time_unit, device=device, other_data=other_data)
    profiler = UnitProfiler(job, shape, device, time_unit, pooled_units=pooled)
    units = profiler.run()
    if device.type == "cpu":
        units = [PassCosts._make(seconds * _CPU_TRAINING_SLOWDOWN for seconds in unit) for unit in units]
    return DeviceTimings(units=units, update_seconds=_time_update(job, device))


def _time_unit(unit: IsolatedUnit, device: torch.device, other_data: Tensor) -> PassCosts:
    """Return the median seconds of each of a unit's passes. `other_data` is written to before each."""
    list(unit.run_passes(split=True))  # a first run builds kernels and faults memory in
    runs: list[list[float]] = []
    while len(runs) < _MAX_REPEATS and sum(map(sum, runs)) < _MAX_SECONDS_PER_UNIT:
        starts = []
        ends = []
        for _ in unit.run_passes(split=True):
            ends.append(_read_clock(device))
            other_data.add_(1)
            starts.append(_read_clock(device))
        runs.append([end - start for start, end in zip(starts[:-1], ends[1:], strict=True)])
    forward, inputs, weights = zip(*runs, strict=True)
    return PassCosts(statistics.median_low(forward), statistics.median_low(inputs), statistics.median_low(weights))


def _time_update(job: Job, device: torch.device) -> float:
    """Return the seconds that the gradient norm and the optimizer step take for each trained parameter."""
    trained_numel = sum(weight.numel for weight in job.graph.weights.values() if weight.trained)
    rows = max(trained_numel // _UPDATE_COLUMNS, _MIN_UPDATE_ROWS)
    rows = min(rows, _MAX_UPDATE_ROWS[device.type])
    weight = nn.Parameter(torch.ones(rows, _UPDATE_COLUMNS, dtype=DTYPES[job.config.weight_precision], device=device))
    optimizer = StageOptimizer({"weight": weight}, job.config.optimizer)

    durations = []
    for _ in range(_UPDATE_REPEATS):
        gradient = torch.ones_like(weight)
        weight.grad = gradient
        start = _read_clock(device)
        optimizer.step(1, 0.0, squared_norm([gradient], device).sqrt())
        durations.append(_read_clock(device) - start)
    return min(durations) / weight.numel()


def _read_clock(device: torch.device) -> float:
    """Return the time, once `device` has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def measure_matrix_speed(dtype: torch.dtype, device: torch.device) -> float:
    """Return the most floating-point operations a second in products of ever larger matrices, until one is slow."""
    best = 0.0
    for size in _MATRIX_SIZES:
        # Random factors make a GPU draw the power that it does in training, which lowers its clock.
        factor = torch.empty(size, size, dtype=dtype, device=device).normal_(generator=torch.Generator(device))
        durations = []
        for _ in range(_MATRIX_REPEATS):
            start = _read_clock(device)
            matmul(factor, factor.T)
            durations.append(_read_clock(device) - start)
        best = max(best, 2 * size**3 / min(durations))
        if min(durations) > _SLOW_PRODUCT_SECONDS:
            break
    return best
