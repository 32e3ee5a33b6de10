"""Linear layers give the gradients of autograd with every library, and the gradient queue changes no bit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from raypipe.models.patches import PatchContext, accumulate_grads_in_place
from raypipe.ops import cpu
from raypipe.ops.weight_grads import WeightGradQueue


def patch_layers(model):
    """Switch the model's layers to those of raypipe, and return their gradient queue."""
    grad_queue = WeightGradQueue()
    accumulate_grads_in_place(model, PatchContext(graph=None, lazy_logits=False, grad_queue=grad_queue))
    return grad_queue


@pytest.mark.parametrize("library", [None, "oneDNN", "OpenBLAS"])
@pytest.mark.parametrize("tokens_in_loss", [50, 40, 1, 0], ids="{} of 50 tokens in the loss".format)
def test_large_layers_have_the_gradients_of_autograd(monkeypatch, library, tokens_in_loss):
    monkeypatch.setattr(cpu, "fast_library", lambda: library)
    monkeypatch.setattr(cpu, "GRAD_TILE_ELEMENTS", 1 << 17)
    monkeypatch.setattr(cpu, "_MKL_TILE_COLUMNS", 40)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 700), Conv1D(300, 700))
    micro_batches = torch.randn(2, 3, 50, 256)

    def compute_loss(micro_batch):
        output = model(micro_batch)
        total = output[:, :tokens_in_loss].square().sum()
        if tokens_in_loss:
            # This token counts only in the last column, so its gradient begins with zeros and must not be left out.
            total = total + output[0, -1, -1]
        return total / output.numel()

    expected = torch.autograd.grad(sum(map(compute_loss, micro_batches)), list(model.parameters()))
    patch_layers(model)
    for _ in range(2):  # the second step writes over the first one's gradients
        cpu.recycle_gradients(model.parameters())
        model.zero_grad()
        for micro_batch in micro_batches:
            compute_loss(micro_batch).backward()
        gradients = [weight.grad for weight in model.parameters()]
        torch.testing.assert_close(gradients, list(expected), rtol=1e-4, atol=1e-8)


def test_deferring_weight_gradients_changes_no_bit_even_if_the_weight_is_also_used_directly():
    def compute_gradient(defer):
        torch.manual_seed(0)
        layer = nn.Linear(8, 8)
        grad_queue = patch_layers(layer)
        for index, micro_batch in enumerate(torch.randn(6, 5, 8)):
            with grad_queue.deferring(index if defer else None):
                output = layer(micro_batch)
                if index % 3 == 2:
                    output = F.linear(output, layer.weight)
                output.square().sum().backward()
            if index == 0:
                assert (layer.weight.grad is None) == defer
        for index in reversed(range(6)):
            grad_queue.flush(index)
        return layer.weight.grad

    assert torch.equal(compute_gradient(defer=True), compute_gradient(defer=False))
