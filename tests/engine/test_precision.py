"""bf16 and fp16 are torch's autocast over float32 weights."""

from functools import partial

import pytest
import torch

from tests import reference, zoo
from tests.harness import assert_same_weights, observed, run, weights
from tests.unrounded import leave_weight_grads_unrounded

TWO_STAGES = {"stages": 2, "cuts": ["model.layers.2"]}

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def flatten_update(after, before):
    """Return the change from one state dict to another as a single vector."""
    return torch.cat([(after[name].cpu() - before[name]).flatten() for name in before])


@pytest.mark.parametrize("model", ["llama", "gemma2"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_autocast_over_the_same_micro_batches(settings_for, model, precision):
    assert_follows_autocast(settings_for, model, precision, "cpu")


def assert_follows_autocast(settings_for, model, precision, device):
    """Check that one step is much nearer to a plain loop under autocast than that loop is to one in float32."""
    rows = zoo.ragged_rows(8, shortest=12, longest=12)
    settings = settings_for(model, rows, batch=8, steps=1, precision=precision, loss_scale=1024, alg="zero_bubble")
    result = run(settings | {"device": device})
    prepare = partial(leave_weight_grads_unrounded, dtype=DTYPES[precision])
    half = reference.train(
        settings, rows, device, prepare=prepare, autocast=DTYPES[precision], parts=4, loss_scale=1024
    )
    full = reference.train(settings, rows, device, autocast=None, parts=4, loss_scale=1024)

    start = weights(settings["model"])
    update = flatten_update(weights(result.path / "model"), start)
    half_update = flatten_update(half.model.state_dict(), start)
    full_update = flatten_update(full.model.state_dict(), start)
    assert (update - half_update).norm() < (full_update - half_update).norm() / 4

    tolerance = 1e-5
    if device == "cuda":
        # cuBLAS chooses its kernels by shape, so there the reference differs from itself at other micro-batch sizes.
        # raypipe's rounding is one more such draw, and the factor allows for there being only two to judge by.
        for parts in (1, 8):
            other = reference.train(settings, rows, device, autocast=DTYPES[precision], parts=parts, loss_scale=1024)
            tolerance = max(tolerance, 3 * abs(other.losses[0] / half.losses[0] - 1))
    assert list(result.steps["loss"]) == pytest.approx(half.losses, rel=tolerance)


@pytest.mark.extended
def test_bf16_sums_gradients_and_keeps_weights_in_float32(settings_for):
    row = zoo.ragged_rows(1, shortest=12)
    optimizer = {"lr": 1e-3, "clip": None}  # most such steps are below the spacing of bf16 numbers
    common = {"steps": 1, "precision": "bf16", "optimizer": optimizer, **TWO_STAGES}
    one = run(settings_for("llama", row, batch=1, agg=1, **common))
    many = run(settings_for("llama", row * 512, batch=512, agg=512, **common))  # a bf16 sum stops growing at 256 terms
    assert many.steps["grad_norm"][0] == pytest.approx(one.steps["grad_norm"][0], rel=1e-4)
    update = flatten_update(weights(one.path / "model"), zoo.build("llama").state_dict())
    assert update.norm() == pytest.approx(1e-3 * one.steps["grad_norm"][0], rel=1e-2)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ["sgd", "adamw", "nadamw", "adafactor"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_an_fp16_overflow_on_one_stage_skips_the_step_on_every_stage(settings_for, rows, name, replicas):
    def overflow_once(pipeline):
        factors = iter([float("inf")])
        weight = pipeline.stages[-2].weights.parameters["model.layers.0.input_layernorm.weight"]
        weight.register_hook(lambda gradient: gradient * next(factors, 1))

    common = {"precision": "fp16", "optimizer": {"name": name, "lr": 0.01}, "replicas": replicas, **TWO_STAGES}
    skipped = run(settings_for("llama", rows[:10], steps=2, loss_scale=256, **common), observed(overflow_once))
    plain = run(settings_for("llama", rows[:10], steps=1, loss_scale=128, **common))
    assert list(skipped.steps["loss_scale"]) == [256, 128]
    assert_same_weights(skipped.path / "model", weights(plain.path / "model"), tolerance=0)


def test_the_loss_scale_finds_its_level_quietly_and_survives_a_resume(settings_for, rows, capsys):
    common = {"precision": "fp16", "loss_scale": 2**32, "steps": 24, "optimizer": {"lr": 0.1}, **TWO_STAGES}
    unbroken = run(settings_for("llama", rows, **common))
    assert unbroken.steps["grad_norm"][:11].isna().all()
    assert unbroken.steps["grad_norm"].iloc[-1] > 0
    assert "skipped" not in capsys.readouterr().err
    settings = settings_for("llama", rows, **common)
    run(settings | {"steps": 8})
    resumed = run(settings)
    assert list(resumed.steps["loss_scale"]) == list(unbroken.steps["loss_scale"])
    assert_same_weights(resumed.path / "model", weights(unbroken.path / "model"), tolerance=0)
