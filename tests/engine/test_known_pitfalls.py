"""Mistakes in the numbers that users of other trainers have reported."""

import gc
import math

import pandas as pd
import psutil
import pytest
import torch

from raypipe import RunError
from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, observed, run, weights

TWO_STAGES = {"stages": 2, "cuts": ["transformer.h.2"]}  # each of which holds a copy of the tied embedding
MOMENTUM_AND_DECAY = {"momentum": 0.9, "weight_decay": 0.1, "lr": 0.1}  # these move a weight whose gradient is zero


def remove_labels(rows):
    return [row | {"labels": [-100] * len(row["input_ids"])} for row in rows]


@pytest.mark.parametrize("agg", [1, 2, 3, 4])
def test_micro_batches_with_3_and_300_labels_are_weighted_by_their_labels(settings_for, agg):
    rows = zoo.ragged_rows(3, shortest=4, longest=4) + zoo.ragged_rows(1, shortest=301, longest=301)
    settings = settings_for("gpt2", rows, batch=4, agg=agg, steps=2, optimizer={"clip": None})
    assert_matches(run(settings), reference.train(settings, rows))


@pytest.mark.parametrize(("batch", "agg", "stages"), [(10, 4, 2), (10, 10, 3), (10, 2, 4), (3, 1, 4)])
def test_uneven_and_short_batches_use_every_row_once(settings_for, rows, batch, agg, stages):
    steps = math.ceil(len(rows) / batch)
    settings = settings_for("llama", rows, batch=batch, agg=agg, stages=stages, steps=steps)
    result = run(settings)
    assert_matches(result, reference.train(settings, rows))
    assert result.steps["tokens"].sum() == sum(len(row["input_ids"]) for row in rows)
    assert result.steps["tokens"].iloc[-1] == len(rows[-1]["input_ids"])


def test_a_micro_batch_with_no_label_adds_nothing(settings_for, rows):
    rows = [*remove_labels(rows[:2]), rows[2], {"input_ids": [5]}]
    settings = settings_for("gpt2", rows, batch=4, agg=4, **TWO_STAGES)
    assert_matches(run(settings), reference.train(settings, rows))


def test_a_step_with_no_label_changes_no_weight(settings_for, rows):
    rows = rows[:10] + remove_labels(rows[10:20])
    one = run(settings_for("gpt2", rows, steps=1, optimizer=MOMENTUM_AND_DECAY, **TWO_STAGES))
    two = run(settings_for("gpt2", rows, steps=2, optimizer=MOMENTUM_AND_DECAY, **TWO_STAGES))
    assert_same_weights(two.path / "model", weights(one.path / "model"), tolerance=0)
    assert two.steps.notna().all().all()
    assert two.metrics["loss"] == one.metrics["loss"]


@pytest.mark.parametrize("count", [13, 200])
def test_each_evaluation_row_counts_once(settings_for, rows, count):
    eval_rows = zoo.ragged_rows(count, seed=1)
    settings = settings_for("gpt2", rows, eval_rows, batch=8, stages=3)
    expected = reference.evaluation_loss(reference.train(settings, rows).model, eval_rows)
    metrics = run(settings).metrics
    assert metrics["eval_loss"] == pytest.approx(expected, rel=1e-6)
    assert metrics["ppl"] == pytest.approx(math.exp(expected), rel=1e-5)


def test_tied_copies_stay_bit_identical_and_count_once_in_the_norm(settings_for, rows):
    copies = [[], []]

    def watch(pipeline):
        for stage, seen in zip(pipeline.stages, copies, strict=True):

            def step(*arguments, stage=stage, seen=seen, update=stage.optimizer.step):
                update(*arguments)
                seen.append(stage.weights.parameters["transformer.wte.weight"].detach().clone())

            stage.optimizer.step = step

    settings = settings_for("gpt2", rows, optimizer={"name": "adamw", "lr": 0.01, "eps": 1e-4}, **TWO_STAGES)
    result = run(settings, observed(watch))
    assert len(copies[0]) == 5
    assert all(torch.equal(first, second) for first, second in zip(*copies, strict=True))
    assert_matches(result, reference.train(settings, rows))


def test_clipping_uses_the_norm_over_all_stages(settings_for, rows):
    settings = settings_for("llama", rows, stages=3, steps=1, optimizer={"lr": 1.0, "clip": 0.05})
    result = run(settings)
    before = weights(settings["model"])
    after = weights(result.path / "model")
    assert math.hypot(*((after[key] - before[key]).norm() for key in before)) == pytest.approx(0.05, rel=1e-4)
    stage_norms = pd.read_parquet(result.path / "stages.parquet")["grad_norm"]
    assert math.hypot(*stage_norms) == pytest.approx(result.steps["grad_norm"][0])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_the_padding_mask_reaches_every_stage(settings_for, rows, model, side):
    def pad(values, filler):
        padding = [filler] * (26 - len(values))
        return padding + values if side == "left" else values + padding

    sequences = [row["input_ids"] for row in rows]
    rows = [{"input_ids": pad(ids, 7), "attention_mask": pad([1] * len(ids), 0)} for ids in sequences]
    settings = settings_for(model, rows, stages=4)
    assert_matches(run(settings), reference.train(settings, rows))


def test_end_tokens_are_learnt_when_they_are_also_the_pad_token(settings_for, saved):
    texts = ["for x in y", "while", "a longer line of text than those"]
    tokenizer = zoo.tokenizer()
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == zoo.END
    rows = [{"input_ids": [*tokenizer(text)["input_ids"], zoo.END]} for text in texts]
    settings = settings_for(saved("llama", with_tokenizer=True), [{"text": text} for text in texts], agg=1)
    result = run(settings)
    assert result.steps["labels"][0] == sum(len(row["input_ids"]) - 1 for row in rows)
    assert_matches(result, reference.train(settings, rows))


