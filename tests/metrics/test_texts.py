"""ROUGE and BLEU, against values computed by hand from their definitions."""

import pytest

from raypipe.metrics.texts import compute_text_metrics


def test_rouge_stems_words_and_splits_sentences():
    metrics = compute_text_metrics(["Dogs barked. The cat sat."], ["The cats sat. A dog barks."])
    # The texts have 5 and 6 words, so F1 is 2 * matches / 11. After stemming, 5 words match, but only 3 in one order.
    assert metrics["rouge1"] == pytest.approx(1000 / 11)
    assert metrics["rougeL"] == pytest.approx(600 / 11)
    assert metrics["rougeLsum"] == pytest.approx(1000 / 11)


def test_rouge_reads_any_script():
    assert compute_text_metrics(["кошка сидит"], ["кошка спит"])["rouge1"] == 50  # One of two words matches.


def test_bleu_is_the_geometric_mean_of_the_ngram_precisions():
    expected = 100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25  # The precisions of 1-grams to 4-grams.
    assert compute_text_metrics(["a b c d e"], ["a b c d f"])["bleu"] == pytest.approx(expected)
