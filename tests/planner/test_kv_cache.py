"""The planner counts the key-value caches that generating fills."""

import pytest

from raypipe.generation.segment_decoder import SegmentDecoder
from raypipe.planner.kv_cache import CacheSizes
from tests import zoo
from tests.harness import evaluate, observed


def list_layer_bytes(decoder):
    cache = decoder._cache
    caches = [cache.self_attention_cache, cache.cross_attention_cache] if decoder._has_encoder else [cache]
    layers = zip(*(each.layers for each in caches), strict=True)
    return [sum(2 * part.keys.untyped_storage().nbytes() for part in layer) for layer in layers]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("model", "beams"), [("llama", 1), ("gpt2", 3), ("gemma2", 1), ("t5", 2)])
def test_the_count_is_close_above_the_real_caches(settings_for, monkeypatch, model, beams):
    task = "seq2seq" if model == "t5" else "causal_lm"
    rows = [row | {"labels": [5, 2]} if model == "t5" else row for row in zoo.ragged_rows(12, shortest=20, longest=20)]
    generate = {"min_new_tokens": 40, "max_new_tokens": 40, "num_beams": beams}
    settings = settings_for(model, rows, rows, task=task, generate=generate, batch=6, agg=2, stages=1)

    sizes = []
    advance = SegmentDecoder.advance

    def measure(decoder, *arguments):
        result = advance(decoder, *arguments)
        if decoder._cache is not None:
            sizes.append(list_layer_bytes(decoder))
        return result

    monkeypatch.setattr(SegmentDecoder, "advance", measure)
    stages = []
    evaluate(settings, observed(lambda pipeline: stages.extend(pipeline.stages)))
    counted = CacheSizes(stages[0].job, 2).count_stage_bytes(stages[0].plan, 0)
    peaks = [max(layer) for layer in zip(*sizes, strict=True)]
    assert 1 <= counted / (sum(peaks) + max(peaks)) <= 1.05


def test_a_plan_that_generates_needs_more_memory_and_takes_smaller_micro_batches_to_fit(settings_for):
    rows = zoo.ragged_rows(64, longest=4)
    settings = settings_for("llama", rows, rows, batch=64, agg=None, cuts=["model.layers.2"])

    def plan_of(**changes):
        plans = []

        def stop(pipeline):
            plans.append(pipeline.stages[0].plan)
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            evaluate(settings | changes | {"out": f"{settings['out']}-{len(changes)}"}, observed(stop))
        return plans[0]

    plain, generating = plan_of(), plan_of(generate={"max_new_tokens": 300})
    # Two micro-batches of 16 rows are under way, in two layers with 8 values in a key and in a value, and one copy.
    expected = (2 * 2 + 1) * 16 * 304 * 16 * 4
    assert generating.forecast[0].memory - plain.forecast[0].memory == expected
    limit = max(stage.memory for stage in generating.forecast) - expected // 3
    assert plan_of(generate={"max_new_tokens": 300}, memory=limit).agg == 2 * generating.agg
