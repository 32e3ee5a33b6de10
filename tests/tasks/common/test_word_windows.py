"""Words get the tokens that they have in a text, and each is labelled in exactly one window."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError
from raypipe.tasks.common.word_windows import NO_POSITION, WordTokenizer
from tests import samples, zoo

FRAMED = WordTokenizer(prefix=[-1], suffix=[-2], needs_spaces=False)


@given(st.lists(st.integers(0, 7), min_size=1, max_size=40), st.integers(1, 12), st.data())
def test_every_word_is_labelled_once_at_its_first_token(lengths, room, data):
    overlap = data.draw(st.none() | st.integers(0, room - 1))
    pieces = [[100 * word + piece for piece in range(length)] for word, length in enumerate(lengths)]
    windows = FRAMED.make_windows(pieces, room + 2, overlap)
    assert [word for window in windows for word in window.words] == list(range(len(pieces)))
    for input_ids, words, positions in windows:
        assert len(input_ids) <= room + 2 and (input_ids[0], input_ids[-1]) == (-1, -2)
        for word, position in zip(words, positions, strict=True):
            kept = pieces[word][:room]
            assert input_ids[position : position + len(kept)].tolist() == kept
            assert (position == NO_POSITION) == (not kept)


def test_a_shared_word_is_labelled_where_it_has_more_context():
    windows = FRAMED.make_windows([[word] for word in range(10)], max_length=8, overlap=4)
    assert [window.input_ids[1:-1].tolist() for window in windows] == [
        [*range(start, start + 6)] for start in (0, 2, 4)
    ]
    assert [window.words for window in windows] == [range(4), range(4, 6), range(6, 10)]


def test_an_overlap_that_leaves_no_room_is_refused():
    with pytest.raises(ConfigError, match=r"room for 6 .* overlap by 6\. Raise data\.max_length, or lower doc_stride"):
        FRAMED.make_windows([[1]] * 7, max_length=8, overlap=6)


@pytest.mark.parametrize("kind", ["bert", "t5", "gpt2", "bytes"])
def test_words_get_the_tokens_of_their_text(kind):
    tokenizer = transformers.ByT5Tokenizer() if kind == "bytes" else samples.tokenizer(kind)
    words = zoo.TEXT[:200].split()
    word_tokenizer = WordTokenizer.of(tokenizer)
    (window,) = word_tokenizer.make_windows(word_tokenizer.tokenize(words, tokenizer), None, None)
    assert window.input_ids.tolist() == tokenizer(" ".join(words)).input_ids
