"""The memory of the key-value caches with which a job generates, from the model's config."""

import math
from typing import Any

from raypipe.data.examples import ExampleTable
from raypipe.engine.job import Job
from raypipe.generation.search import build_generation_config, find_default_new_tokens
from raypipe.partition.units import is_block_name
from raypipe.schedules.plan import Plan

_BYTES_PER_VALUE = 4
"""Under autocast too, some models' rotary embeddings leave the keys in float32, and the values then follow them."""


class CacheSizes:
    """What the caches of the longest prompts take in each unit, once they have generated all that they may."""

    def __init__(self, job: Job, micro_batch_count: int) -> None:
        """`micro_batch_count` is the number of micro-batches in an evaluation's batch, over all replicas."""
        sets = [examples for examples in job.evals.values() if job.task.generates(examples)]
        self._rows_per_micro_batch = math.ceil((job.config.eval_batch or job.config.batch) / micro_batch_count)
        self._row_count = max(map(len, sets), default=0)
        by_set = [_count_bytes_per_row(job, examples) for examples in sets]
        self._bytes_per_row = [max(sizes) for sizes in zip(*by_set, strict=True)]

    def count_stage_bytes(self, plan: Plan, stage: int) -> int:
        """Return the bytes on one stage. As many micro-batches are under way as the plan has segments."""
        sizes = []
        for segment in plan.segments:
            if segment.stage == stage:
                sizes += self._bytes_per_row[segment.first : segment.end]
        rows = min(self._row_count, self._rows_per_micro_batch * len(plan.segments))
        growing_copy = max(sizes, default=0) * min(rows, self._rows_per_micro_batch)  # a layer's cache grows by a copy
        return sum(sizes) * rows + growing_copy


def _count_bytes_per_row(job: Job, examples: ExampleTable) -> list[int]:
    """Return each unit's bytes for one prompt with all its beams. A block's cache counts for its first half."""
    model: Any = job.model
    config = model.config.get_text_config(decoder=True)
    has_encoder = model.config.is_encoder_decoder
    default_new_tokens = find_default_new_tokens(job.config, examples)
    settings = build_generation_config(model, job.config, default_new_tokens, examples.max_length)
    length = examples.max_length + settings.max_new_tokens  # with an encoder, cross-attention holds the prompt's part
    layer_types = iter(getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None)
    default_type = "sliding_attention" if window else "full_attention"

    # The layers of Gemma 4 differ in the size of their heads.
    layer_configs = iter(config.per_layer_config if getattr(config, "is_heterogeneous", False) else ())
    values_per_token = 0

    sizes = []
    for unit in job.graph.units:
        tokens = 0
        is_in_decoder = not unit.needs_images and (not has_encoder or "decoder" in unit.module)
        if is_block_name(unit.module) and not unit.begins_with and is_in_decoder:
            layer_type = next(layer_types, default_type)
            values_per_token = _count_values_per_token(next(layer_configs, config))
            if layer_type == "sliding_attention" and window:
                tokens = min(length, max(examples.max_length, window))  # the first pass keeps the whole prompt
            elif layer_type != "linear_attention":
                tokens = length
        sizes.append(tokens * (settings.num_beams or 1) * values_per_token * _BYTES_PER_VALUE)
    return sizes


def _count_values_per_token(config: Any) -> int:
    """Return the size of a token's key and value in one layer. A model without attention has none."""
    query_heads = getattr(config, "num_attention_heads", None)
    if not isinstance(query_heads, int):
        return 0
    heads = getattr(config, "num_key_value_heads", None) or query_heads
    size = getattr(config, "head_dim", None) or getattr(config, "d_kv", None) or config.hidden_size // query_heads
    key_size = getattr(config, "qk_head_dim", None) or size
    return int(heads * (key_size + (getattr(config, "v_head_dim", None) or size)))
