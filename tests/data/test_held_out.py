"""Choosing the rows and lines that are held out."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raypipe.data.held_out import choose_held_out, count_lines, select_lines


@given(st.integers(2, 3000), st.floats(0.001, 0.999), st.integers(0, 99), st.booleans())
def test_about_the_share_is_held_out_and_neither_side_is_empty(count, fraction, seed, in_passages):
    is_held_out = choose_held_out(count, fraction, seed, in_passages)
    assert len(is_held_out) == count
    assert 0 < is_held_out.sum() < count
    if in_passages:
        assert np.count_nonzero(np.diff(is_held_out)) <= 18  # at most nine passages
        assert abs(is_held_out.sum() - fraction * count) <= 9 + fraction * count / 8
    else:
        assert abs(is_held_out.sum() - fraction * count) <= 1


@given(st.lists(st.text("ab\n\u2028", min_size=1, max_size=6), max_size=6), st.randoms())
def test_lines_are_selected_wherever_the_chunks_end(chunks, random):
    *finished, last = "".join(chunks).split("\n")
    lines = [f"{line}\n" for line in finished] + ([last] if last else [])
    flags = [random.random() < 0.5 for _ in lines]
    assert count_lines(chunks) == len(lines)
    expected = "".join(line for line, flag in zip(lines, flags, strict=True) if flag)
    assert "".join(select_lines(chunks, iter(flags))) == expected
