"""The shapes of a run's micro-batches. The seed plays no part, so runs that differ in it alone share a plan."""

import numpy as np

from raypipe.data.batching import BatchShape, MicroBatcher, sampled_steps
from raypipe.engine.job import Job

_SAMPLED_STEPS = 64


def typical_and_largest(job: Job, parts: int) -> tuple[BatchShape, BatchShape]:
    """For steps in `parts` micro-batches."""
    rows, batch, batching = job.train, job.config.batch, MicroBatcher(job.config, job.train, parts)
    steps = [step for step in sampled_steps(len(rows), batch, _SAMPLED_STEPS) if len(step) == min(batch, len(rows))]
    sizes = np.array([batching.shape(group) for step in steps for group in batching.split_step(step)], np.int64)
    count = max(1, round(sizes[:, 0].mean()))
    length, targets = (round((sizes[:, 0] * sizes[:, column]).mean() / count) for column in (1, 2))
    typical = BatchShape(count, min(length, int(sizes[:, 1].max())), min(targets, int(sizes[:, 2].max())))

    worst = BatchShape(*sizes[np.argmax(sizes[:, 0] * (sizes[:, 1] + sizes[:, 2]))].tolist())
    alone = BatchShape(1, rows.longest, int(rows.target_counts.max()))
    largest = max(worst, alone, key=lambda shape: shape.rows * (shape.length + shape.targets))
    return _usable(typical), _usable(largest)


def _usable(shape: BatchShape) -> BatchShape:
    return BatchShape(shape.rows, max(shape.length, 2), max(shape.targets, 1))
