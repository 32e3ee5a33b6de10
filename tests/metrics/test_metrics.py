"""Each score against its definition, worked another way."""

import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.config import load_config
from raypipe.data.rows import Example, ExampleTable, write_examples
from raypipe.metrics.answers import answer_scores, best_scores
from raypipe.metrics.classes import class_scores, number_scores, whole_groups
from raypipe.metrics.texts import text_scores
from raypipe.tasks.base import EvalOutput
from raypipe.tasks.generated import generation_scores
from tests import samples


@given(data=st.data(), classes=st.integers(2, 4))
def test_class_scores_follow_their_definitions(data, classes):
    pairs = data.draw(st.lists(st.tuples(*[st.integers(0, classes - 1)] * 2), min_size=2, max_size=20))
    guess, truth = np.array(pairs).T
    scores = class_scores(guess, truth, classes)

    def f1(label):
        right = sum(a == b == label for a, b in pairs)
        return statistics.harmonic_mean([right / sum(guess == label), right / sum(truth == label)]) if right else 0

    x, y = (np.eye(classes)[each] - np.eye(classes)[each].mean(0) for each in (guess, truth))
    spread = np.sqrt((x * x).sum() * (y * y).sum())
    assert scores["acc"] == pytest.approx(100 * np.mean(guess == truth))
    assert scores["f1"] == pytest.approx(100 * (f1(1) if classes == 2 else np.mean([*map(f1, {*guess, *truth})])))
    assert scores["mcc"] == pytest.approx(100 * (x * y).sum() / spread if spread else 0, abs=1e-9)


def test_spearman_gives_ties_their_mean_rank():
    scores = number_scores([1, 2, 2, 9], [1, 3, 2, 4])
    assert scores["spearman"] == pytest.approx(100 * statistics.correlation([1, 2.5, 2.5, 4], [1, 3, 2, 4]))
    assert scores["pearson"] == pytest.approx(100 * statistics.correlation([1, 2, 2, 9], [1, 3, 2, 4]))
    assert scores["mse"] == 6.5


def test_a_group_counts_only_if_all_of_it_is_right():
    assert whole_groups([1, 0, 1, 1], [1, 0, 1, 0], "aabb") == 50


@given(
    st.lists(
        st.tuples(st.sampled_from(["x", "x y", "z"]), st.integers(-2, 2), st.sampled_from([[], ["x y"]])), min_size=1
    )
)
def test_the_best_threshold_is_the_best_of_all_and_gives_its_score(questions):
    spans, odds, references = zip(*questions, strict=True)

    def at(threshold):
        return answer_scores([span * (each <= threshold) for span, each, _ in questions], references)["f1"]

    best = best_scores(spans, odds, references)
    assert best["best_f1"] == pytest.approx(max(map(at, range(-3, 3)))) == at(best["best_f1_threshold"])


def test_rouge_stems_splits_sentences_and_reads_any_script():
    scores = text_scores(["Dogs barked. The cat sat."], ["The cats sat. A dog barks."])
    assert [scores[name] for name in ("rouge1", "rougeL", "rougeLsum")] == pytest.approx(
        [1000 / 11, 600 / 11, 1000 / 11]
    )
    assert text_scores(["кошка сидит"], ["кошка спит"])["rouge1"] == 50
    assert text_scores(["a b c d e"], ["a b c d f"])["bleu"] == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 / 2) ** 0.25)


def test_generated_text_that_is_no_label_counts_as_wrong(tmp_path):
    targets = ["equivalent", "equivalent", "not_equivalent", "not_equivalent"]
    notes = [{"input": "", "references": [each]} for each in targets]
    write_examples(tmp_path / "rows", {}, [Example({}, 1, 1, 1, 1, note=each) for each in notes])
    tokenizer, guesses = samples.tokenizer("t5"), ["equivalent", "maybe", "maybe", "not_equivalent"]
    outcome = EvalOutput(generated={at: np.array(tokenizer(each).input_ids) for at, each in enumerate(guesses)})
    config = load_config({"model": "-", "task": "seq2seq", "data.preset": "glue/mrpc"}, needs=None)
    scores = generation_scores(config, ExampleTable.open(tmp_path / "rows"), outcome, [(None, None)] * 4, tokenizer)
    assert scores.metrics == {"acc": 50, "f1": 50, "mcc": 0}
