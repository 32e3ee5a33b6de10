"""The planner measures attention on the path that training takes."""

import pytest
import torch

from raypipe.data.batching import BatchShape
from raypipe.planner.measure import measure_counts
from tests import zoo
from tests.harness import job_of, observed, run
from tests.models.test_attention import pad_on_the_left, recorded_attention

CPU = torch.device("cpu")
EVEN_ROWS = zoo.ragged_rows(8, shortest=12, longest=12)
CASES = {
    "ragged": (zoo.ragged_rows(8), {}, False),
    "padded on the left": (pad_on_the_left(EVEN_ROWS), {}, True),
    "packed": (EVEN_ROWS, {"data.pack": True}, True),
    "packed one to a row": (EVEN_ROWS, {"data.pack": True, "data.max_length": 20}, False),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", list(CASES))
def test_the_sample_has_a_mask_if_training_has_one(settings_for, case):
    rows, changes, has_mask = CASES[case]
    settings = settings_for("qwen3", rows, batch=8, agg=2, steps=1) | changes
    with recorded_attention() as trained:
        run(settings, observed(lambda pipeline: trained.clear()))
    job = job_of(settings)
    with recorded_attention() as measured:
        measure_counts(job, BatchShape(rows=1, length=20, targets=19), CPU)
    assert {call.mask is not None for call in trained} == {has_mask}
    assert {call.mask is not None for call in measured} == {has_mask}


@pytest.mark.parametrize(("precision", "repeats_keys"), [("fp32", True), ("bf16", False)])
def test_a_described_gpu_is_counted_with_repeated_keys_where_flash_attention_cannot_run(
    settings_for, tmp_path, monkeypatch, precision, repeats_keys
):
    zoo.build("qwen3", num_attention_heads=4, num_key_value_heads=2).save_pretrained(tmp_path / "model")
    job = job_of(settings_for(tmp_path / "model", EVEN_ROWS, device="cuda", precision=precision))
    shape = BatchShape(rows=2, length=12, targets=11)
    counted = measure_counts(job, shape, CPU)
    monkeypatch.setattr("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *arguments: False)
    counted_with_repeats = measure_counts(job, shape, CPU)
    saved_bytes = [sum(unit.saved_bytes for unit in units) for units in (counted, counted_with_repeats)]
    assert (saved_bytes[0] == saved_bytes[1]) == repeats_keys
