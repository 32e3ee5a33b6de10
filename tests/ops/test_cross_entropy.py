"""The chunked loss gives the value and the gradients of torch's loss on all the logits."""

import pytest
import torch
import torch.nn.functional as F

from raypipe.ops import cpu
from raypipe.ops.cross_entropy import CHUNK_ELEMENTS, cross_entropy
from raypipe.ops.lazy_logits import LazyLogits
from raypipe.ops.weight_grads import WeightGradQueue

POST_OPS = {
    "none": lambda logits: logits,
    "cap": lambda logits: torch.tanh(logits / 3.0) * 3.0,
    "bias": lambda logits: logits.float() + torch.linspace(0, 1, 2500)[None],
    "not elementwise": lambda logits: logits.flip(-1),
}


@pytest.mark.parametrize("chunk_elements", [1 << 25, 6000])
@pytest.mark.parametrize("post_op", POST_OPS)
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_chunks_give_the_loss_of_all_the_logits(monkeypatch, post_op, chunk_elements, smoothing):
    monkeypatch.setitem(CHUNK_ELEMENTS, "cpu", chunk_elements)
    torch.manual_seed(0)
    hidden = torch.randn(2, 6, 8, requires_grad=True)
    weight = torch.randn(2500, 8, requires_grad=True)
    bias = torch.randn(2500, requires_grad=True)
    positions = torch.tensor([0, 3, 4, 5, 7, 10, 11])
    targets = torch.randint(2500, (7,))
    plain_logits = POST_OPS[post_op](F.linear(hidden, weight, bias)).flatten(0, 1)[positions]
    num_correct = 3
    targets[:num_correct] = plain_logits.argmax(1)[:num_correct]
    expected_loss = F.cross_entropy(plain_logits, targets, reduction="sum", label_smoothing=smoothing)
    expected_grads = torch.autograd.grad(expected_loss * 0.25, [hidden, weight, bias])

    logits = POST_OPS[post_op](LazyLogits.create(hidden, weight, bias, WeightGradQueue()))
    assert isinstance(logits, LazyLogits) == (post_op != "not elementwise")
    loss = cross_entropy(logits, positions, targets, 0.25, smoothing, count_correct=True)
    assert loss.correct == num_correct
    loss.objective.backward()
    torch.testing.assert_close(loss.total, expected_loss.detach())
    torch.testing.assert_close((hidden.grad, weight.grad, bias.grad), expected_grads)


@pytest.mark.parametrize("is_trained", [False, True])
def test_half_precision_logits_in_tiles_give_the_loss_of_all_the_logits(monkeypatch, is_trained):
    monkeypatch.setattr(cpu, "CACHED_ELEMENTS", 3 * 2500)
    torch.manual_seed(0)
    weight = torch.randn(2500, 32, requires_grad=is_trained)
    queue = WeightGradQueue()
    losses = []
    for rows in (7, 20):  # the second loss is taken before the first goes backward, and needs more memory
        hidden = (torch.randn(rows, 32) / 4).bfloat16().requires_grad_()
        targets = torch.randint(2500, (rows,))
        with queue.deferring("later"):
            logits = LazyLogits.create(hidden, weight, None, queue)
            losses.append((hidden, targets, cross_entropy(logits, torch.arange(rows), targets, 0.25)))

    expected_grad = torch.zeros_like(weight)
    for hidden, targets, loss in losses:
        cast_weight = weight.detach().bfloat16().requires_grad_()
        expected = F.cross_entropy(F.linear(hidden, cast_weight).float(), targets, reduction="sum")
        hidden_grad, weight_grad = torch.autograd.grad(expected * 0.25, [hidden, cast_weight])
        expected_grad += weight_grad
        loss.objective.backward()
        torch.testing.assert_close(loss.total, expected.detach(), rtol=1e-4, atol=0)
        assert (hidden.grad - hidden_grad).norm() < 2**-8 * hidden_grad.norm()
    queue.flush("later")
    if is_trained:
        assert (weight.grad - expected_grad).norm() < 2**-8 * expected_grad.norm()
