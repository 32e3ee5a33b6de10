"""Which rows make a step and a micro-batch."""

from itertools import combinations, pairwise
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raypipe.config import Config
from raypipe.data.batching import ExampleOrder, MicroBatcher, SourceShare, group_by_length

LENGTHS = st.lists(st.integers(1, 300), min_size=1, max_size=9).map(np.array)


@given(st.integers(1, 60), st.integers(1, 12), st.booleans(), st.integers(0, 5))
def test_every_epoch_has_every_row_once(rows, batch, shuffle, seed):
    order = ExampleOrder(rows, batch, shuffle, seed)
    for epoch in (1, 2):
        steps = [step for step in range(1, 2 * order.steps_per_epoch + 1) if order.epoch(step) == epoch]
        seen = np.concatenate([order.get_step_indices(step) for step in steps]).tolist()
        assert (sorted(seen) if shuffle else seen) == list(range(rows))


@given(
    st.lists(st.tuples(st.integers(1, 30), st.floats(0.05, 3)), min_size=1, max_size=4),
    st.integers(1, 12),
    st.booleans(),
    st.integers(0, 5),
)
def test_a_source_is_passed_over_as_often_as_its_weight_says_and_no_row_is_favoured(sources, batch, shuffle, seed):
    shares = tuple(SourceShare.of(size, weight) for size, weight in sources)
    sizes = [size for size, _ in sources]
    order = ExampleOrder(sum(sizes), batch, shuffle, seed, shares)
    totals = np.zeros(sum(sizes), int)
    for epoch in range(1, 9):
        steps = range((epoch - 1) * order.steps_per_epoch + 1, epoch * order.steps_per_epoch + 1)
        totals += np.bincount(np.concatenate([order.get_step_indices(step) for step in steps]), minlength=len(totals))
        for counts, (size, weight) in zip(np.split(totals, np.cumsum(sizes)[:-1]), sources, strict=True):
            assert counts.sum() == epoch * max(1, round(size * weight))
            assert counts.max() - counts.min() <= 1


def test_the_share_of_a_source_changes_with_the_seed():
    shares = (SourceShare.of(50, 0.2),)
    assert len({tuple(ExampleOrder(50, 10, False, seed, shares).get_step_indices(1)) for seed in range(3)}) == 3


def test_the_order_changes_with_the_seed_and_the_epoch():
    orders = {tuple(ExampleOrder(50, 50, True, seed).get_step_indices(step)) for seed in (0, 1) for step in (1, 2)}
    assert len(orders) == 4


@given(LENGTHS, st.integers(1, 10))
def test_no_division_of_the_sorted_rows_has_a_smaller_largest_micro_batch(lengths, agg):
    groups = group_by_length(np.arange(len(lengths)), lengths, agg)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert len(groups) == min(agg, len(lengths))

    widths = sorted(lengths, reverse=True)
    largest_sizes = []
    for borders in combinations(range(1, len(widths)), len(groups) - 1):
        spans = pairwise([0, *borders, len(widths)])
        largest_sizes.append(max(widths[start] * (end - start) for start, end in spans))
    assert max(lengths[group].max() * len(group) for group in groups) == min(largest_sizes)


@given(LENGTHS, st.integers(1, 8))
def test_evaluation_has_every_row_once(lengths, batch):
    batching = MicroBatcher(Config(model="-", task="-", eval_batch=batch), SimpleNamespace(lengths=lengths), 1)
    assert sorted(np.concatenate(batching.split_evaluation())) == list(range(len(lengths)))


@given(LENGTHS, st.integers(1, 10))
def test_packed_micro_batches_are_even_and_the_smallest_come_first_and_last(lengths, agg):
    batcher = MicroBatcher(Config(model="-", task="-"), SimpleNamespace(lengths=lengths), agg, auto_packed_width=4096)
    groups = batcher.split_step(np.arange(len(lengths)))
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    sizes = [lengths[group].sum() for group in groups]
    assert max(sizes) - min(sizes) <= max(lengths)
    if len(sizes) > 1:
        assert sorted([sizes[0], sizes[-1]]) == sorted(sizes)[:2]
