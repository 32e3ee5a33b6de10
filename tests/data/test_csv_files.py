"""CSV and TSV as people save them give the clean file's rows, or a message with the file, line and cause."""

import csv
import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError
from raypipe.data.records import MAX_ROW_CHARACTERS

ROWS = [("null", "a"), ("NA", "b"), ("007", "a"), ('Café, "so"; then', "b")]
CLEAN = 'text,label\nnull,a\nNA,b\n007,a\n"Café, ""so""; then",b\n'
CELLS = st.text('ab ,;"\t\n|é', min_size=1, max_size=8).filter(str.strip)


def to_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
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
        to_csv([("text", "label"), *ROWS], quoting=csv.QUOTE_ALL),
        *(to_csv([("text", "label"), *ROWS], delimiter=mark) for mark in ";\t|"),
        "sep=;\n" + to_csv([("text", "label"), *ROWS], delimiter=";"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content, encoding):
    assert read(content, saved_as=encoding) == ROWS


@given(rows=st.lists(st.tuples(CELLS, st.sampled_from("xy")), min_size=1, max_size=5), mark=st.sampled_from(",;"))
def test_any_cells_come_back_as_they_were_written(read, rows, mark):
    assert read(to_csv([("text", "label"), *rows], delimiter=mark)) == rows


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
    ("content", "message"),
    [
        ("text,label\nfine,1\nwell, no,0\n", r"a\.csv, line 3 has 3 cells, but the columns are 2"),
        ("text,label,note\nfine,1,\nwell, 2,0,\n", "line 3 has 4 cells"),
        ("text,label\ntwo\nlines,1\n", "line 2 has 1 cell"),
        ('text,label\nfine,1\n"open,1\nnext,0\n', 'line 3: a cell opens with "'),
        ("text,label,Label\na,1,0\n", "the column label twice"),
        ('text,label\na,"1,234"\n', "line 2: the comma in 1,234 may mark decimals or thousands"),
        ("text;label\na;1,5\nb;2.5\n", r"line 3 has 2\.5, but .*line 2 has 1,5"),
        ("text,label\na,high\n", "line 2: label should be a number"),
    ],
    ids=lambda value: value[:30],
)
def test_a_doubtful_table_is_refused_with_its_line(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, task="regression")


def test_a_row_beyond_the_limit_is_refused(read):
    with pytest.raises(ConfigError, match="line 2: this row is over 16 million characters"):
        read(f"text,label\n{'x' * (MAX_ROW_CHARACTERS + 9)},1\n")


def test_an_unusual_delimiter_is_read_once_it_is_named(read):
    content = to_csv([("text", "label"), ("null", "a"), ("one^two", "b")], delimiter="^")
    with pytest.raises(ConfigError, match=r"data\.delimiter"):
        read(content)
    assert read(content, delimiter="^") == [("null", "a"), ("one^two", "b")]


def test_the_named_delimiter_settles_a_file_that_splits_both_ways(read):
    content = "well, no;pos\nyes, but;neg\n"
    assert read(content, header=["text", "label"], delimiter=";") == [("well, no", "pos"), ("yes, but", "neg")]
    assert read(content, header=["text", "label"], delimiter=",") == [("well", " no;pos"), ("yes", " but;neg")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\nПривет мир,1\n"),
        ("a.tsv", "text\tlabel\nПривет мир\t1\n"),
        ("a.json", '[{"text": "Привет мир", "label": "1"}]'),
    ],
)
def test_another_encoding_is_read_once_it_is_named(read, name, content):
    with pytest.raises(ConfigError, match=r"data\.encoding"):
        read(content, name, saved_as="cp1251")
    assert read(content, name, saved_as="cp1251", encoding="cp1251") == [("Привет мир", "1")]
