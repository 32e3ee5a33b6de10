"""Words and their tags are read alike from CoNLL files and from rows, however those were saved."""

import csv
import io
import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError
from raypipe.data.tagged_rows import TaggedRowReader, find_words
from tests.data.test_benchmarks import DATA

SENTENCES = [
    {"tokens": ["#", "José", "said", '"', "hi", ","], "tags": ["O", "B-PER", "O", "O", "O", "O"]},
    {"tokens": ["#nyc", "New", "York", "1,000", ";"], "tags": ["B-LOC", "B-LOC", "I-LOC", "O", "O"]},
    {"tokens": ["word", "[1]", "null"], "tags": ["O", "O", "O"]},
]
WORDS = [{"tokens": sentence["tokens"], "tags": None} for sentence in SENTENCES]


@pytest.fixture(scope="module")
def read(read_with):
    def read_tagged(content, name="a.conll", **options):
        rows = read_with(TaggedRowReader, "token_classification", content, name, **options)
        return [row if "text" in row else {"tags": None} | row for row in rows]

    return read_tagged


def conll(line="{word}\t{tag}", before="", gap="\n", sentences=SENTENCES):
    blocks = []
    for sentence in sentences:
        pairs = enumerate(zip(sentence["tokens"], sentence["tags"], strict=True), start=1)
        blocks.append(before + "".join(line.format(n=n, word=word, tag=tag) + "\n" for n, (word, tag) in pairs))
    return gap.join(blocks)


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def spreadsheet(delimiter, header=(), extra=(), sentences=SENTENCES):
    rows = [*header]
    for sentence in sentences:
        rows += [[*pair, *extra] for pair in zip(sentence["tokens"], sentence["tags"], strict=True)]
        rows.append(["", "", *extra])
    return table(rows, delimiter)


def in_cells(write, header=("tokens", "tags")):
    return table([header, *([write(sentence["tokens"]), write(sentence["tags"])] for sentence in SENTENCES)])


def with_sentence_numbers():
    rows = [["Sentence #", "Word", "POS", "Tag"]]
    for number, sentence in enumerate(SENTENCES):
        for index, (word, tag) in enumerate(zip(*sentence.values(), strict=True)):
            rows.append(["" if index else f"Sentence: {number}", word, "NN", tag])
    return table(rows)


FORMS = {
    "tabs.conll": conll(),
    "spaces.txt": conll("{word}  {tag} "),
    "no suffix": conll().rstrip(),
    "misnamed.json": conll(),
    "misnamed.csv": conll(),
    "breaks with a tab.tsv": conll("{word}\t{tag}\t\t", gap="\t\n\n"),
    "doubled tab.bio": conll().replace("said\t", "said\t\t").replace("York\t", "York "),
    "eng.train": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}", gap="\n-DOCSTART- -X- -X- O\n\n"),
    "tag first.bio": conll("{tag}\t{word}"),
    "numbered.iob2": conll("{n}\t{word}\t{tag}\t-\tsomeone", before="# sent_id = 1\n# text = a, b\n"),
    "comments.conll": conll("{word} _ _ {tag}", before="# id 12 domain=x\n# text = a\n"),
    "comments and tabs.conll": conll(before="# newdoc\n"),
    "excel.txt": spreadsheet("\t"),
    "excel.csv": spreadsheet(",", extra=[""]),
    "excel with a title.csv": "sep=;\n" + spreadsheet(";", [["My tags"], [], ["Word ", "TAG"]]),
    "checked.csv": spreadsheet(",", [["word", "tag", "state"]], extra=["checked"]),
    "joined.tsv": spreadsheet("\t", [["token", "entity"]], sentences=SENTENCES[:1])
    + spreadsheet("\t", [["token", "entity"]], sentences=SENTENCES[1:]),
    "sentence numbers.csv": with_sentence_numbers(),
    "rows.jsonl": "".join(json.dumps(sentence) + "\n" for sentence in SENTENCES),
    "rows.json": json.dumps(SENTENCES, indent=1),
    "columns.json": json.dumps({key: [sentence[key] for sentence in SENTENCES] for key in ("tokens", "tags")}),
    "json cells.csv": in_cells(json.dumps, ("words", "ner_tags")),
    "pandas cells.csv": in_cells(repr),
    "numpy cells.csv": in_cells(lambda items: f"[{' '.join(map(repr, items))}]"),
    "spaced cells.csv": in_cells(" ".join),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_sentences(read, name):
    assert read(FORMS[name], name) == SENTENCES
    assert read(FORMS[name], name, is_labelled=False) == WORDS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_gives_the_same_sentences(read, encoding):
    assert read(conll().replace("\n", "\r\n"), saved_as=encoding) == SENTENCES


