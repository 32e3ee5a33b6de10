"""Checking that a model can generate with its key-value cache divided among the segments."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from raypipe.data.batching import BatchShape
from raypipe.data.examples import Array
from raypipe.engine.job import Job
from raypipe.engine.passes import SegmentRunner
from raypipe.generation.segment_decoder import DecodeRequest, SegmentDecoder, has_plain_cache
from raypipe.ops.randomness import isolated_rng
from raypipe.preflight.dummy_weights import is_close, load_dummy_stages, make_dummy_weight_pool
from raypipe.schedules.plan import Plan
from raypipe.transports.base import Message

_LOGITS_TOLERANCE = 2e-5


def supports_segment_caches(job: Job, plan: Plan) -> bool:
    """Return whether a few steps of beam search give the same logits with a cache in each segment as with none."""
    with isolated_rng():
        models, runners = load_dummy_stages(job, plan, make_dummy_weight_pool(job))
    for model in models:
        model.eval()
    if job.graph.forbidden_cuts or not has_plain_cache(models[0]):
        return False

    # Two prompts of different lengths start, expand into two beams each, and then have their beams reordered.
    token_ids = job.task.dummy_batch(BatchShape(2, 6, 3), padded=False).inputs["input_ids"].flatten().numpy()
    prompts = [token_ids[:6], token_ids[6:10]]
    requests = [
        DecodeRequest(new_micro_batch=0, tokens=token_ids[:2, None], parent_beams=None),
        DecodeRequest(new_micro_batch=None, tokens=token_ids[:4, None], parent_beams=np.array([0, 0, 1, 1])),
        DecodeRequest(new_micro_batch=None, tokens=token_ids[1:5, None], parent_beams=np.array([1, 0, 3, 3])),
    ]
    try:
        cached_logits = _decode(runners, prompts, requests, use_cache=True)
        uncached_logits = _decode(runners, prompts, requests, use_cache=False)
        return is_close(cached_logits, uncached_logits, _LOGITS_TOLERANCE)
    except Exception:  # each architecture fails in its own way, and all can generate without a cache
        return False


def _decode(
    runners: dict[int, SegmentRunner], prompts: list[Array], requests: list[DecodeRequest], use_cache: bool
) -> Tensor:
    """Take each request through all segments in turn, and return the logits of all of them."""
    decoders = [SegmentDecoder(runners[index], prompts, use_cache) for index in sorted(runners)]
    all_logits = []
    for request in requests:
        received: dict[int, dict[int, Message]] = defaultdict(dict)
        for index, decoder in enumerate(decoders):
            messages, logits = decoder.advance(request, received[index])
            for target, message in messages.items():
                received[target][index] = message
        if logits is not None:
            all_logits.append(logits)
    return torch.cat(all_logits)
