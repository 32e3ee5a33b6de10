"""Trying, on stand-in weights, the shortcuts that not every model allows: packing, and a cache for each segment."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from raypipe.data.batching import BatchShape
from raypipe.engine.job import Job
from raypipe.generation.segment_decoder import DecodeRequest, SegmentDecoder, has_plain_cache
from raypipe.messages import first_line
from raypipe.ops.randomness import isolated_rng
from raypipe.partition.units import UnitDispatcher
from raypipe.preflight.dummy_weights import dummy_weight_pool, load_dummy_model, load_dummy_stages
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.language_model import LanguageModel
from raypipe.transports.base import Message

_TOLERANCE = 2e-5


@torch.no_grad()
def why_not_packable(job: Job, task: LanguageModel) -> str:
    """Packed, two examples must get the logits that each gets alone, and the second none of the first's influence."""
    first, second = (
        task.sample_sequences(shape, padded=False)[-1] for shape in (BatchShape(1, 7, 4), BatchShape(2, 5, 3))
    )
    other = {name: np.roll(each, 1) if name.endswith("input_ids") else each for name, each in first.items()}
    with isolated_rng():
        units = UnitDispatcher(load_dummy_model(job, dummy_weight_pool(job), set(job.graph.weights)).eval())

        def logits(batch: MicroBatch) -> Tensor:
            return units.call_model(batch.inputs)["logits"][0]

        try:
            alone = [logits(task.assemble([each], labelled=False)) for each in (first, second)]
            together, changed = (logits(task.pack([[each, second]], CollateOptions())) for each in (first, other))
            tail = slice(len(alone[0]), None)
            is_apart = _close(together, torch.cat(alone), _TOLERANCE) and _close(changed[tail], together[tail], 1e-6)
            return task.why_unpackable() or ("" if is_apart else "its examples would affect each other")
        except Exception as error:
            return f"it does not take the inputs that keep examples apart ({first_line(error):.100})"


def supports_segment_caches(job: Job, plan: Plan) -> bool:
    """Whether a few steps of beam search give the same logits with a cache in each segment as with none."""
    with isolated_rng():
        models, passes = load_dummy_stages(job, plan, dummy_weight_pool(job))
    for model in models:
        model.eval()
    if job.graph.forbidden_cuts or not has_plain_cache(models[0]):
        return False
    ids = job.task.dummy_batch(BatchShape(2, 6, 3), padded=False).inputs["input_ids"].flatten().numpy()
    prompts, start = [ids[:6], ids[6:10]], ids[:2, None]
    orders = [
        DecodeRequest(0, start, None),
        *(
            DecodeRequest(None, ids[at : at + 4, None], np.array(each))
            for at, each in enumerate([(0, 0, 1, 1), (1, 0, 3, 3)])
        ),
    ]

    def logits(with_cache: bool) -> Tensor:
        lanes, found = [SegmentDecoder(passes[index], prompts, with_cache) for index in sorted(passes)], []
        for order in orders:
            inboxes: dict[int, dict[int, Message]] = defaultdict(dict)
            for index, lane in enumerate(lanes):
                messages, last = lane.advance(order, inboxes[index])
                for target, message in messages.items():
                    inboxes[target][index] = message
            found += [] if last is None else [last]
        return torch.cat(found)

    try:
        return _close(logits(True), logits(False), _TOLERANCE)
    except Exception:  # each architecture fails in its own way, and all can do without
        return False


def _close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())
