"""A correction to the planner's timings that only CPUs need. Nothing here runs for a GPU.

On a CPU, our linear layers leave rows of zeros out of products. A classifier's loss reads one token of each row, so
the gradient of its last block is zero for all other tokens, and that block's backward pass costs next to nothing. The
profiler has to time such units with a gradient like the real one, or it would overestimate them.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raypipe.engine.job import PROBE_SHAPE, Job
from raypipe.models.loading import CPU
from raypipe.ops.randomness import isolated_rng
from raypipe.partition.output_specs import leaves
from raypipe.partition.segment import SegmentModel
from raypipe.partition.units import UnitDispatcher
from raypipe.preflight.cuts import is_small_enough_to_verify
from raypipe.preflight.dummy_weights import load_dummy_model, make_dummy_weight_pool


def find_pooled_units(job: Job) -> set[int]:
    """Return the units of whose output the loss reads just one token in each row.

    They are found by running the whole model forward and back on dummy weights.
    """
    has_one_target_per_row = job.train.target_counts.max() <= 1
    if not has_one_target_per_row or not job.graph.units_needing_grad or not is_small_enough_to_verify(job):
        return set()
    pooled: set[int] = set()

    def check_gradient(unit: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        tokens_with_gradient = int(gradient.any(2).sum())
        if tokens_with_gradient == len(gradient):
            pooled.add(unit)

    def watch_output(unit: int, output: Any) -> None:
        hidden = next(leaves(output))
        if type(hidden) is Tensor and hidden.ndim == 3 and hidden.shape[1] > 1 and hidden.requires_grad:
            hidden.register_hook(partial(check_gradient, unit))

    with isolated_rng(), torch.enable_grad(), suppress(Exception):  # not every model runs on dummy weights
        dispatcher = UnitDispatcher(load_dummy_model(job, make_dummy_weight_pool(job), set(job.graph.weights)))
        whole_model = SegmentModel(dispatcher, job.graph, 0, len(job.graph.units), CPU)
        whole_model.observe = watch_output
        batch = job.task.dummy_batch(PROBE_SHAPE, padded=False)
        prediction = job.task.select_prediction(whole_model(batch.inputs, specs=[], received={}, seed=0).result)
        objective = job.task.compute_loss(prediction, batch.labels, 1.0).objective
        assert objective is not None
        objective.backward()
    return pooled