WORD = st.text(st.sampled_from("ab#\",;'[]{}1-=é\u00a0"), min_size=1, max_size=4)
TAGGED_SENTENCES = st.lists(
    st.lists(st.tuples(WORD, st.sampled_from(["O", "B-x", "I-x"])), min_size=1, max_size=5), min_size=1, max_size=4
)


@given(TAGGED_SENTENCES, st.sampled_from("\t,;"))
def test_any_words_survive_a_spreadsheet(read, tagged, delimiter):
    sentences = [{"tokens": [word for word, _ in pairs], "tags": [tag for _, tag in pairs]} for pairs in tagged]
    assert read(spreadsheet(delimiter, sentences=SENTENCES + sentences), "a.csv") == SENTENCES + sentences
    assert read(conll(sentences=SENTENCES + sentences)) == SENTENCES + sentences


def test_one_json_row_is_one_sentence(read):
    assert read(json.dumps(SENTENCES[0]), "a.jsonl") == SENTENCES[:1]


def test_another_column_is_chosen_by_its_number_or_its_name(read):
    remarks = []
    assert read(conll("{word} {tag} B-NP O"), columns={"tags": 2}, remarks=remarks) == SENTENCES
    assert "its tag in the column 2" in remarks[0]
    header = ["word", "ner", "chunk"]
    assert read(conll("{word} {tag} B-NP"), header=header) == SENTENCES
    assert read(conll("{word} {tag} B-NP"), header=header, columns={"tags": "chunk"})[2]["tags"] == ["B-NP"] * 3
    with pytest.raises(ConfigError, match=r"no column pos\. Set data\.columns\.tags to one of: 1, 2, 3"):
        read(conll("{word} NN {tag}"), columns={"tags": "pos"})


def test_conllu_gives_its_words_and_parts_of_speech(read):
    lines = ["1 Words word NOUN NNS", "2-3 don't _ _ _", "2 do do AUX VBP", "3 n't not PART RB", "3.1 go go VERB VB"]
    content = "# text = Words don't\n" + "".join("\t".join([*line.split(), *"_____"]) + "\n" for line in lines)
    assert read(content, "a.conllu") == [{"tokens": ["Words", "do", "n't"], "tags": ["NOUN", "AUX", "PART"]}]
    assert read(content, "a.conllu", columns={"tags": "xpos"})[0]["tags"] == ["NNS", "VBP", "RB"]


