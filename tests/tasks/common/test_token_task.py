"""On tokenized rows and with no tokenizer, the tasks match a plain loop that uses the model's own loss."""

import pytest
import transformers

from raypipe import ConfigError
from tests import reference, zoo
from tests.harness import assert_matches, job_of, run
from tests.splitting import Case

TASKS_AND_MODELS = [
    ("masked_lm", "bert"),
    ("seq2seq", "t5"),
    ("seq2seq", "mbart"),
    ("classification", "bert"),
    ("classification", "llama"),
]


@pytest.fixture(scope="module")
def save_model(tmp_path_factory):
    """Save a tiny model with no tokenizer, and return its folder."""

    def save(task, model_type, **changes):
        return Case.build(task, model_type, tmp_path_factory.mktemp(model_type), **changes).folder / "model"

    return save


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("task", "model_type"), TASKS_AND_MODELS)
def test_training_and_evaluation_give_the_plain_loop(settings_for, save_model, task, model_type):
    rows = zoo.task_rows(task, 31)
    eval_rows = zoo.task_rows(task, 13, seed=1)
    if model_type == "bert":
        for row in [*rows, *eval_rows]:
            row["token_type_ids"] = [int(index > 2) for index in range(len(row["input_ids"]))]
    settings = settings_for(save_model(task, model_type), rows, eval_rows, task=task, stages=3, optimizer={"lr": 0.1})
    expected = reference.train(settings, rows)
    result = run(settings)
    assert_matches(result, expected)
    loss = reference.evaluation_loss(expected.model, eval_rows, task)
    assert result.metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(("pretrained", "changes"), [("masked_lm", {}), ("classification", {"num_labels": 5})])
def test_a_new_head_gets_the_labels_of_the_data(settings_for, save_model, pretrained, changes):
    rows = [row | {"label": index % 5} for index, row in enumerate(zoo.task_rows("classification", 10))]
    settings = settings_for(save_model(pretrained, "bert"), rows, task="classification", **changes)
    start = run(settings | {"steps": 0, "stages": 1, "out": f"{settings['out']}-start"}).path / "model"
    assert transformers.AutoConfig.from_pretrained(start).num_labels == 5
    assert_matches(run(settings), reference.train(settings | {"model": start}, rows))


def test_rows_are_cut_to_the_positions_that_roberta_can_use(settings_for, save_model):
    rows = zoo.task_rows("masked_lm", 2, shortest=30, longest=30)
    result = run(
        settings_for(save_model("masked_lm", "roberta", max_position_embeddings=20), rows, task="masked_lm", agg=1)
    )
    assert set(result.steps["tokens"]) == {2 * 19}  # Positions start after the padding id, which is 0 here.


@pytest.mark.parametrize(
    ("task", "model_type", "row", "message"),
    [
        ("masked_lm", "bert", {}, "row 1 has no labels, which task=masked_lm needs"),
        ("masked_lm", "bert", {"labels": [1, 2], "token_type_ids": [0, 7]}, "token types go from 0 to 1"),
        ("seq2seq", "t5", {"labels": [5, 999]}, "row 1: labels holds 999"),
        ("classification", "bert", {"label": 2}, "label is 2, but should be a whole number from 0 to 1"),
        ("classification", "bert", {"label": "good"}, "Every row has the label 'good'"),
        ("classification", "bart", {"label": 1}, "has no end token"),
    ],
)
def test_a_bad_row_is_refused_with_its_number(settings_for, save_model, task, model_type, row, message):
    with pytest.raises(ConfigError, match=message):
        job_of(settings_for(save_model(task, model_type), [{"input_ids": [5, 6]} | row], task=task))
