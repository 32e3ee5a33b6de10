"""A row's labels are read alike from a list, from a joined cell, and from a column for each label."""

import json

import pytest

from raypipe import ConfigError
from raypipe.data.cells import as_text
from raypipe.data.label_sets import LabelSetReader, split_labels
from raypipe.data.labels import ClassLabels, read_label_names
from tests.data.test_benchmarks import DATA
from tests.data.test_tagged_rows import table

TEXTS = ["so good", "a, b", "no way"]
NAMES = [["Joy", "Mild fear"], [], ["Mild fear"]]
NUMBERS = [["0", "10"], [], ["10"]]


@pytest.fixture(scope="module")
def read(read_with):
    def read_labels(content, name="a.csv", **options):
        rows = read_with(LabelSetReader, "multi_label", content, name, **options)
        return [(row["text"], [as_text(label, "", "") for label in row["labels"].labels]) for row in rows]

    return read_labels


def in_csv(*cells):
    return table([["text", "labels"], *zip(TEXTS, cells, strict=True)])


def in_json(*cells):
    return json.dumps([{"text": text, "labels": cell} for text, cell in zip(TEXTS, cells, strict=True)])


def in_columns(yes, no):
    rows = zip([0, 1, 1], TEXTS, [yes, no, no], [yes, no, yes], [7, 1, 9], strict=True)
    return table([["id", "comment", "Joy", "Mild fear", "rater"], *rows], ";")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", in_json(*NAMES), NAMES),
        ("a.json", in_json("Joy|Mild fear", None, "Mild fear"), NAMES),
        ("a.json", in_json([0, 10], [], 10), NUMBERS),
        ("a.csv", in_csv("Joy, Mild fear,", " ", "Mild fear"), NAMES),
        ("a.csv", in_csv("Joy;Mild fear", "", "Mild fear"), NAMES),
        ("a.csv", in_csv(*map(repr, NAMES)), NAMES),
        ("a.csv", in_csv("[Joy, Mild fear]", "[]", "[Mild fear]"), NAMES),
        ("a.csv", in_csv('{Joy,"Mild fear"}', "{}", '{"Mild fear"}'), NAMES),
        ("a.csv", in_csv(*(repr(tuple(names)) for names in NAMES)), NAMES),
        ("a.csv", in_csv("0,10", "", "10"), NUMBERS),
        ("a.csv", in_csv("0 10", "", "[10]"), NUMBERS),
        ("a.csv", in_columns(1, 0), NAMES),
        ("a.csv", in_columns("TRUE", "FALSE"), NAMES),
        ("a.csv", in_columns("x", ""), NAMES),
        ("a.csv", 'id,body,Joy,Mild fear\n1,so good,1,1\n2,"a, b",0,0\n3,no way,0,1\n', NAMES),
        ("a.csv", in_columns("1,0", "0E+00"), NAMES),
        ("a.tsv", "so good\t0,10\tab\na, b\t\tcd\nno way\t10\tef\n", NUMBERS),
        ("a.tsv", 'so good\t"0,10"\tab\t\n"a, b"\t\tcd\t\nno way\t10\tef\t\n', NUMBERS),
        ("a.csv", 'so good,"0,10"\n"a, b",\nno way,10\n', NUMBERS),
        ("a.json", in_json([1.0, 0.0, 1.0], [0.0, 0.0, 0.0], [0.0, 0.0, 1.0]), [["0", "2"], [], ["2"]]),
        ("a.json", in_json([0, 1], [1, 0], [0, 1]), [["1"], ["0"], ["1"]]),
        ("a.json", in_json([0, 1], [1], [0, 1]), [["0", "1"], ["1"], ["0", "1"]]),
        ("a.json", in_json([1, 1], [2], [0]), [["1", "1"], ["2"], ["0"]]),
    ],
)
def test_every_layout_gives_the_labels(read, read_with, name, content, expected):
    assert read(content, name) == list(zip(TEXTS, expected, strict=True))
    unlabelled = read_with(LabelSetReader, "multi_label", content, name, is_labelled=False)
    assert [row["text"] for row in unlabelled] == TEXTS