def test_words_without_tags_are_told_from_lines_of_text(read):
    assert read(conll("{word}"), "a.txt", is_labelled=False) == WORDS
    assert read(conll("{word}"), header=["word", "pos", "tag"], is_labelled=False) == WORDS
    for lines in (["Ann met Bob.", "", "the words and labels", "Hi, you"], ["Ann Lee", "", "Bob Ray"], ["Ann", "Bob"]):
        assert read("\n".join(lines), "a.txt", is_labelled=False) == [{"text": line} for line in lines]
    assert read("text\nAnn met Bob\nHi\n", "a.csv", is_labelled=False) == [{"text": "Ann met Bob"}, {"text": "Hi"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", conll().replace("York\tI-LOC", "York"), "a.conll, line 10 has 'York' and no tag"),
        ("a.conll", conll().replace("#nyc\tB-LOC", "#nyc"), "line 8 has '#nyc' and no tag"),
        ("a.conll", conll("{word} {tag}").replace("New", "Old New"), "line 9 has 3 cells, but the other lines have 2"),
        ("a.conll", conll("{word} NN {tag}").replace("New NN", "New"), "line 9 has 2 cells"),
        ("a.conll", "My tags\n" + conll(), "line 1 has 'My tags' and no tag"),
        ("a.conll", conll("{word}"), "line 1 has '#' and no tag.*raypipe predict"),
        ("a.txt", "It was a dark night.\nRain fell.\nSo we all stayed in bed that day.", "line 1 has .* and no tag"),
        ("a.tsv", "Ann met Bob\tB-PER O B-PER\nHi you\tO O\n", "line 2 has no tokens and no tags.*data.header"),
        (
            "a.jsonl",
            '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["a", "b"], "tags": ["O"]}',
            "row 2 has 2 words but 1 tag",
        ),
        ("a.jsonl", '{"tokens": ["a"], "tags": []}', "row 1 has 1 word but 0 tags"),
        ("a.csv", "tokens,tags\na b,O O\nc d,O O O\n", "line 3 has 2 words but 3 tags"),
        ("a.jsonl", '{"tokens": "Ann left", "tags": [[0, 3, "PER"]]}', "has spans of characters"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O", null]}', "word 2, 'b', has no tag"),
        ("a.csv", "tokens,tags\n\"['a', 'b'\",O O\n", "line 2: tokens starts like a list"),
    ],
)
def test_a_mistake_is_refused_with_its_line(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name)


def test_a_text_is_split_at_spaces_and_around_punctuation():
    text = '"U.S. don\'t," @ann (#nyc) 北京 हिन्दी'
    words = ['"', "U.S", ".", "don't", ",", '"', "@ann", "(", "#nyc", ")", "北", "京", "हिन्दी"]
    assert [text[start:end] for start, end in find_words(text)] == words


@given(st.text())
def test_splitting_a_text_loses_only_its_spaces(text):
    assert "".join(text[start:end] for start, end in find_words(text)) == "".join(text.split())


@pytest.mark.extended
@pytest.mark.skipif(not DATA.is_dir(), reason=f"needs the public data sets in {DATA}")
# The numbers of sentences are those that Derczynski et al. 2017 distribute.
@pytest.mark.parametrize(
    ("name", "count"), [("wnut17train.conll", 3394), ("emerging.dev.conll", 1009), ("emerging.test.annotated", 1287)]
)
def test_wnut_loads_as_it_stands_and_from_a_spreadsheet(read, name, count):
    content = (DATA / "wnut17" / name).read_text(encoding="utf-8")
    sentences = read(content, name)
    assert len(sentences) == count
    assert conll(sentences=sentences) == content.replace("\n\t\n", "\n\n").rstrip("\n") + "\n"
    saved = partial(spreadsheet, sentences=sentences)
    assert read(saved("\t"), "a.txt", saved_as="utf-16") == sentences
    assert read(saved(";"), "a.csv", saved_as="utf-8-sig") == sentences


@pytest.mark.parametrize("space", [" ", "\t"])
def test_the_quotes_of_conll_2003_are_words(read, space):
    entities = '" " O O\nAnn NNP B-NP B-PER\n" " O O\nleft VBD B-VP O\n'.replace(" ", space)
    assert read(entities, "eng.train") == [{"tokens": ['"', "Ann", '"', "left"], "tags": ["O", "B-PER", "O", "O"]}]
    parts_of_speech = 'He PRP\n" "\nleft VBD\n'.replace(" ", space)
    assert read(parts_of_speech, "pos.txt") == [{"tokens": ["He", '"', "left"], "tags": ["PRP", '"', "VBD"]}]


def test_of_two_columns_of_entities_the_outer_one_is_read(read):
    content = "1\tBayern\tB-ORG\tB-LOC\n2\tMünchen\tI-ORG\tO\n3\tin\tO\tO\n4\tRom\tB-LOC\tO\n"
    assert read(content, "germeval.tsv")[0]["tags"] == ["B-ORG", "I-ORG", "O", "B-LOC"]
