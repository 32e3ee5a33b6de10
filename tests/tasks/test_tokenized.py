"""On tokenized rows and with no tokenizer, the tasks give the loop that uses the model's own loss."""

import pytest
import transformers

from raypipe import ConfigError
from tests import reference, zoo
from tests.harness import assert_matches, job_of, run
from tests.splitting import Case

KINDS = [
    ("masked_lm", "bert"),
    ("seq2seq", "t5"),
    ("seq2seq", "mbart"),
    ("classification", "bert"),
    ("classification", "llama"),
]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return lambda task, kind, **changes: (
        Case.build(task, kind, tmp_path_factory.mktemp(kind), **changes).folder / "model"
    )


@pytest.mark.parametrize(("task", "kind"), KINDS)
def test_training_and_evaluation_give_the_plain_loop(settings_for, bare, task, kind):
    rows, eval_rows = zoo.task_rows(task, 31), zoo.task_rows(task, 13, seed=1)
    for row in [*rows, *eval_rows] if kind == "bert" else ():
        row["token_type_ids"] = [int(index > 2) for index in range(len(row["input_ids"]))]
    settings = settings_for(bare(task, kind), rows, eval_rows, task=task, stages=3, optimizer={"lr": 0.1})
    expected, result = reference.train(settings, rows), run(settings)
    assert_matches(result, expected)
    loss = reference.evaluation_loss(expected.model, eval_rows, task)
    assert result.metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(("pretrained", "changes"), [("masked_lm", {}), ("classification", {"num_labels": 5})])
def test_a_new_head_gets_the_labels_of_the_data(settings_for, bare, pretrained, changes):
    rows = [row | {"label": index % 5} for index, row in enumerate(zoo.task_rows("classification", 10))]
    settings = settings_for(bare(pretrained, "bert"), rows, task="classification", **changes)
    start = run(settings | {"steps": 0, "stages": 1, "out": f"{settings['out']}-start"}).path / "model"
    assert transformers.AutoConfig.from_pretrained(start).num_labels == 5
    assert_matches(run(settings), reference.train(settings | {"model": start}, rows))


def test_rows_are_cut_to_the_positions_that_roberta_can_use(settings_for, bare):
    rows = zoo.task_rows("masked_lm", 2, shortest=30, longest=30)
    result = run(settings_for(bare("masked_lm", "roberta", max_position_embeddings=20), rows, task="masked_lm", agg=1))
    assert set(result.steps["tokens"]) == {2 * 19}


@pytest.mark.parametrize(
    ("task", "kind", "row", "message"),
    [
        ("masked_lm", "bert", {}, "row 1 has no labels, which task=masked_lm needs"),
        ("masked_lm", "bert", {"labels": [1, 2], "token_type_ids": [0, 7]}, "token types go from 0 to 1"),
        ("seq2seq", "t5", {"labels": [5, 999]}, "row 1: labels holds 999"),
        ("classification", "bert", {"label": 2}, "label is 2, but should be a whole number from 0 to 1"),
        ("classification", "bert", {"label": "good"}, "Every row has the label 'good'"),
        ("classification", "bart", {"label": 1}, "has no end token"),
    ],
)
def test_a_bad_row_is_refused_with_its_number(settings_for, bare, task, kind, row, message):
    with pytest.raises(ConfigError, match=message):
        job_of(settings_for(bare(task, kind), [{"input_ids": [5, 6]} | row], task=task))