def test_data_labels_chooses_among_the_columns(read):
    content = "text,a,b,question\nso,1,0,1\n"
    assert read(content) == [("so", ["a", "question"])]
    assert read(content, labels=["B", "A"]) == [("so", ["A"])]


def test_known_labels_show_where_a_cell_is_split():
    known = ClassLabels(("Food, drink", "travel", "art", "1.5"))
    assert split_labels("Food, drink", "", known) == ["Food, drink"]
    assert split_labels("travel; food, drink", "", known) == ["travel", "food, drink"]
    assert split_labels("art travel 1.5", "", known) == ["art", "travel", "1.5"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", in_csv("3", "3.14", "1"), "line 3: labels holds 3.14.*spreadsheet may have read 3,14 as a decimal"),
        ("a.tsv", "so good\t4.27\nno way\t3\n", "line 1: labels holds 4.27"),
        ("a.json", in_json([3], 3.14, []), "row 2.*labels holds 3.14"),
        ("a.csv", "text,labels\nso,3,14\nno,2\nyes,1\n", "line 2 has 3 cells.*Put quotes around"),
        ("a.csv", "text,a,b\nso,1,0\nno,0,1\nyes,2,1\n", "line 4: a is '2', but a label's column holds 0 or 1"),
        ("a.json", in_json([1, 0, 0], [0, 1], [0, 0, 1]), "row 2.*a 0 or 1 for each of 3 labels"),
        ("a.json", in_json([1, 0, 0], [0, 2, 0], [0, 0, 1]), "row 2.*a 0 or 1 for each of 3 labels"),
        ("a.json", in_json([{"name": "a"}], [], []), "row 1: labels holds {'name'"),
        ("a.csv", in_csv("['a', 'b'", "", ""), "line 2: labels starts like a list"),
    ],
)
def test_a_mistake_is_refused_with_its_line(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name)


def test_a_file_names_the_labels(tmp_path):
    path = tmp_path / "labels.txt"
    path.write_bytes('joy \r\n"fear, mild"\t\r\n\r\n'.encode("utf-16"))
    assert read_label_names(str(path)) == ["joy", "fear, mild"]
    path.write_text("joy\n\nfear\n")
    with pytest.raises(ConfigError, match="line 2 is blank"):
        read_label_names(str(path))
    with pytest.raises(ConfigError, match=r"no file at joy,fear.*data\.labels=\[bad,good\]"):
        read_label_names("joy,fear")


@pytest.mark.extended
@pytest.mark.skipif(not DATA.is_dir(), reason=f"needs the public data sets in {DATA}")
@pytest.mark.parametrize("name", ["train.tsv", "dev.tsv"])
def test_goemotions_loads_as_it_stands_and_from_a_spreadsheet(read, name):
    content = (DATA / "goemotions" / name).read_text(encoding="utf-8")
    cells = [line.split("\t") for line in content.rstrip("\n").split("\n")]
    for row in cells:  # A text with a quote in it is quoted.
        row[0] = row[0][1:-1].replace('""', '"') if row[0].startswith('"') else row[0]
    expected = [(text, labels.split(",")) for text, labels, _ in cells]
    assert read(content, name) == expected
    assert read(content, name, header=["text", "labels", "id"]) == expected
    assert read(table(cells, ";"), saved_as="utf-8-sig") == expected
    assert read(table(cells, ",")) == expected


def test_bits_without_commas_are_refused(read):
    with pytest.raises(ConfigError, match=r"line 2: labels holds 0101\. If that is a 0 or 1 for each label"):
        read(in_csv("0101", "1000", "0000"))


@pytest.mark.parametrize("cell", ["14-Mar", "nan", "#N/A"])
def test_what_a_spreadsheet_made_of_a_cell_is_refused(read, cell):
    with pytest.raises(ConfigError, match=f"line 3: labels holds {cell}, which a spreadsheet or pandas"):
        read(in_csv("1,2", cell, "3"))
