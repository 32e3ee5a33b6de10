"""The chunked loss gives the value and the gradients of the whole logits."""

import pytest
import torch
import torch.nn.functional as F

from raypipe.ops import cross_entropy as module
from raypipe.ops.lazy_logits import LazyLogits
from raypipe.ops.weight_grads import WeightGradQueue

TAILS = {
    "none": lambda logits: logits,
    "cap": lambda logits: torch.tanh(logits / 3.0) * 3.0,
    "bias": lambda logits: logits.float() + torch.linspace(0, 1, 2500)[None],
    "not elementwise": lambda logits: logits.flip(-1),
}


@pytest.mark.parametrize("chunk", [1 << 25, 6000])
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_chunks_give_the_whole_loss(monkeypatch, tail, chunk, smoothing):
    monkeypatch.setitem(module.CHUNK_ELEMENTS, "cpu", chunk)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 6, 8), (2500, 8), (2500,))]
    positions, targets = torch.tensor([0, 3, 4, 5, 7, 10, 11]), torch.randint(2500, (7,))
    chosen = TAILS[tail](F.linear(*leaves)).flatten(0, 1)[positions]
    targets[:3] = chosen.argmax(1)[:3]
    whole = F.cross_entropy(chosen, targets, reduction="sum", label_smoothing=smoothing)
    expected = torch.autograd.grad(whole * 0.25, leaves)

    logits = TAILS[tail](LazyLogits.of(*leaves, WeightGradQueue()))
    assert isinstance(logits, LazyLogits) == (tail != "not elementwise")
    loss = module.cross_entropy(logits, positions, targets, 0.25, smoothing, count_hits=True)
    assert loss.correct == 3
    loss.objective.backward()
    torch.testing.assert_close(loss.total, whole.detach())
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))
