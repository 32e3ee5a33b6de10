"""Attention on long rows. Its limits are scaled down here, so that rows of a few dozen tokens count as long."""

import pytest
import torch
import transformers

from raypipe.data.batching import BatchShape
from raypipe.models import long_attention
from raypipe.planner.measure import measure_counts
from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, job_of, run, weights

CPU = torch.device("cpu")
_GPT_OSS = {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 6}
MODELS = {
    "sliding window": ("mistral", {"sliding_window": 6}),
    "own scores": ("gpt_oss", _GPT_OSS),
    "capped scores": ("gemma2", {"sliding_window": 6}),
    "plain": ("llama", {}),
}


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(long_attention, "MAX_WHOLE_LENGTH", 8)
    monkeypatch.setattr(long_attention, "FUSED_CHUNK_LENGTH", 7)
    monkeypatch.setattr(long_attention, "UNFUSED_CHUNK_LENGTH", 5)
    monkeypatch.setattr(long_attention.LazyMask, "materialize", lambda mask: pytest.fail("the mask was built whole"))


def save_model(folder, kind, **changes):
    model_type, settings = MODELS[kind]
    sizes = zoo.ARCHITECTURES["llama"][1] | {"vocab_size": zoo.VOCABULARY, "num_hidden_layers": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.sampled(3)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", ["sliding window", "own scores", "capped scores"])
def test_attention_in_chunks_gives_the_plain_loop(settings_for, tmp_path, rows, short_limits, kind, recompute):
    settings = settings_for(save_model(tmp_path / "model", kind), rows, recompute=recompute)
    assert_matches(run(settings), reference.train(settings, rows))


def test_packed_rows_give_the_plain_loop(settings_for, rows, short_limits):
    settings = settings_for("llama", rows)
    packed = run(settings | {"data": settings["data"] | {"pack": True, "max_length": 48}})
    assert_matches(packed, reference.train(settings, rows))


@pytest.mark.extended
def test_an_encoder_with_padding_gives_the_plain_loop(settings_for, tiny, short_limits):
    rows = zoo.task_rows("classification", 30)
    settings = settings_for(tiny("classification"), rows, task="classification")
    assert_matches(run(settings), reference.train(settings, rows))


@pytest.mark.extended
def test_dropout_in_chunks_is_causal_and_is_drawn_again_alike(settings_for, tmp_path, rows, short_limits):
    almost_none = settings_for(save_model(tmp_path / "almost", "plain", attention_dropout=1e-9), rows)
    assert_matches(run(almost_none), reference.train(almost_none, rows))
    kept, recomputed = (run(settings_for("llama-dropout", rows, recompute=choice)) for choice in (False, True))
    assert_same_weights(recomputed.path / "model", weights(kept.path / "model"), tolerance=0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", list(MODELS))
def test_memory_grows_with_the_length_and_not_with_its_square(settings_for, tmp_path, rows, kind):
    folder = save_model(
        tmp_path / "model", kind, max_position_embeddings=16384, attention_dropout=0.1 * (kind == "plain")
    )
    job = job_of(settings_for(folder, rows))

    def count_peak(length):
        counts = measure_counts(job, BatchShape(1, length, 1), CPU)
        return sum(unit.saved_bytes for unit in counts) + max(unit.scratch_bytes for unit in counts)

    assert count_peak(6144) < 2.1 * count_peak(3072)
