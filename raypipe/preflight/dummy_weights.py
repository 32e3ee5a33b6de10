"""Models for trial runs. Their weights are windows on one block of random numbers, so a trial needs the memory of the
largest weight, and not that of the model."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from raypipe.engine.job import Job
from raypipe.engine.passes import SegmentRunner
from raypipe.models.loading import CPU, as_ghost, load_skeleton, set_weights
from raypipe.models.patches import patch_model
from raypipe.ops.randomness import derive_seed
from raypipe.partition.graph import WeightSpec
from raypipe.schedules.plan import Plan

_PERIOD = 1_000_003
_SMALL_WEIGHT = 1 << 16  # only these get gradients, which is enough to show that gradients cross every cut


def dummy_weight_pool(job: Job) -> Tensor:
    largest = max(weight.numel for weight in job.graph.weights.values())
    return (torch.randn(min(_PERIOD, 2 * largest)) * 0.03).repeat(largest // _PERIOD + 2)


def load_dummy_model(job: Job, pool: Tensor, own: set[str]) -> nn.Module:
    def make(name: str, weight: WeightSpec) -> Tensor:
        weight = weight._replace(dtype=torch.float32) if weight.dtype in (torch.bfloat16, torch.float16) else weight
        if name not in own:
            return as_ghost(weight, CPU)
        start = derive_seed(name) % min(_PERIOD, len(pool) - weight.numel)
        values = pool[start : start + weight.numel].view(weight.shape).to(weight.dtype)
        if weight.numel > _SMALL_WEIGHT or not values.is_floating_point():
            return nn.Parameter(values, requires_grad=False)
        return nn.Parameter(values + (len(weight.shape) == 1 and not name.endswith("bias")), weight.trained)

    model, _ = load_skeleton(job.model, job.config)
    set_weights(model, job.graph.weights, make)
    return model


def load_dummy_stages(job: Job, plan: Plan, pool: Tensor) -> tuple[list[nn.Module], dict[int, SegmentRunner]]:
    """Each stage's model, and each segment's passes."""
    plan = replace(plan, segments=tuple(replace(each, recompute=False) for each in plan.segments))
    models, passes = [], dict[int, SegmentRunner]()
    for stage in range(plan.stages):
        own = plan.segments_on(stage)
        models.append(load_dummy_model(job, pool, job.graph.parameters(plan.segments[index] for index in own)))
        units, _ = patch_model(models[-1], job.graph, job.task.lazy_logits)
        passes |= {index: SegmentRunner(units, job.graph, job.task, plan, index, CPU, torch.float32) for index in own}
    return models, passes
