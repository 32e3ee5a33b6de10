"""Models with dummy weights, for the checks before training.

The weights are overlapping views of one pool of random numbers, so a check needs the memory of the largest weight, and
not that of the whole model.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from raypipe.engine.job import Workload
from raypipe.engine.passes import SegmentRunner
from raypipe.models.loading import CPU, load_skeleton, make_ghost_parameter, set_weights
from raypipe.models.patches import patch_model
from raypipe.ops.randomness import derive_seed
from raypipe.partition.graph import WeightSpec
from raypipe.schedules.plan import Plan

_POOL_PERIOD = 1_000_003
"""The pool repeats after this many numbers. It is a prime, so the rows of a weight don't repeat with it."""
_WEIGHT_STD = 0.03
_MAX_TRAINED_NUMEL = 1 << 16
"""Only weights up to this size get gradients, which is enough to show that gradients cross every cut."""


def make_dummy_weight_pool(workload: Workload) -> Tensor:
    """Draw the random numbers of which all dummy weights of the workload's model are views."""
    max_numel = max(spec.numel for spec in workload.graph.weights.values())
    period = torch.randn(min(_POOL_PERIOD, 2 * max_numel)) * _WEIGHT_STD
    return period.repeat(max_numel // _POOL_PERIOD + 2)


def load_dummy_model(workload: Workload, pool: Tensor, held_names: set[str]) -> nn.Module:
    """Return the model on the CPU, with dummy values for the weights `held_names` and ghosts for the rest."""

    def make_weight(name: str, spec: WeightSpec) -> Tensor:
        if spec.dtype in (torch.bfloat16, torch.float16):
            spec = spec._replace(dtype=torch.float32)
        if name not in held_names:
            return make_ghost_parameter(spec, CPU)
        start = derive_seed(name) % min(_POOL_PERIOD, len(pool) - spec.numel)
        values = pool[start : start + spec.numel].view(spec.shape).to(spec.dtype)
        if spec.numel > _MAX_TRAINED_NUMEL or not values.is_floating_point():
            return nn.Parameter(values, requires_grad=False)
        is_norm_scale = len(spec.shape) == 1 and not name.endswith("bias")
        mean = 1 if is_norm_scale else 0
        return nn.Parameter(values + mean, requires_grad=spec.trained)

    model, _ = load_skeleton(workload.model, workload.config)
    set_weights(model, workload.graph.weights, make_weight)
    return model


def load_dummy_stages(workload: Workload, plan: Plan, pool: Tensor) -> tuple[list[nn.Module], dict[int, SegmentRunner]]:
    """Return a dummy model for each stage of `plan`, and a runner for each segment, in float32 with no recomputing."""
    plan = replace(
        plan, segments=tuple(replace(segment, recomputed_blocks=(), nested=False) for segment in plan.segments)
    )
    models = []
    runners = {}
    for stage in range(plan.stages):
        segment_indices = plan.segments_on(stage)
        held_names = workload.graph.parameter_names(plan.segments[index] for index in segment_indices)
        model = load_dummy_model(workload, pool, held_names)
        models.append(model)
        patched = patch_model(model, workload.graph, workload.task.lazy_logits)
        for index in segment_indices:
            runners[index] = SegmentRunner(patched, workload.graph, workload.task, plan, index, CPU, torch.float32)
    return models, runners


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether the norm of the difference is at most `tolerance` times that of `expected`."""
    return bool((actual - expected).norm() <= tolerance * expected.norm())
