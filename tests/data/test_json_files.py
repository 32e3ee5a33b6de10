"""JSON in any layout gives the same rows, or a message with the file, line and cause."""

import gzip
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError
from raypipe.data import json_files
from raypipe.data.json_files import read_json
from raypipe.data.records import MAX_ROW_CHARACTERS, ReadOptions

ROWS = [{"text": "null"}, {"text": "007"}, {"text": "two\nlines \u2028 é"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
LABELLED_ROWS = [("null", "a"), ("NA", "b"), ("007", "a"), ('Café, "so"; then', "b")]
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30), st.lists, max_leaves=4
)


def read_rows(path):
    return [record.columns for record in read_json(path, ReadOptions())]


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\n" + LINES.replace("\n", "\r\n\r\n").rstrip(),
        LINES.replace('"text"', '" Text"'),
        LINES.replace("\n", "\n\ufeff"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps(ROWS).replace("]", ",]"),
        json.dumps(ROWS[:1]) + "\n\ufeff" + json.dumps(ROWS[1:]),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_the_layout_is_told_by_the_content(tmp_path, content, is_gzipped):
    (tmp_path / "a.json").write_bytes(gzip.compress(content.encode()) if is_gzipped else content.encode())
    assert read_rows(tmp_path / "a.json") == ROWS


@pytest.mark.parametrize("layout", ["columns", "lists", "wrapped", "table"])
def test_the_layouts_that_pandas_and_others_write_are_read(read, layout):
    frame = pd.DataFrame(LABELLED_ROWS, columns=["text", "label"])
    contents = {
        "columns": frame.to_json(orient="columns"),
        "lists": json.dumps(frame.to_dict("list")),
        "wrapped": json.dumps({"rows": frame.to_dict("records"), "version": 1}),
        "table": frame.to_json(orient="table"),
    }
    assert read(contents[layout], "a.json") == LABELLED_ROWS


def test_values_that_python_writes_beyond_the_standard_come_back(tmp_path):
    rows = [{"x": value} for value in (float("nan"), float("-inf"), 10**30, 0.1 + 0.2, "half \ud83d a pair")]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert repr(read_rows(tmp_path / "a.json")) == repr(rows)


def test_a_row_names_its_line_where_that_differs_from_its_number(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('[{"x": 1},\n\n{"x":\n2},\n{"x": 3}]')
    places = [record.where for record in read_json(path, ReadOptions())]
    assert places == [f"{path}, row 1", f"{path}, row 2 (line 3)", f"{path}, row 3 (line 5)"]


@given(rows=st.lists(st.fixed_dictionaries({"x": VALUES}), max_size=6), block=st.integers(1, 40), indent=st.booleans())
def test_json_reads_the_same_wherever_its_blocks_end(tmp_path_factory, rows, block, indent):
    path = tmp_path_factory.getbasetemp() / "blocks.json"
    path.write_text(json.dumps(rows, indent=indent or None))
    longest_row = max((len(json.dumps([row], indent=indent or None)) for row in rows), default=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK_CHARACTERS", block)
        patch.setattr(json_files, "_LOOKAHEAD_CHARACTERS", longest_row)
        assert read_rows(path) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"text": "cut', r"a\.json, line 4: this is not valid JSON"),
        ("[1, 2]", "row 1 is not an object"),
        ('[{"text": "a", "label": 1},\n{"text": "a" "label": 1}]', "line 2: this is not valid JSON"),
        ('[{"text": "a", "label": 1}\n', "line 2: this is not valid JSON"),
        ('{"text": "a", "label": 1, "label": 2}', "'label' is given twice"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_broken_json_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content, encoding="utf-8")
    with pytest.raises(ConfigError, match=message):
        read_rows(tmp_path / "a.json")


@pytest.mark.parametrize("excess", [9, MAX_ROW_CHARACTERS // 2])
@pytest.mark.parametrize("template", ['[{"text": "%s"}]', '{"text": "", "label": 1}\n{"a": "%s"}'])
def test_a_row_beyond_the_limit_is_refused(read, template, excess):
    with pytest.raises(ConfigError, match=r"line \d: this row is over 16 million characters"):
        read(template % ("x" * (MAX_ROW_CHARACTERS + excess)), "a.json")
