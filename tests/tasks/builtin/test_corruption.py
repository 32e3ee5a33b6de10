"""The three tasks that corrupt text follow their papers, change with the epoch, and stay fixed for evaluation."""

import functools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.tasks.base import CollateOptions
from tests import samples, zoo
from tests.harness import job_of
from tests.samples import END, FIRST_SENTINEL, MASK, NUM_SENTINELS, START

MAX_LENGTH = 102  # This leaves 100 tokens between BERT's two special ones.


@pytest.fixture(scope="module")
def job_for(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text(" ".join(zoo.TEXT.split())[:40_000], encoding="utf-8")

    @functools.cache
    def prepare(task, seed):
        data = {"train": path, "eval": path, "max_length": MAX_LENGTH}
        return job_of({"model": tiny(task), "task": task, "data": data, "seed": seed})

    return lambda task, seed=0: prepare(task, seed)


def corrupt_all(job, epoch=1):
    return [job.task.load_sequence(job.train, index, CollateOptions(epoch)) for index in range(len(job.train))]


@pytest.mark.parametrize("task", ["masked_lm", "span_corruption", "denoising"])
def test_draws_follow_the_seed_and_the_epoch_and_evaluations_do_not(job_for, task):
    def inputs(seed, epoch):
        return [sequence["input_ids"].tolist() for sequence in corrupt_all(job_for(task, seed), epoch)[:5]]

    assert inputs(seed=0, epoch=1) == inputs(seed=0, epoch=1) != inputs(seed=0, epoch=2)
    assert inputs(seed=0, epoch=1) != inputs(seed=1, epoch=1)
    assert inputs(seed=0, epoch=0) == inputs(seed=1, epoch=0)

    examples = job_for(task).train
    sequences = corrupt_all(job_for(task))
    assert [(sequence["labels"] != -100).sum() for sequence in sequences] == list(examples.label_counts)
    for sequence, length in zip(sequences, examples.lengths, strict=True):
        assert len(sequence["input_ids"]) <= length
    assert examples.lengths.max() == MAX_LENGTH


def test_masking_chooses_15_percent_and_masks_swaps_and_keeps_80_10_10(job_for):
    """The shares are BERT's (Devlin et al. 2019)."""
    job = job_for("masked_lm")
    outcomes = Counter()
    for index, sequence in enumerate(corrupt_all(job)[:-1]):  # The last block is shorter.
        original = job.train.read_example(index, ["input_ids"])["input_ids"]
        is_chosen = sequence["labels"] != -100
        assert (original[0], original[-1]) == (START, END)
        assert not is_chosen[0] and not is_chosen[-1]
        assert is_chosen.sum() == 15
        assert (np.where(is_chosen, sequence["labels"], sequence["input_ids"]) == original).all()
        for new_id, old_id in zip(sequence["input_ids"][is_chosen], original[is_chosen], strict=True):
            if new_id == MASK:
                outcomes["masked"] += 1
            elif new_id == old_id:
                outcomes["kept"] += 1
            else:
                outcomes["swapped"] += 1
    shares = [outcomes[outcome] / outcomes.total() for outcome in ("masked", "swapped", "kept")]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


@given(count=st.integers(2, 400), seed=st.integers(0, 99))
def test_the_target_fills_the_sentinels_of_the_source(job_for, count, seed):
    """T5 drops 15% of the tokens, in spans of 3 on average (Raffel et al. 2020)."""
    task = job_for("span_corruption").task
    first_word = 100
    tokens = np.arange(first_word, first_word + count)
    source, target = task.corrupt(tokens, np.random.default_rng(seed))

    sentinels = source[source < first_word].tolist()
    assert sentinels == target[target < first_word].tolist()
    assert sentinels == list(range(FIRST_SENTINEL, FIRST_SENTINEL + len(sentinels)))
    spans = dict(zip(sentinels, np.split(target, np.flatnonzero(target < first_word)[1:]), strict=True))
    restored = []
    for token in source.tolist():
        restored.extend(spans[token][1:] if token in spans else [token])
    assert restored == tokens.tolist()

    assert (len(source), len(target)) == task.corrupted_lengths(count)
    assert len(target) - len(sentinels) == pytest.approx(max(1, 0.15 * count), abs=0.5)
    assert len(sentinels) == pytest.approx(np.clip(0.05 * count, 1, NUM_SENTINELS), abs=0.7)


@given(count=st.integers(2, 300), seed=st.integers(0, 99))
def test_infilling_drops_30_percent_and_keeps_each_sentence_in_order(job_for, count, seed):
    """The share is BART's (Lewis et al. 2020). Here every tenth token ends a sentence."""
    (full_stop,) = samples.tokenizer("bart")(".", add_special_tokens=False).input_ids
    tokens = np.where(np.arange(count) % 10 == 9, full_stop, np.arange(1000, 1000 + count))
    source, target = job_for("denoising").task.corrupt(tokens, np.random.default_rng(seed))
    assert target.tolist() == tokens.tolist()
    assert len(source) <= count
    assert MASK in source
    assert (source != MASK).sum() == pytest.approx(min(count - 1, 0.7 * count), abs=0.5001)

    words = source[source >= 1000]
    assert len(set(words)) == len(words)
    for sentence in set(words // 10):
        assert np.all(np.diff(words[words // 10 == sentence]) > 0)
    assert count < 100 or not np.all(np.diff(words) > 0)


def test_infilled_spans_are_about_three_tokens_long(job_for):
    """BART draws their lengths from a Poisson distribution with a mean of 3."""
    num_masks = 0
    num_dropped = 0
    for sequence in corrupt_all(job_for("denoising")):
        is_mask = sequence["input_ids"] == MASK
        num_masks += is_mask.sum()
        num_dropped += len(sequence["labels"]) - (~is_mask).sum()
    assert 2.7 < num_dropped / num_masks < 3.3
