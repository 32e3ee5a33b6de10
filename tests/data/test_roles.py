"""A column's role is inferred where that is plain, and otherwise asked for."""

import pytest

from raypipe import ConfigError


def test_a_file_with_no_header_is_read_once_its_columns_are_named(read):
    with pytest.raises(ConfigError, match=r"has no text and no label.*set data\.header"):
        read("good film,pos\nbad film,neg\n")
    assert read("text,pos\nbad film,neg\n", header=["text", "label"]) == [("text", "pos"), ("bad film", "neg")]


def test_columns_that_are_not_plain_are_asked_for_by_name(read):
    content = "id,body,intent\n1,hello,greet\n"
    with pytest.raises(ConfigError, match=r"Its columns are: id, body, intent.*data\.columns\.text=NAME"):
        read(content)
    assert read(content, columns={"text": "Body", "label": "intent"}) == [("hello", "greet")]
    with pytest.raises(ConfigError, match=r"has no label.*To predict for rows with no label"):
        read("text\nhello\n")
    with pytest.raises(ConfigError, match="has no text"):
        read("review,comment,label\na,b,1\n")
    assert read("premise,hypothesis,label\na,b,1\n") == [("a", "b", "1")]
    assert read("premise,hypothesis,label\na,b,1\n", columns={"text": "premise"}) == [("a", "1")]
