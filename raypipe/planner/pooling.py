"""Finding the units of whose output the loss reads one token a row, as in a classifier's last block."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from raypipe.engine.job import PROBE_SHAPE, Job
from raypipe.models.loading import CPU
from raypipe.ops.randomness import isolated_rng
from raypipe.partition.output_specs import leaves
from raypipe.partition.segment import SegmentModel
from raypipe.partition.units import UnitDispatcher
from raypipe.preflight.dummy_weights import dummy_weight_pool, load_dummy_model
from raypipe.preflight.split import is_small_enough_to_verify


def pooled_units(job: Job) -> set[int]:
    """On a CPU their backward passes cost next to nothing, since products leave rows of zeros out."""
    found: set[int] = set()

    def note(index: int, gradient: Tensor | None) -> None:
        if gradient is not None and int(gradient.any(2).sum()) == len(gradient):
            found.add(index)

    def observe(index: int, output: Any) -> None:
        first = next(leaves(output))
        if type(first) is Tensor and first.ndim == 3 and first.shape[1] > 1 and first.requires_grad:
            first.register_hook(lambda gradient: note(index, gradient))

    if job.train.target_counts.max() > 1 or not job.graph.units_needing_grad or not is_small_enough_to_verify(job):
        return found
    with isolated_rng(), torch.enable_grad(), suppress(Exception):  # not every model runs on made-up weights
        units = UnitDispatcher(load_dummy_model(job, dummy_weight_pool(job), set(job.graph.weights)))
        whole, batch = (
            SegmentModel(units, job.graph, 0, len(job.graph.units), CPU),
            job.task.dummy_batch(PROBE_SHAPE, False),
        )
        whole.observe = observe
        objective = job.task.loss(
            job.task.prediction(whole(batch.inputs, [], {}, 0).result), batch.labels, 1.0
        ).objective
        assert objective is not None
        objective.backward()
    return found
