"""CSV, TSV and JSON as people save them: the clean file's rows, or a message with the file, line and cause."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError
from raypipe.config import load_config
from raypipe.data import json_files
from raypipe.data.cells import as_nested
from raypipe.data.reader import RowReader
from raypipe.data.records import MAX_ROW, Dialect
from raypipe.data.sources import FileSource
from raypipe.tasks.registry import TASKS

ROWS = [("null", "a"), ("NA", "b"), ("007", "a"), ('Café, "so"; then', "b")]
CLEAN = 'text,label\nnull,a\nNA,b\n007,a\n"Café, ""so""; then",b\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def rows(content, name="a.csv", task="classification", encoding="utf-8", **data):
        (folder / name).write_bytes(content.encode(encoding))
        reader = RowReader(load_config({"model": "-", "task": task, "data": data}, needs=None), TASKS[task].row_formats)
        found = reader.rows(FileSource(name, [folder / name]), [])
        return [tuple(values[role] for role in ("text", "text_pair", "label") if role in values) for _, values in found]

    return rows


def written(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n\r\n").rstrip(),
        CLEAN.replace("text,label", " Text ,LABEL"),
        CLEAN.replace("text,", "Review,").replace(",label", ",Mood"),
        "Reviews, March 2024\n,\n" + CLEAN + ",\n",
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",a", ", a").replace(",b", ", b").replace(",l", ", l"),
        CLEAN.replace("007", "text,label\n007"),
        pd.DataFrame(ROWS, columns=["text", "label"]).to_csv(),
        written([("text", "label"), *ROWS], quoting=csv.QUOTE_ALL),
        *(written([("text", "label"), *ROWS], delimiter=mark) for mark in ";\t|"),
        "sep=;\n" + written([("text", "label"), *ROWS], delimiter=";"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content, encoding):
    assert read(content, encoding=encoding) == ROWS


CELLS = st.text('ab ,;"\t\n|é', min_size=1, max_size=8).filter(str.strip)


@given(rows=st.lists(st.tuples(CELLS, st.sampled_from("xy")), min_size=1, max_size=5), mark=st.sampled_from(",;"))
def test_any_cells_come_back_as_they_were_written(read, rows, mark):
    assert read(written([("text", "label"), *rows], delimiter=mark)) == rows


@pytest.mark.parametrize(
    "texts",
    [
        ['"opens and never closes', "second", "third"],
        ['"opens here', "second", 'closes here"'],
        ['"Quoted" at the start', "plain"],
        ['"Whole"', 'he said "hi"'],
    ],
)
def test_a_quote_in_a_tsv_file_swallows_no_row(read, texts):
    assert read("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "a.tsv") == [(text, "1") for text in texts]


def test_a_tsv_file_that_is_quoted_throughout_is_read_so_unless_it_is_glues(read):
    assert read('sentence\tlabel\n"two\nlines ""x"""\t1\n', "a.tsv") == [('two\nlines "x"', "1")]
    assert read('sentence\tlabel\n"Whole"\t1\n', "a.tsv", preset="glue/sst2")[0][0] == '"Whole"'


@pytest.mark.parametrize(
    "value",
    [["a", "b c"], [1, -100, 3], [{"role": "a"}, {"role": "b"}], {"text": np.array(["x", "y"], object), "at": None}],
)
def test_a_list_in_a_cell_reads_back_as_python_or_numpy_printed_it(value):
    plain = json.loads(json.dumps(value, default=list))
    assert as_nested(str(value)) == as_nested(str(np.array(value))) == plain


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
    content = "text;score\n" + "".join(f"a;{each}\n" for each in cells)
    assert [label for _, label in read(content, task="regression")] == numbers


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,1\nwell, no,0\n", r"a\.csv, line 3 has 3 cells, but the columns are 2"),
        ("a.csv", "text,label,note\nfine,1,\nwell, 2,0,\n", "line 3 has 4 cells"),
        ("a.csv", "text,label\ntwo\nlines,1\n", "line 2 has 1 cell"),
        ("a.csv", 'text,label\nfine,1\n"open,1\nnext,0\n', 'line 3: a cell opens with "'),
        ("a.csv", "text,label,Label\na,1,0\n", "the column label twice"),
        ("a.csv", 'text,label\na,"1,234"\n', "line 2: the comma in 1,234 may mark decimals or thousands"),
        ("a.csv", "text;label\na;1,5\nb;2.5\n", r"line 3 has 2\.5, but .*line 2 has 1,5"),
        ("a.csv", "text,label\na,high\n", "line 2: label should be a number"),
        ("a.json", '[{"text": "a", "label": 1},\n{"text": "a" "label": 1}]', "line 2: this is not valid JSON"),
        ("a.json", '[{"text": "a", "label": 1}\n', "line 2: this is not valid JSON"),
        ("a.json", '{"text": "a", "label": 1, "label": 2}', "'label' is given twice"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda each: each[:30],
)
def test_a_doubtful_table_is_refused_with_its_line(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name, "regression")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.csv", "text,label\n%s,1\n"),
        ("a.json", '[{"text": "%s"}]'),
        ("a.jsonl", '{"text": "", "label": 1}\n{"a": "%s"}'),
    ],
)
def test_a_row_beyond_the_limit_is_refused(read, name, form):
    with pytest.raises(ConfigError, match=r"line \d: this row is over 16 million characters"):
        read(form % ("x" * (MAX_ROW + 9)), name)


@pytest.mark.parametrize("form", ["columns", "lists", "wrapped", "table"])
def test_the_forms_in_which_pandas_and_others_write_json_are_read(read, form):
    frame = pd.DataFrame(ROWS, columns=["text", "label"])
    others = {"lists": frame.to_dict("list"), "wrapped": {"rows": frame.to_dict("records"), "version": 1}}
    assert read(json.dumps(others[form]) if form in others else frame.to_json(orient=form), "a.json") == ROWS


VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30), st.lists, max_leaves=4
)


@given(rows=st.lists(st.fixed_dictionaries({"x": VALUES}), max_size=6), block=st.integers(1, 40), indent=st.booleans())
def test_json_reads_the_same_wherever_its_blocks_end(tmp_path_factory, rows, block, indent):
    path = tmp_path_factory.getbasetemp() / "blocks.json"
    path.write_text(json.dumps(rows, indent=indent or None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK", block)
        assert [record.columns for record in FileSource("", [path]).records(Dialect())] == rows
