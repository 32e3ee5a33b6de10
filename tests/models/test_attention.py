"""Causal attention does without the mask of padding on the right, and with every other mask it keeps its results."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from transformers import masking_utils

from raypipe.engine.job import PROBE_SHAPE
from raypipe.engine.passes import forward_context
from raypipe.models.loading import CPU, load_skeleton
from raypipe.partition.tracing import trace_model
from raypipe.partition.units import UnitDispatcher
from raypipe.tasks.base import MicroBatch
from tests import reference, zoo
from tests.harness import assert_matches, job_of, observed, run

RIGHT_PADDED = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
INPUT_IDS = torch.arange(10, 22).view(2, 6)


class AttentionCall(NamedTuple):
    """The arguments of one call of torch's attention."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    is_causal: bool
    shares_keys: bool


@contextmanager
def recorded_attention():
    """Yield a list that gains an `AttentionCall` for each call of torch's attention."""
    calls = []
    attend = F.scaled_dot_product_attention

    def record(query, key, value, attn_mask=None, is_causal=False, enable_gqa=False, **options):
        calls.append(AttentionCall(query.detach(), key.detach(), value.detach(), attn_mask, is_causal, enable_gqa))
        return attend(query, key, value, attn_mask=attn_mask, is_causal=is_causal, enable_gqa=enable_gqa, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", record)
        yield calls


def pad_on_the_left(rows):
    """Return the rows with two tokens of padding before each."""
    padded = []
    for row in rows:
        ids = row["input_ids"]
        padded.append({"input_ids": [zoo.END] * 2 + ids, "attention_mask": [0] * 2 + [1] * len(ids)})
    return padded


def label_the_padding(rows):
    """Return the rows with three tokens after each that are masked out, and still have labels."""
    padded = []
    for row in rows:
        ids = row["input_ids"] + [7, 8, 9]
        padded.append({"input_ids": ids, "labels": ids, "attention_mask": [1] * (len(ids) - 3) + [0] * 3})
    return padded


@pytest.mark.sampled(2)
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_ragged_rows_train_and_are_evaluated_without_a_mask(settings_for, rows, model):
    eval_rows = zoo.ragged_rows(6, seed=1)
    settings = settings_for(model, rows, eval_rows, steps=1, agg=2, recompute=True)
    with recorded_attention() as calls:
        result = run(settings, observed(lambda pipeline: calls.clear()))
    assert {(call.mask, call.is_causal) for call in calls} == {(None, True)}
    expected = reference.train(settings, rows)
    assert_matches(result, expected)
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected.model, eval_rows), rel=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("change_rows", [label_the_padding, pad_on_the_left])
def test_rows_with_masks_of_their_own_keep_them_on_every_stage(settings_for, rows, change_rows):
    rows = change_rows(rows)
    settings = settings_for("llama", rows, steps=1, agg=2, cuts=["model.layers.2"])
    assert_matches(run(settings), reference.train(settings, rows))


def test_a_sliding_window_keeps_its_mask_beside_a_layer_that_needs_none():
    layer_types = ["sliding_attention", "full_attention"]
    model = zoo.build("qwen3", use_sliding_window=True, sliding_window=2, layer_types=layer_types)
    micro_batch = MicroBatch({"input_ids": INPUT_IDS, "attention_mask": RIGHT_PADDED}, {}, padding_is_unread=True)
    with recorded_attention() as calls, forward_context(micro_batch, CPU, torch.float32) as copy:
        logits = model(**copy.inputs, use_cache=False).logits
    assert [call.mask is None for call in calls] == [False, True]
    is_real = RIGHT_PADDED.bool()
    torch.testing.assert_close(logits[is_real], model(**micro_batch.inputs).logits[is_real])


def hide_first_token_in_place(mask):
    mask[:, 0] = 0
    return mask


@pytest.mark.parametrize("change_mask", [hide_first_token_in_place, torch.fliplr, lambda mask: mask[1:].expand(2, 6)])
def test_a_mask_that_the_model_has_changed_is_not_taken_for_the_padding(change_mask):
    model = zoo.build("llama")
    micro_batch = MicroBatch({"attention_mask": RIGHT_PADDED}, {}, padding_is_unread=True)
    with forward_context(micro_batch, CPU, torch.float32) as copy:
        mask = change_mask(copy.inputs["attention_mask"])
        logits = model(INPUT_IDS, attention_mask=mask, use_cache=False).logits
    assert torch.equal(logits, model(INPUT_IDS, attention_mask=mask, use_cache=False).logits)


def test_transformers_is_itself_in_other_threads_and_after_a_pass_that_failed():
    config = zoo.build("llama").config

    def gets_a_mask(attention_mask):
        return masking_utils.create_causal_mask(config, torch.zeros(2, 6, 16), attention_mask, None) is not None

    micro_batch = MicroBatch({"attention_mask": RIGHT_PADDED}, {}, padding_is_unread=True)
    with pytest.raises(ZeroDivisionError), forward_context(micro_batch, CPU, torch.float32) as copy:
        attention_mask = copy.inputs["attention_mask"]
        assert not gets_a_mask(attention_mask)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(gets_a_mask, attention_mask).result()
        raise ZeroDivisionError
    assert gets_a_mask(attention_mask)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", list(zoo.ARCHITECTURES))
def test_the_dry_run_gives_the_same_graph_with_and_without_the_mask(settings_for, rows, name):
    job = job_of(settings_for(name, rows))
    model, weights = load_skeleton(job.model, job.config)
    with forward_context(job.task.dummy_batch(PROBE_SHAPE, padded=True), CPU, torch.float32) as micro_batch:
        graph = trace_model(UnitDispatcher(model), weights, micro_batch.inputs, job.task.select_prediction)
    assert graph == job.graph