def test_recomputation_draws_the_same_dropout_masks(settings_for, rows):
    layout = {"stages": 3, "cuts": ["transformer.h.1", "transformer.h.3"], "alg": "1f1b"}
    kept = run(settings_for("gpt2-dropout", rows, recompute=False, **layout))
    recomputed = run(settings_for("gpt2-dropout", rows, recompute=True, **layout))
    assert_same_weights(recomputed.path / "model", weights(kept.path / "model"), tolerance=0)


@pytest.fixture
def poisoned(tmp_path):
    """A model for which token 1 overflows: its embedding is finite, and the loss of a row that holds it is not."""
    model = zoo.build("gpt2", tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.wte.weight[1, :2] = torch.tensor([3e38, -3e38])
    model.save_pretrained(tmp_path / "poisoned")
    return tmp_path / "poisoned"


def make_poisoned_rows(bad_steps, steps):
    """Return one row for each step. Those of `bad_steps` hold token 1."""
    return [{"input_ids": [5, 1 if step in bad_steps else 6, 7, step + 1]} for step in range(1, steps + 1)]


@pytest.mark.parametrize("optimizer", [{"momentum": 0.9}, {"name": "adamw", "lr": 0.01, "eps": 1e-4}])
def test_a_step_with_a_nan_loss_is_skipped_on_every_stage(settings_for, poisoned, optimizer, capsys):
    rows = make_poisoned_rows({1, 4}, 6)
    settings = settings_for(poisoned, rows, batch=1, agg=1, steps=6, optimizer=optimizer, stages=3)
    result = run(settings)
    assert list(result.steps["loss"].isna()) == [True, False, False, True, False, False]
    assert_same_weights(result.path / "model", reference.train(settings, rows, skip={1, 4}).model.state_dict())
    assert "Step 4 was skipped" in capsys.readouterr().err


def test_a_run_that_stays_nan_stops_names_the_step_and_keeps_its_good_checkpoint(settings_for, poisoned, tmp_path):
    rows = make_poisoned_rows(set(range(4, 41)), 40)
    settings = settings_for(poisoned, rows, batch=1, agg=1, steps=40, checkpoint={"every": 3, "keep": 1})
    with pytest.raises(RunError, match="since step 4"):
        run(settings)
    out = tmp_path / "run-0"
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-3"]
    assert not (out / "model").exists()
    assert len(pd.read_parquet(out / "steps.parquet")) == 13  # 3 good steps, and the 10 skipped ones that end a run


def test_weights_that_overflow_are_never_saved(settings_for, rows, tmp_path):
    with pytest.raises(RunError, match="step 1 some weights are not finite"):
        run(settings_for("gpt2", rows, steps=1, optimizer={"lr": 1e38, "weight_decay": 1e3}))
    assert not (tmp_path / "run-0/model").exists()
    assert not (tmp_path / "run-0/checkpoints").exists()


def test_a_step_asks_the_device_for_no_value(settings_for, rows):
    """On a GPU each such request would be a sync. The model's own code is free to make them."""

    def guard(pipeline):
        for stage in pipeline.stages:
            stage.optimizer.step = guarded(stage.optimizer.step)
            stage.meter.end_step = guarded(stage.meter.end_step)
            for op, handler in stage.executor._handlers.items():
                if op != "forward":
                    stage.executor._handlers[op] = guarded(handler)

    def guarded(function):
        def call(*arguments):
            with RecordOps():
                return function(*arguments)

        return call

    class RecordOps(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op)
            return op(*args, **(kwargs or {}))

    seen = set()
    run(settings_for("gpt2", rows, optimizer={"name": "adamw"}, **TWO_STAGES), observed(guard))
    assert torch.ops.aten._fused_adamw_.default in seen
    syncing_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [op for op in seen if syncing_tags.intersection(op.tags)]


def test_evaluating_first_works_and_does_not_change_the_training(settings_for, rows):
    eval_rows = zoo.ragged_rows(13, seed=1)
    settings = settings_for("gpt2-dropout", rows, eval_rows, eval_at_start=True, eval_every=2, **TWO_STAGES)
    evaluated = run(settings)
    plain = run(settings_for("gpt2-dropout", rows, **TWO_STAGES))
    assert list(evaluated.evals["step"]) == [0, 2, 4, 5]
    untrained = reference.evaluation_loss(zoo.build("gpt2-dropout"), eval_rows)
    assert evaluated.evals["eval_loss"][0] == pytest.approx(untrained, rel=1e-6)
    assert_same_weights(evaluated.path / "model", weights(plain.path / "model"), tolerance=0)


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps(settings_for, tmp_path):
    zoo.build("gpt2", n_layer=1).save_pretrained(tmp_path / "small")
    samples = []

    def watch(pipeline):
        meter = pipeline.stages[0].meter

        def end_step(number, *arguments, record=meter.end_step):
            record(number, *arguments)
            if number in (500, 2000):  # each ends a stretch, so the same is in flight
                gc.collect()
                tensors = sum(type(value) is torch.Tensor for value in gc.get_objects())
                samples.append((tensors, psutil.Process().memory_info().rss))

        meter.end_step = end_step

    settings = settings_for(tmp_path / "small", zoo.ragged_rows(4000), batch=2, agg=2, steps=2000, cuts=["lm_head"])
    run(settings | {"optimizer": {"name": "adamw"}}, observed(watch))
    (early_tensors, early_bytes), (late_tensors, late_bytes) = samples
    assert late_tensors <= early_tensors + 10
    assert late_bytes - early_bytes < 8 * 2**20  # the log's rows take about 2 MiB
