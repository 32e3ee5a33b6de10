"""The shapes of a job's micro-batches, from a sample of its steps."""

from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

import numpy as np

from raypipe.data.batching import BatchShape, RowImages
from raypipe.data.examples import Array
from raypipe.engine.job import Job
from raypipe.models import long_attention
from raypipe.ops import cpu_attention
from raypipe.tasks.builtin.image_text_to_text import ImageTextTask

_SAMPLED_STEPS = 64


class SampledShapes(NamedTuple):
    """What the planner knows of the micro-batches. The seed plays no part, so runs that differ in it share a plan."""

    typical: BatchShape
    largest: BatchShape
    step_sizes: list[tuple[float, ...]]
    """For each sampled step, the tokens of each micro-batch of its fullest replica, relative to `typical`."""
    mean_image_tokens: float = 0.0
    """The mean of `BatchShape.image_tokens`, over the micro-batches with and without images."""
    most_images: BatchShape | None = None
    """The micro-batch on which a vision tower has the most work, if any has images."""


def sample_shapes(job: Job, agg: int, replicas: int) -> SampledShapes:
    """Divide some full steps into micro-batches, as training will."""
    examples = job.train
    batcher = job.make_batcher(agg * replicas)
    full_step_size = min(job.config.batch, job.order.epoch_size)

    def find_shape(indices: Array) -> BatchShape:
        return batcher.shape(indices)._replace(images=_list_images(job, indices))

    steps = []
    for step in job.order.sample_steps(_SAMPLED_STEPS):
        if len(step) == full_step_size:
            steps.append([find_shape(micro_batch) for micro_batch in batcher.split_step(step)])
    shapes = [shape for step_shapes in steps for shape in step_shapes]

    rows, lengths, targets = np.array([shape[:3] for shape in shapes], np.int64).T
    mean_rows = max(1, round(rows.mean()))
    typical = BatchShape(
        rows=mean_rows,
        length=min(round((rows * lengths).mean() / mean_rows), int(lengths.max())),
        targets=min(round((rows * targets).mean() / mean_rows), int(targets.max())),
        images=_find_typical_images(shapes),
    )

    step_sizes = []
    for step_shapes in steps:
        sizes = [shape.tokens / typical.tokens for shape in step_shapes]
        fullest = max((sizes[replica::replicas] for replica in range(replicas)), key=sum)
        step_sizes.append((*fullest, *[0.0] * (agg - len(fullest))))

    # The sampled steps may have missed the longest example.
    longest_images = _list_images(job, np.array([examples.lengths.argmax()]))
    longest_example = BatchShape(1, examples.max_length, int(examples.target_counts.max()), longest_images)
    largest = max([*shapes, longest_example], key=lambda shape: shape.rows * (shape.length + shape.targets))
    most_images = max([*shapes, longest_example], key=attrgetter("image_tokens"))
    return SampledShapes(
        typical=_make_runnable(typical),
        largest=_make_runnable(largest),
        step_sizes=step_sizes,
        mean_image_tokens=fmean(shape.image_tokens for shape in shapes),
        most_images=_make_runnable(most_images) if most_images.images else None,
    )


def _list_images(job: Job, indices: Array) -> tuple[RowImages, ...]:
    return job.task.list_images(job.train, indices) if isinstance(job.task, ImageTextTask) else ()


def _find_typical_images(shapes: list[BatchShape]) -> tuple[RowImages, ...]:
    """Return the images of the median micro-batch among those that have any."""
    with_images = sorted((shape for shape in shapes if shape.images), key=attrgetter("image_tokens"))
    return with_images[len(with_images) // 2].images if with_images else ()


def list_costly_shapes(job: Job, shape: BatchShape) -> list[BatchShape]:
    """Return shapes in which as many packed tokens as `shape` has may take more memory than they do in `shape`.

    Attention that keeps its weights takes more for each token of a longer example, up to the length at which it
    begins to compute them again. Other attention takes the same in any shape.
    """
    if not job.auto_packed_width:
        return []
    limits = [long_attention.MAX_WHOLE_LENGTH]
    if job.config.device == "cpu":
        limits.append(cpu_attention.MAX_KEPT_LENGTH)
    lengths = job.train.lengths
    shapes = []
    for length in {int(lengths[lengths <= min(limit, shape.tokens)].max(initial=0)) for limit in limits} - {0}:
        targets = min(shape.targets * length // shape.length, length)
        shapes.append(_make_runnable(BatchShape(shape.tokens // length, length, targets)))
    return shapes


def _make_runnable(shape: BatchShape) -> BatchShape:
    """Return `shape` with the two tokens and one target that a dummy batch needs at least."""
    return BatchShape(int(shape.rows), max(int(shape.length), 2), max(int(shape.targets), 1), shape.images)
