"""Weights in bf16 and optimizer state in 8 bits, against torch's optimizers in float32."""

import bitsandbytes
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from raypipe.config import OptimizerConfig
from raypipe.optim import low_precision
from raypipe.optim.optimizers import OPTIMIZERS, StageOptimizer
from raypipe.optim.rounding import ADAM_STATE_CODES, NOISE_PERIOD, draw_noise, round_to_bf16_
from tests import reference

CPU = torch.device("cpu")
SHAPE = (300, 500)  # more than two periods of noise, and no whole number of blocks
SETTINGS = {
    "sgd": {"momentum": 0.9, "lr": 1e-3},
    "adam": {},
    "adamw": {"weight_decay": 0.1},
    "adamw8bit": {"weight_decay": 0.1},
    "nadamw": {},
    "adafactor": {},
}


def make_gradients(steps):
    """Gradients with a steady part and noise, whose sizes differ by orders of magnitude within a block."""
    generator = torch.Generator().manual_seed(1)
    sizes = torch.randn(SHAPE, generator=generator).mul(1.5).exp() * 0.01
    steady = torch.randn(SHAPE, generator=generator)
    return [((steady + torch.randn(SHAPE, generator=generator)) * sizes).bfloat16() for _ in range(steps)]


def make_weight(dtype):
    return nn.Parameter(torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).mul(0.1).bfloat16().to(dtype))


def make_optimizer(name, dtype=torch.bfloat16, seed=0, **changes):
    config = OptimizerConfig(**{"name": name, "lr": 1e-4, "clip": 1.0} | SETTINGS[name] | changes)
    return StageOptimizer({"weight": make_weight(dtype)}, config, seed=seed)


def train(optimizer, gradients, first_step=1):
    weight = optimizer.parameters["weight"]
    for number, gradient in enumerate(gradients, first_step):
        weight.grad = gradient.to(weight.dtype, copy=True)
        optimizer.step(number, optimizer.config.lr, gradient.float().norm())
    return weight.detach().float()


def train_in_float32(config, gradients, build=None):
    weight = make_weight(torch.float32)
    options = {"momentum": config.momentum} if config.name == "sgd" else {}
    build = build or reference.OPTIMIZERS[config.name.removesuffix("8bit")]
    optimizer = build([weight], lr=config.lr, weight_decay=config.weight_decay, **options)
    for gradient in gradients:
        weight.grad = gradient.float()
        nn.utils.clip_grad_norm_([weight], config.clip)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("name", list(OPTIMIZERS))
def test_bf16_weights_move_as_float32_ones_do_on_average(name):
    gradients = make_gradients(20)
    optimizer = make_optimizer(name, lr=0.02 if name == "sgd" else 1e-4)
    start = make_weight(torch.float32).detach()
    expected = train_in_float32(optimizer.config, gradients) - start
    moved = train(optimizer, gradients) - start
    assert (moved * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.02)


def test_8_bit_state_stays_closer_to_float32_state_than_that_of_bitsandbytes():
    gradients = make_gradients(40)
    optimizer = make_optimizer("adamw8bit", torch.float32)
    start = make_weight(torch.float32).detach()
    expected = train_in_float32(optimizer.config, gradients)
    error = (train(optimizer, gradients) - expected).norm()
    assert error < (train_in_float32(optimizer.config, gradients, bitsandbytes.optim.AdamW8bit) - expected).norm()
    assert error < 0.2 * (expected - start).norm()
    state_bytes = sum(tensor.nbytes for tensor in optimizer.get_state("weight").values())
    assert state_bytes == pytest.approx(OPTIMIZERS["adamw8bit"].count_state_bytes(optimizer.config, SHAPE), abs=16)
    assert state_bytes < 2.04 * start.numel()


@pytest.mark.parametrize("name", list(OPTIMIZERS))
def test_a_skipped_step_changes_no_bit_of_the_weight_or_of_the_state(name):
    optimizer = make_optimizer(name)
    before = (
        train(optimizer, make_gradients(3)),
        {key: value.clone() for key, value in optimizer.get_state("weight").items()},
    )
    after = train(optimizer, [torch.full(SHAPE, torch.nan)], first_step=4), optimizer.get_state("weight")
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_the_rounding_follows_from_the_seed_and_not_from_the_tiles(monkeypatch):
    gradients = make_gradients(3)
    whole = train(make_optimizer("adamw8bit"), gradients)
    assert not torch.equal(train(make_optimizer("adamw8bit", seed=1), gradients), whole)
    monkeypatch.setitem(low_precision.TILE_ELEMENTS, "cpu", NOISE_PERIOD)
    assert torch.equal(train(make_optimizer("adamw8bit"), gradients), whole)


@given(st.floats(-1e30, 1e30).filter(lambda value: abs(value) > 1e-30), st.integers(0, 2**63 - 1))
def test_a_value_is_rounded_to_its_two_neighbours_with_no_bias(value, seed):
    values = torch.full((NOISE_PERIOD,), value)
    rounded = round_to_bf16_(values.clone(), draw_noise(seed, 0, len(values), CPU))
    assert torch.equal(rounded.bfloat16().float(), rounded) and len(rounded.unique()) <= 2
    gap = abs(value) / 128
    assert (rounded - values).abs().max() <= gap
    assert (rounded - values).double().mean().abs() < 0.01 * gap


@given(st.integers(1, 700), st.integers(0, 2**31), st.sampled_from(list(ADAM_STATE_CODES)))
def test_a_moment_is_within_one_code_of_its_value(count, seed, key):
    values = torch.randn(count, generator=torch.Generator().manual_seed(seed)) * 10.0 ** (seed % 20 - 15)
    if key == "exp_avg_sq":
        values = values.square()
    code = ADAM_STATE_CODES[key]
    decoded = code.decode(*code.encode(values, draw_noise(seed, 0, count, CPU)))
    assert (decoded - values).abs().max() <= values.abs().max() / 63
    assert (decoded * values >= 0).all() and (key == "exp_avg" or (decoded > 0).all())
