"""Log-probabilities in chunks have the values and the gradients of those from whole logits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raypipe.ops import cross_entropy
from raypipe.ops.lazy_logits import LazyLogits, ReplacedLogits
from raypipe.ops.log_probs import token_log_probs
from raypipe.ops.weight_grads import WeightGradQueue

VOCABULARY = 11


@given(
    seed=st.integers(0, 99),
    count=st.integers(1, 20),
    tokens_per_chunk=st.integers(1, 30),
    trained=st.sets(st.sampled_from(["hidden", "weight", "bias", "replaced"]), min_size=1),
    is_capped=st.booleans(),
    is_deferred=st.booleans(),
)
def test_values_and_gradients(seed, count, tokens_per_chunk, trained, is_capped, is_deferred):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"hidden": (2, 5, 4), "weight": (VOCABULARY, 4), "bias": (VOCABULARY,), "replaced": (2, 5, 2)}
    tensors = {
        name: torch.randn(shape, generator=generator, requires_grad=name in trained) for name, shape in shapes.items()
    }
    positions, targets = (torch.randint(limit, (count,), generator=generator) for limit in (10, VOCABULARY))
    scales = torch.randn(count, generator=generator)
    hidden, weight, bias, replaced = tensors.values()
    replaced_ids = torch.tensor([3, 8])
    post_ops = (lambda logits: 2 * torch.tanh(logits),) if is_capped else ()

    whole = (hidden @ weight.T + bias).index_copy(2, replaced_ids, replaced)
    expected = (2 * torch.tanh(whole) if is_capped else whole).flatten(0, 1).log_softmax(1)[positions, targets]
    leaves = [tensors[name] for name in sorted(trained)]
    expected_grads = torch.autograd.grad(expected, leaves, scales)

    queue = WeightGradQueue()
    logits = LazyLogits.create(hidden, weight, bias, queue, post_ops)
    logits.replaced = ReplacedLogits(replaced_ids, replaced)
    with pytest.MonkeyPatch.context() as patch, queue.deferring("pass" if is_deferred else None):
        patch.setitem(cross_entropy.CHUNK_ELEMENTS, "cpu", tokens_per_chunk * VOCABULARY)
        actual = token_log_probs(logits, positions, targets)
        actual.backward(scales)
        with torch.no_grad():
            torch.testing.assert_close(token_log_probs(logits, positions, targets), expected)
    queue.flush("pass")
    assert logits.materialized is None
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected_grads))
