"""A cell is read as the number or the list that was written into it."""

import json

import numpy as np
import pytest

from raypipe.data.cells import parse_nested


@pytest.mark.parametrize(
    "value",
    [["a", "b c"], [1, -100, 3], [{"role": "a"}, {"role": "b"}], {"text": np.array(["x", "y"], object), "at": None}],
)
def test_a_list_in_a_cell_reads_back_as_python_or_numpy_printed_it(value):
    plain = json.loads(json.dumps(value, default=list))
    assert parse_nested(str(value)) == parse_nested(str(np.array(value))) == plain


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["3,5", "1.234,5", "-2"], [3.5, 1234.5, -2]),
        (["0,500", "3,800"], [0.5, 3.8]),
        (["5.000", "1,234.5", "1e-3"], [5, 1234.5, 0.001]),
        (["1 234,5", ""], [1234.5, None]),
    ],
)
def test_a_decimal_comma_is_read_where_the_column_shows_it(read, cells, numbers):
    content = "text;score\n" + "".join(f"a;{cell}\n" for cell in cells)
    assert [label for _, label in read(content, task="regression")] == numbers
