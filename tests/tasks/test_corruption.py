"""The three ways of spoiling text follow their papers, change with the epoch, and stay fixed for evaluation."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.tasks.base import CollateOptions
from tests import samples, zoo
from tests.harness import job_of
from tests.samples import END, FIRST_SENTINEL, MASK, START


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text(" ".join(zoo.TEXT.split())[:40_000], encoding="utf-8")
    made = {}

    def make(task, seed=0):
        settings = {"model": tiny(task), "task": task, "data": {"train": path, "eval": path, "max_length": 102}}
        return made.get((task, seed)) or made.setdefault((task, seed), job_of(settings | {"seed": seed}))

    return make


def drawn(job, epoch=1):
    return [job.task.sequence(job.train, index, CollateOptions(epoch)) for index in range(len(job.train))]


@pytest.mark.parametrize("task", ["masked_lm", "span_corruption", "denoising"])
def test_draws_follow_the_seed_and_the_epoch_and_evaluations_do_not(job, task):
    def inputs(seed, epoch):
        return [each["input_ids"].tolist() for each in drawn(job(task, seed), epoch)[:5]]

    assert inputs(0, 1) == inputs(0, 1) != inputs(0, 2)
    assert inputs(0, 1) != inputs(1, 1)
    assert inputs(0, 0) == inputs(1, 0)
    rows, sequences = job(task).train, drawn(job(task))
    assert [(each["labels"] != -100).sum() for each in sequences] == list(rows.label_counts)
    assert all(len(each["input_ids"]) <= length for each, length in zip(sequences, rows.lengths, strict=True))
    assert rows.lengths.max() == 102


def test_masking_chooses_15_percent_and_masks_swaps_and_keeps_80_10_10(job):
    fates = Counter()
    for index, each in enumerate(drawn(job("masked_lm"))[:-1]):
        original, chosen = job("masked_lm").train.row(index, ["input_ids"])["input_ids"], each["labels"] != -100
        assert (original[0], original[-1], chosen[0], chosen[-1], chosen.sum()) == (START, END, False, False, 15)
        assert (np.where(chosen, each["labels"], each["input_ids"]) == original).all()
        fates.update(np.where(each["input_ids"] == MASK, 0, 1 + (each["input_ids"] == original))[chosen].tolist())
    assert [fates[fate] / fates.total() for fate in range(3)] == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


@given(count=st.integers(2, 400), seed=st.integers(0, 99))
def test_the_target_fills_the_sentinels_of_the_source(job, count, seed):
    task, tokens = job("span_corruption").task, np.arange(100, 100 + count)
    source, target = (each.tolist() for each in task.corrupt(tokens, np.random.default_rng(seed)))
    sentinels = [each for each in source if each < 100]
    assert sentinels == [each for each in target if each < 100] == [*range(FIRST_SENTINEL, 100)][: len(sentinels)]
    spans = dict(zip(sentinels, np.split(target, [target.index(each) for each in sentinels[1:]]), strict=True))
    assert [token for each in source for token in (spans[each][1:] if each < 100 else [each])] == tokens.tolist()
    assert (len(source), len(target)) == task.sizes(count)
    assert len(target) - len(sentinels) == pytest.approx(max(1, 0.15 * count), abs=0.5)
    assert len(sentinels) == pytest.approx(np.clip(0.05 * count, 1, 8), abs=0.7)


@given(count=st.integers(2, 300), seed=st.integers(0, 99))
def test_infilling_drops_30_percent_and_keeps_each_sentence_in_order(job, count, seed):
    (stop,) = samples.tokenizer("bart")(".", add_special_tokens=False).input_ids
    tokens = np.where(np.arange(count) % 10 == 9, stop, np.arange(1000, 1000 + count))
    source, target = job("denoising").task.corrupt(tokens, np.random.default_rng(seed))
    assert target.tolist() == tokens.tolist() and len(source) <= count and MASK in source
    assert (source != MASK).sum() == pytest.approx(min(count - 1, 0.7 * count), abs=0.5001)
    words = source[source >= 1000]
    assert len(set(words)) == len(words)
    assert all(np.all(np.diff(words[words // 10 == each]) > 0) for each in set(words // 10))
    assert count < 100 or not np.all(np.diff(words) > 0)


def test_infilled_spans_are_about_three_tokens_long(job):
    sequences = drawn(job("denoising"))
    masks = sum((each["input_ids"] == MASK).sum() for each in sequences)
    assert 2.7 < (sum(len(each["labels"]) - len(each["input_ids"]) for each in sequences) + masks) / masks < 3.3
