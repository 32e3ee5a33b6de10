"""Running text is tokenized in pieces, and gives the tokens of the whole."""

import pytest

from raypipe.data.text import read_text_chunks, tokenize_into_blocks
from tests import zoo


@pytest.mark.parametrize("prefix_space", [False, True])
def test_blocks_hold_the_tokens_of_the_whole_text(tmp_path, prefix_space):
    text = zoo.TEXT[:300_000]
    tokenizer = zoo.tokenizer(prefix_space)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    blocks = list(tokenize_into_blocks([read_text_chunks(tmp_path / "a.txt")], tokenizer, 128))
    assert {len(block) for block in blocks[:-1]} == {128}
    assert [token for block in blocks for token in block] == tokenizer(text, add_special_tokens=False)["input_ids"]


def test_a_text_file_is_read_in_the_encoding_that_is_given(tmp_path):
    (tmp_path / "a.txt").write_bytes("Привет, мир".encode("cp1251"))
    assert "".join(read_text_chunks(tmp_path / "a.txt", "cp1251")) == "Привет, мир"
