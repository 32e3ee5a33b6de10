"""Fused experts compute in the precision of autocast, and no micro-batch keeps a cast copy of their weights."""

import peft
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.integrations import moe

from raypipe.ops.experts import grouped_product
from tests import reference, zoo
from tests.engine.test_precision import DTYPES, flatten_update
from tests.harness import run, weights

ROWS_PER_EXPERT = [5, 0, 7]
ROW_ENDS = torch.tensor(ROWS_PER_EXPERT).cumsum(0).int()
LORA = {"r": 2, "targets": ["w1", "w2", "w3"]}


def make_operands(width=16):
    """Return the rows for three experts, and their weights as [expert, out, in]."""
    torch.manual_seed(0)
    return torch.randn(12, width, requires_grad=True), nn.Parameter(torch.randn(3, 8, width))


@pytest.mark.parametrize("has_kernel", [True, False], ids=["kernel", "loop of older cards"])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_the_product_and_its_gradients_are_those_of_linear_layers_under_autocast(monkeypatch, dtype, has_kernel):
    monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda *operands: has_kernel)
    rows, weight = make_operands()
    with torch.autocast("cpu", dtype):
        actual = grouped_product(moe._grouped_mm, rows, weight.mT, ROW_ENDS)
        expected = torch.cat(list(map(nn.functional.linear, rows.split(ROWS_PER_EXPERT), weight)))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().sum(), (rows, weight)),
        torch.autograd.grad(expected.square().sum(), (rows, weight)),
    )


@pytest.mark.parametrize("has_kernel", [True, False], ids=["kernel", "loop of older cards"])
def test_the_cast_weights_are_freed_before_the_backward_pass(monkeypatch, has_kernel):
    monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda *operands: has_kernel)
    rows, weight = make_operands()
    storages = []

    def multiply(rows, cast_weight, row_ends):
        storages.append(StorageWeakRef(cast_weight.untyped_storage()))
        return moe._grouped_mm(rows, cast_weight, row_ends)

    with torch.autocast("cpu", torch.bfloat16):
        output = grouped_product(multiply, rows, weight.mT, ROW_ENDS)
    assert output.requires_grad
    assert [storage.expired() for storage in storages] == [True]


def test_experts_too_narrow_for_a_half_precision_kernel_stay_in_float32():
    rows, weight = make_operands(width=12)
    with torch.autocast("cpu", torch.bfloat16):
        actual = grouped_product(moe._grouped_mm, rows, weight.mT, ROW_ENDS)
    torch.testing.assert_close(actual, torch.cat(list(map(nn.functional.linear, rows.split(ROWS_PER_EXPERT), weight))))


def assert_experts_follow_cast_weights(settings_for, precision, device, **changes):
    """Check that a step is much nearer to a plain loop that casts the experts' weights than to one that does not."""
    rows = zoo.ragged_rows(8, shortest=12, longest=12)
    common = {"batch": 8, "steps": 1, "optimizer": {"clip": None}, "precision": precision, "loss_scale": 1024}
    settings = settings_for("mixtral", rows, **common, **changes)
    start = run(settings | {"steps": 0, "out": f"{settings['out']}-start"}) if "lora" in changes else None
    result = run(settings | {"device": device})
    multiply = moe._grouped_mm

    def train_plainly(expert_dtype):
        def adapt(model):
            if start is not None:
                return peft.PeftModel.from_pretrained(model, start.path / "adapter", is_trainable=True).train()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(moe, "_grouped_mm", lambda rows, weight, offs: multiply(rows, weight.to(expert_dtype), offs))
            options = {"autocast": DTYPES[precision], "parts": 4, "loss_scale": 1024}
            model = reference.train(settings, rows, device, prepare=adapt, **options).model
        return model.state_dict() if start is None else model.merge_and_unload().state_dict()

    before = {name: weight for name, weight in weights(settings["model"]).items() if "experts" in name}
    update = flatten_update(weights(result.path / "model"), before)
    cast_update = flatten_update(train_plainly(DTYPES[precision]), before)
    uncast_update = flatten_update(train_plainly(torch.float32), before)
    assert (update - cast_update).norm() < (uncast_update - cast_update).norm() / 4


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("precision", "changes"),
    [
        ("bf16", {"alg": "zero_bubble"}),
        ("fp16", {"recompute": True}),
        ("bf16", {"alg": "pipedream"}),
        ("bf16", {"lora": LORA}),
    ],
    ids=str,
)
def test_a_step_follows_a_plain_loop_that_casts_the_experts(settings_for, precision, changes):
    assert_experts_follow_cast_weights(settings_for, precision, "cpu", **changes)
