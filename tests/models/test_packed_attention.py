"""Examples that share a row get the results of the plain loop, whether or not the user asked for packing."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raypipe.console.display import Display
from raypipe.engine.passes import forward_context
from raypipe.engine.stage import Stage
from raypipe.models import long_attention, packed_attention
from raypipe.models.loading import CPU
from raypipe.planner.choose import choose_plan
from raypipe.planner.hardware import DescribedHardware
from raypipe.tasks.base import MicroBatch
from tests import reference, zoo
from tests.engine.test_precision import flatten_update
from tests.engine.test_qlora import assert_trains_like
from tests.harness import assert_matches, assert_same_weights, job_of, observed, prepared_of, run, weights
from tests.models import test_long_attention
from tests.models.test_attention import pad_on_the_left, recorded_attention
from tests.quantized import LORA, save_model

LONG_ROWS = zoo.ragged_rows(20, shortest=30, longest=170)
NO_PACKING = {"data.auto_pack": False}
MODELS = {
    "causal": ("llama", {"num_hidden_layers": 1}),
    "eager": ("llama", {"num_hidden_layers": 1, "attn_implementation": "eager"}),
    "sliding window": ("gemma2", {"sliding_window": 6}),
}


@pytest.fixture
def no_whole_mask(monkeypatch):
    monkeypatch.setattr(packed_attention.PackedMask, "materialize", lambda mask: pytest.fail("the mask was built"))


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=8, deadline=None)
@given(cuts=st.lists(st.sets(st.integers(1, 29), max_size=6), min_size=1, max_size=2))
def test_each_example_gets_the_logits_that_it_gets_alone(kind, cuts):
    name, changes = MODELS[kind]
    model = zoo.build(name, **changes)
    input_ids = torch.randint(1, zoo.VOCABULARY, (len(cuts), 30))
    examples = [row.tensor_split(sorted(row_cuts)) for row, row_cuts in zip(input_ids, cuts, strict=True)]
    position_ids = torch.stack([torch.cat([torch.arange(len(ids)) for ids in row]) for row in examples])
    expected = torch.stack([torch.cat([model(ids[None]).logits[0] for ids in row]) for row in examples])

    micro_batch = MicroBatch({"input_ids": input_ids, "position_ids": position_ids, "use_cache": False}, {})
    with pytest.MonkeyPatch.context() as patch, forward_context(micro_batch, CPU, torch.float32) as copy:
        patch.setattr(packed_attention, "MAX_SHARED_LENGTH", 7)
        patch.setattr(long_attention, "MAX_WHOLE_LENGTH", 12)
        patch.setattr(packed_attention.PackedMask, "materialize", lambda mask: pytest.fail("the mask was built"))
        torch.testing.assert_close(model(**copy.inputs).logits, expected)


def test_long_examples_are_packed_unasked_and_attention_sees_each_alone(settings_for):
    rows = zoo.ragged_rows(10, shortest=65, longest=150)
    settings = settings_for("llama", rows, steps=1, agg=5)
    with recorded_attention() as calls:
        result = run(settings, observed(lambda pipeline: calls.clear()))
    assert {call.mask for call in calls} == {None}
    shapes = sorted((len(call.query), call.query.shape[2]) for call in calls)
    assert shapes == sorted((1, len(row["input_ids"])) for row in rows * 4)  # once in each of the four blocks
    assert_matches(result, reference.train(settings, rows))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("changes", [{}, {"recompute": True}, {"replicas": 2, "agg": 2}, {"agg": 1}])
@pytest.mark.parametrize("model", ["gemma2", "qwen3", "mixtral", "gpt2"])
def test_packing_unasked_gives_the_plain_loop(settings_for, no_whole_mask, model, changes):
    settings = settings_for(model, LONG_ROWS, LONG_ROWS[:3], steps=3, **changes)
    assert job_of(settings).auto_packed_width == zoo.POSITIONS
    result = run(settings)
    expected = reference.train(settings, LONG_ROWS)
    assert_matches(result, expected)
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected.model, LONG_ROWS[:3]), 1e-5)


def test_adapters_train_on_packed_rows_as_peft_does(settings_for):
    settings = settings_for("llama", LONG_ROWS, steps=3, lora=LORA)
    assert job_of(settings).auto_packed_width
    assert_trains_like(settings, LONG_ROWS, lambda: reference.load(settings["model"]))


@pytest.mark.extended
def test_an_asynchronous_run_keeps_its_micro_batches(settings_for):
    packed = run(settings_for("llama", LONG_ROWS, alg="pipedream", agg=2, cuts=["model.layers.2"]))
    padded = run(settings_for("llama", LONG_ROWS, alg="pipedream", agg=2, cuts=["model.layers.2"]) | NO_PACKING)
    assert_same_weights(packed.path / "model", weights(padded.path / "model"))


def test_in_bf16_the_cuts_and_recomputing_change_no_bit_and_the_error_is_that_of_autocast(settings_for):
    settings = settings_for("llama", LONG_ROWS, steps=1, precision="bf16", cuts=["model.layers.1"])
    trained = weights(run(settings).path / "model")
    other = run(settings_for("llama", LONG_ROWS, steps=1, precision="bf16", cuts=["model.layers.3"], recompute=True))
    assert_same_weights(other.path / "model", trained, tolerance=0)

    exact = reference.train(settings, LONG_ROWS).model.state_dict()
    autocast = reference.train(settings, LONG_ROWS, autocast=torch.bfloat16, parts=4).model.state_dict()
    assert flatten_update(trained, exact).norm() < 1.5 * flatten_update(autocast, exact).norm()


_DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("name", "model_changes", "changes"),
    [
        ("llama-dropout", {}, {}),
        ("llama", {}, {"lora": {"dropout": 0.1}}),
        ("llama", _DYNAMIC_ROPE, {}),
        ("mixtral", {"output_router_logits": True}, {}),
        ("mixtral", {"router_jitter_noise": 0.1}, {}),
        ("llama", {"attn_temperature_tuning": True}, {}),  # Llama 4's setting
        ("mamba", {}, {}),
        ("bloom", {}, {}),
    ],
)
def test_examples_stay_padded_where_packing_would_change_the_result(
    settings_for, tmp_path, name, model_changes, changes
):
    folder = save_model(tmp_path / "model", name, **model_changes)
    assert job_of(settings_for(folder, LONG_ROWS, **changes)).auto_packed_width is None


@pytest.mark.parametrize("lengths", [(900, 100, 100, 100), (1000, 1000, 1400)])
def test_the_forecast_covers_attention_that_keeps_its_scores(settings_for, tmp_path, lengths):
    folder = test_long_attention.save_model(tmp_path / "model", "own scores", max_position_embeddings=4096)
    rows = [{"input_ids": [5] * length} for length in lengths]
    job = job_of(settings_for(folder, rows, batch=len(rows), agg=1, stages=1, alg="1f1b"))
    plan = choose_plan(job, DescribedHardware(job))
    stage = Stage(job, plan, 0, CPU, transport=None)
    saved = {}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        list(stage.train(range(1, 2)))
    assert job.auto_packed_width
    assert sum(saved.values()) < plan.forecast[0].activation_memory < 4 * sum(saved.values())


def test_packing_can_be_turned_off_and_a_run_says_why_it_is_not_packed(settings_for):
    assert job_of(settings_for("llama", LONG_ROWS) | NO_PACKING).auto_packed_width is None
    said = []
    display = Display()
    display.info = said.append
    prepared_of(settings_for("llama-dropout", LONG_ROWS), display)
    assert any("not packed, since packing would change what dropout draws" in line for line in said)


def test_a_run_with_next_to_no_padding_says_nothing_about_packing(settings_for):
    rows = [{"input_ids": [5] * length} for length in [80] * 15 + [70]]
    said = []
    display = Display()
    display.info = said.append
    prepared_of(settings_for("llama-dropout", rows), display)
    assert said
    assert not any("not packed" in line for line in said)


def test_examples_with_masks_of_their_own_stay_padded(settings_for):
    assert job_of(settings_for("llama", pad_on_the_left(LONG_ROWS))).auto_packed_width is None
