"""Files as people save them give the rows of the clean file, or a message with the file, line and cause."""

import gzip
import json

import pandas as pd
import pytest

from raypipe import ConfigError
from raypipe.data.files import find_files
from raypipe.data.records import Dialect
from raypipe.data.sources import FileSource
from raypipe.data.text import file_text, token_blocks
from raypipe.io.text import open_text
from tests import zoo

TEXT = "Café “naïve” – 5 €\nnull\n\nlast line\n"
ROWS = [{"text": "null"}, {"text": "007"}, {"text": "two\nlines \u2028 é"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read_records(path):
    return FileSource(str(path), [path]).records(Dialect())


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_text_reads_the_same_in_every_encoding(tmp_path, encoding, ending, zipped):
    content = TEXT.replace("\n", ending).encode(encoding)
    (tmp_path / "a.txt").write_bytes(gzip.compress(content, mtime=0) if zipped else content)
    with open_text(tmp_path / "a.txt") as file:
        assert file.read() == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\n" + "Привет, мир".encode("cp1251"), "line 2: this is not UTF-8"),
        ("é\né\n".encode() + b"caf\xe9", "line 3: this is not UTF-8"),
        (b"text, and then\n\0", "line 2"),
        (gzip.compress(b"some text" * 99, mtime=0)[:-12], "can't be read"),
    ],
)
def test_text_that_may_be_misread_is_refused(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        open_text(tmp_path / "a.txt")


@pytest.mark.parametrize("prefix_space", [False, True])
def test_blocks_hold_the_tokens_of_the_whole_text(tmp_path, prefix_space):
    text, tokenizer = zoo.TEXT[:300_000], zoo.tokenizer(prefix_space)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    blocks = list(token_blocks([file_text(tmp_path / "a.txt")], tokenizer, 128))
    assert {len(block) for block in blocks[:-1]} == {128}
    assert [token for block in blocks for token in block] == tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\n" + LINES.replace("\n", "\r\n\r\n").rstrip(),
        LINES.replace('"text"', '" Text"'),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_the_form_of_json_is_told_by_its_content(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content.encode())
    assert [record.columns for record in read_records(tmp_path / "a.json")] == ROWS


def test_parquet_gives_the_same_rows(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    for name in ("a.parquet", "a.parquet.gz"):
        assert [record.columns for record in read_records(tmp_path / name)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"text": "cut', r"a\.jsonl, line 4: this is not valid JSON"),
        ("a.json", "[1, 2]", "row 1 is not an object"),
        ("a.parquet", "PAR1 and no more", "is not a whole Parquet file"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(ConfigError, match=message):
        list(read_records(tmp_path / name))


def test_a_folder_and_a_glob_give_their_files_in_name_order(tmp_path):
    folder = tmp_path / "data [v2]"
    (folder / "inner").mkdir(parents=True)
    for name in ("b.txt", "a.txt", "inner/c.txt", ".DS_Store"):
        (folder / name).write_text("x")
    assert [path.name for path in find_files("data.train", str(folder))] == ["a.txt", "b.txt", "c.txt"]
    assert [path.name for path in find_files("data.train", f"{tmp_path}/*/*.txt")] == ["a.txt", "b.txt"]
    with pytest.raises(ConfigError, match=r"Did you mean a\.txt"):
        find_files("data.train", str(folder / "a.text"))


@pytest.mark.parametrize(
    ("names", "train", "evaluation"),
    [
        ("dev.tsv notes.tsv test.tsv train.tsv", "train.tsv", "dev.tsv"),
        ("wiki.test.raw wiki.train.head.raw", "wiki.train.head.raw", "wiki.test.raw"),
        ("emma.txt on-the-train.txt turing-test.txt", "all", "all"),
        ("LICENSE.txt train.tsv", "train.tsv", None),
        ("dev.csv test.csv", None, "dev.csv"),
        ("test/1.png train/cat/1.png train/license/1.png", "train/cat/1.png train/license/1.png", "test/1.png"),
        ("test/train.png train/test.png", "all", "all"),
    ],
)
def test_of_a_folder_of_splits_each_setting_takes_its_own(tmp_path, names, train, evaluation):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    for key, expected in (("data.train", train), ("data.eval", evaluation)):
        if expected is None:
            with pytest.raises(ConfigError, match=r"has no \w+ split"):
                find_files(key, str(tmp_path))
        else:
            found = " ".join(str(path.relative_to(tmp_path)) for path in find_files(key, str(tmp_path)))
            assert found == (names if expected == "all" else expected)
