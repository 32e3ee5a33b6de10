"""Matrix products give the same numbers by every route, and a backlog changes no bit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from raypipe.models import products
from raypipe.models.accumulation import accumulate_in_place
from raypipe.models.backlog import Backlog


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_large_layers_have_the_gradients_of_autograd(monkeypatch, onednn):
    monkeypatch.setenv("RAYPIPE_ONEDNN", onednn)
    monkeypatch.setattr(products, "uses_onednn", products.uses_onednn.__wrapped__)
    monkeypatch.setattr(products, "_TILE_ELEMENTS", 1 << 17)
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(256, 700), Conv1D(300, 700)), torch.randn(2, 3, 50, 256)
    expected = torch.autograd.grad(sum(model(x).square().mean() for x in inputs), list(model.parameters()))
    accumulate_in_place(model, Backlog())
    for _ in range(2):  # the second step writes over the first one's gradients
        products.recycle_gradients(model.parameters())
        model.zero_grad()
        for x in inputs:
            model(x).square().mean().backward()
        torch.testing.assert_close([each.grad for each in model.parameters()], list(expected), rtol=1e-4, atol=1e-8)


def test_the_moment_of_a_weight_pass_changes_no_bit_even_if_the_weight_is_also_used_directly():
    def gradient(waits):
        torch.manual_seed(0)
        layer, backlog = nn.Linear(8, 8), Backlog()
        accumulate_in_place(layer, backlog)
        for micro, x in enumerate(torch.randn(6, 5, 8)):
            with backlog.holding(micro if waits else None):
                (F.linear(layer(x), layer.weight) if micro % 3 == 2 else layer(x)).square().sum().backward()
            assert micro or (layer.weight.grad is None) == waits
        for micro in reversed(range(6)):
            backlog.finish(micro)
        return layer.weight.grad

    assert torch.equal(gradient(waits=True), gradient(waits=False))
