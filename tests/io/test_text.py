"""Text as people save it reads as it was written, or is refused with the file, line and cause."""

import bz2
import gzip
import lzma

import pytest

from raypipe import ConfigError
from raypipe.io.text import open_text

TEXT = "Café “naïve” – 5 €\nnull\n\nlast line\n"
RUSSIAN = "Привет, мир"
ASCII_LINES = 100_000
ASCII_TEXT = "plain text, nothing more\n" * ASCII_LINES
UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.fixture
def read(tmp_path):
    """A function that saves bytes as a file and returns its text."""

    def save_and_read(content, encoding=None, name="a.txt"):
        (tmp_path / name).write_bytes(content)
        with open_text(tmp_path / name, encoding) as file:
            return file.read()

    return save_and_read


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", [*UNICODE_ENCODINGS, "cp1252"])
def test_text_reads_the_same_in_every_encoding(read, encoding, ending, is_gzipped):
    content = TEXT.replace("\n", ending).encode(encoding)
    assert read(gzip.compress(content) if is_gzipped else content) == TEXT


@pytest.mark.parametrize("encoding", [*UNICODE_ENCODINGS, "cp1252"])
@pytest.mark.parametrize("text", ["", "a", "é", "a: é\n", "# coding: latin-1\né"])
def test_a_tiny_file_is_read(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_be_megabytes_in(read, encoding):
    assert read((ASCII_TEXT + TEXT).encode(encoding)) == ASCII_TEXT + TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["😀", "漢", "é", "a 😀", "→≈{}±§¤\x1b[0m", "Привет 你好 مرحبا café "])
@pytest.mark.parametrize("offset", range(4))
def test_symbols_and_mixed_scripts_are_read_wherever_a_block_ends(read, encoding, text, offset):
    text = "x" * offset + "\n" + text * 20_000
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_byte_order_mark_is_read_in_any_script(read, encoding):
    text = "text\n" + f"{RUSSIAN}\n" * 100
    assert read(text.encode(encoding)) == text

    with pytest.raises(ConfigError, match=r"line 1: this is not UTF-8.*data\.encoding"):
        read(RUSSIAN.encode(encoding))
    assert read(RUSSIAN.encode(encoding), encoding) == RUSSIAN


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, bytes])
def test_compression_is_told_by_the_content_and_not_the_name(read, compress):
    assert read(compress(TEXT.encode()), name="a.txt.gz") == TEXT


@pytest.mark.parametrize("encoding", ["cp1251", "koi8_r", "cp866"])
@pytest.mark.parametrize("lines_before", [1, ASCII_LINES])
def test_a_cyrillic_code_page_is_refused_until_it_is_named(read, encoding, lines_before):
    text = "fine\n" * lines_before + RUSSIAN
    with pytest.raises(ConfigError, match=rf"line {lines_before + 1}: this is not UTF-8.*data\.encoding"):
        read(text.encode(encoding))
    assert read(text.encode(encoding), encoding) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é\né\n".encode() + b"caf\xe9", "line 3: this is not UTF-8"),
        (b"caf\xe9\n" + (ASCII_TEXT + TEXT).encode(), "line 1: this is not UTF-8"),
        ("é\n".encode() * 50_000 + b"\xff", "line 50001: this is not UTF-8"),
        (("é\n" * 50_000).encode("utf-16") + b"x", "line 50001: this is not UTF-16"),
        (b"text, and then\n\0", "line 2"),
        (ASCII_TEXT.encode() + "appended by PowerShell\n".encode("utf-16-le"), f"line {ASCII_LINES + 1}"),
        (gzip.compress(b"some text" * 99)[:-12], "can't be read"),
    ],
    ids=["bad byte", "bad byte first", "bad byte late", "cut UTF-16", "NUL", "joined UTF-16", "cut gzip"],
)
def test_text_that_may_be_misread_is_refused(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("saved", "named", "count"), [("cp1252", None, 1), ("cp1252", "cp1252", 0), ("utf-8", None, 0)]
)
def test_the_user_is_told_when_the_encoding_is_a_guess(tmp_path, saved, named, count):
    (tmp_path / "a.txt").write_text(TEXT, encoding=saved)
    remarks = []
    with open_text(tmp_path / "a.txt", named, remarks):
        assert ["read as Windows-1252" in remark for remark in remarks] == [True] * count


@pytest.mark.parametrize(("text", "saved", "count"), [("да", "utf-8", 1), ("да", "cp1251", 0), ("yes", "utf-8", 0)])
def test_the_user_is_told_when_utf8_is_read_in_the_encoding_of_other_files(tmp_path, text, saved, count):
    (tmp_path / "a.txt").write_text(text, encoding=saved)
    remarks = []
    with open_text(tmp_path / "a.txt", "cp1251", remarks):
        assert ["looks like UTF-8" in remark for remark in remarks] == [True] * count


def test_a_named_encoding_is_checked_too(read):
    assert read(TEXT.encode("utf-8-sig"), "utf8") == TEXT
    with pytest.raises(ConfigError, match="line 2: this is not ASCII"):
        read("fine\né".encode(), "ascii")
