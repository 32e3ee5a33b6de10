"""Preparing the examples of a causal language model from text and from tokenized rows."""

import pytest

from raypipe import ConfigError
from tests import reference, zoo
from tests.harness import assert_matches, job_of, run


def test_plain_text_trains_as_its_blocks_do(settings_for, saved, tmp_path):
    text = zoo.TEXT[:1500]
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    tokens = zoo.tokenizer()(text)["input_ids"]
    blocks = [{"input_ids": tokens[start : start + 32]} for start in range(0, len(tokens) - 1, 32)]
    settings = settings_for(saved("gpt2", with_tokenizer=True), [])
    settings["data"] |= {"train": tmp_path / "book.txt", "max_length": 32}
    result = run(settings)
    assert_matches(result, reference.train(settings, blocks))
    assert (result.path / "model/tokenizer.json").exists()


def test_a_row_longer_than_the_models_positions_is_truncated_and_counted(settings_for):
    rows = zoo.ragged_rows(2) + zoo.ragged_rows(1, shortest=400, longest=400)
    examples = job_of(settings_for("gpt2", rows)).train
    assert examples.truncated_count == 1
    assert examples.lengths[2] == zoo.POSITIONS


def test_examples_are_cached_by_the_content_of_the_rows(settings_for):
    def cache_path(seed):
        return job_of(settings_for("gpt2", zoo.ragged_rows(3, seed))).train.path

    assert cache_path(seed=5) == cache_path(seed=5) != cache_path(seed=6)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 300]}, "row 2: input_ids holds 300, but the model's token ids go from 0 to 299"),
        ({"input_ids": [1, 2], "labels": [-1, 2]}, "row 2: labels holds -1"),
        ({"input_ids": [1, 2], "labels": [1]}, "row 2 has 2 input_ids but 1 values in labels"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "row 2: attention_mask holds other values"),
        ({"input_ids": "1 2"}, "row 2: input_ids should be a list of whole numbers"),
        ({"body": "words"}, "row 2 has no text, which task=causal_lm needs. Its columns are: body"),
        ({"text": "words"}, "has no tokenizer"),
    ],
)
def test_a_bad_row_is_refused_with_its_number(settings_for, row, message):
    with pytest.raises(ConfigError, match=message):
        job_of(settings_for("gpt2", [{"input_ids": [1, 2]}, row]))


def test_data_with_nothing_to_predict_is_refused(settings_for):
    with pytest.raises(ConfigError, match="has no token to predict"):
        job_of(settings_for("gpt2", [{"input_ids": [1, 2], "labels": [-100, -100]}]))
