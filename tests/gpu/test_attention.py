"""On a GPU, attention gets arguments that a fused kernel accepts."""

import pytest
import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from tests import reference, zoo
from tests.harness import assert_matches, observed, run
from tests.models.test_attention import recorded_attention

pytestmark = pytest.mark.gpu


def record_a_step(settings):
    """Return the calls of attention in a run on a GPU, without those of the checks before it."""
    with recorded_attention() as calls:
        run(settings | {"device": "cuda", "steps": 1, "agg": 2})
    return [call for call in calls if call.query.is_cuda]


@pytest.mark.parametrize(("model", "dtype"), [("llama", "bf16"), ("qwen3", "fp16"), ("gpt2", "bf16")])
def test_ragged_rows_in_half_precision_suit_flash_attention(settings_for, rows, model, dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs compute capability 8.0")
    calls = record_a_step(settings_for(model, rows, precision=dtype))
    assert {(call.mask, call.is_causal, call.shares_keys) for call in calls} == {(None, True, model != "gpt2")}
    for call in calls:
        operands = [tensor.to(call.value.dtype) for tensor in (call.query, call.key, call.value)]  # as autocast does
        assert can_use_flash_attention(SDPAParams(*operands, call.mask, 0.0, call.is_causal, call.shares_keys))


@pytest.mark.parametrize(("precision", "capability"), [("fp32", (8, 6)), ("fp16", (7, 5))])
def test_keys_are_repeated_where_flash_attention_cannot_run(settings_for, rows, monkeypatch, precision, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    calls = record_a_step(settings_for("llama", rows, precision=precision))
    assert {(call.mask, call.shares_keys, call.key.shape == call.query.shape) for call in calls} == {
        (None, False, True)
    }


def test_packed_rows_give_the_plain_loop(settings_for, rows):
    settings = settings_for("llama", rows, steps=2, device="cuda", precision="fp32") | {"data.pack": True}
    assert_matches(run(settings), reference.train(settings, rows, "cuda"))


def test_examples_that_are_packed_unasked_need_no_mask_and_give_the_plain_loop(settings_for):
    rows = zoo.ragged_rows(10, shortest=65, longest=150)
    settings = settings_for("qwen3", rows, steps=2, agg=5, device="cuda", precision="fp32")
    with recorded_attention() as calls:
        result = run(settings, observed(lambda pipeline: calls.clear()))
    assert {(call.mask, len(call.query)) for call in calls} == {(None, 1)}
    assert_matches(result, reference.train(settings, rows, "cuda"))
