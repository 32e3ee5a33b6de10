"""Opening text files as people save them: compressed or not, in any usual encoding, with any line ending."""

import codecs
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import charset_normalizer
from xopen import xopen

from raypipe.errors import ConfigError
from raypipe.messages import first_line

_BLOCK_BYTES = 1 << 14
_HEAD_BYTES = 4096
_SAMPLE_BYTES = 2048
_EXCERPT_BYTES = 4  # so short that the ASCII around a few foreign words does not drown them
_CHUNK_BYTES = 32  # charset_normalizer averages its score over chunks, so one odd word does not decide
_SURROGATE_LEAD_BYTES = range(0xD8, 0xDC)

_MARKED_ENCODINGS = ["utf_16", "utf_32"]  # charset_normalizer tries these only after a byte order mark
_CYRILLIC = "cp1251"  # it is never read, but the code pages of other scripts look better in it than in Windows-1252
_WESTERN_HEAD_START = 0.35  # in charset_normalizer's score of how garbled a reading is

# No text holds a NUL, so one search finds both binary data and the bytes that don't decode.
_BAD_BYTES_TO_NUL = "raypipe.bad_bytes_to_nul"
codecs.register_error(_BAD_BYTES_TO_NUL, lambda error: ("\0", error.end))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading, decompressing it if its content is compressed."""
    # Given a name, xopen would trust its suffix, but browsers decompress downloads and leave the ".gz" on.
    with open(os.open(path, os.O_RDONLY), "rb") as stored, xopen(stored, "rb", threads=0) as file:
        yield file


@contextmanager
def open_text(path: Path, encoding: str | None = None, remarks: list[str] | None = None) -> Iterator[IO[str]]:
    """Open a text file for reading, with every line ending as "\\n".

    The encoding is detected unless it is given. The whole file is checked first, so a file that does not decode is
    refused here, with the line at fault. `remarks` is told when the encoding may well be the wrong one.
    """
    try:
        codec = codecs.lookup(encoding or _detect_encoding(path)).name
        reading_codec = "utf-8-sig" if codec == "utf-8" else codec  # which drops a byte order mark, if there is one
        bad_line = _find_bad_line(path, reading_codec)
    except Exception as error:  # the file system and each decompressor fail in ways of their own
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ConfigError(f"{path} can't be read: {reason}. Check the file, or copy it again.") from None
    if bad_line is not None:
        raise ConfigError(
            f"{path}, line {bad_line}: this is not {codec.upper()} text. The file is binary, damaged or in another "
            "encoding. Save it as UTF-8; or, for a data file, set data.encoding to its encoding, such as cp1251."
        )
    if remarks is not None and not codec.startswith("utf"):
        if encoding is None:
            remarks.append(f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, set data.encoding.")
        elif _find_bad_line(path, "utf-8") is None and _holds_utf8(path):
            remarks.append(
                f"{path} looks like UTF-8, but is read with data.encoding={encoding}, which may garble it. Save all "
                "the data in one encoding, or set data.encoding=utf-8."
            )
    with open_bytes(path) as file, io.TextIOWrapper(file, reading_codec) as text:
        yield text


def _detect_encoding(path: Path) -> str:
    """Return the encoding in which to read a file. For one that is to be refused it is UTF-8, which then fails."""
    sample = _read_sample(path)
    matches = charset_normalizer.from_bytes(
        sample,
        cp_isolation=[*_MARKED_ENCODINGS, *_list_unmarked_candidates(path)],
        threshold=math.inf,  # code, emoji and mixed scripts look garbled, and must still be read
        steps=max(1, len(sample) // _CHUNK_BYTES),
        chunk_size=_CHUNK_BYTES,
        preemptive_behaviour=False,  # an "encoding=" inside the text is data
    )
    scores = {name: match.chaos for match in matches for name in match.could_be_from_charset}

    if "utf_8" in scores or not scores:
        return "utf_8"
    if "cp1252" in scores:
        scores["cp1252"] -= _WESTERN_HEAD_START
    best = min(scores, key=scores.__getitem__)
    if best == _CYRILLIC:
        return "utf_8"
    # Windows-1252 also decodes binary data, and a UTF-8 file with one bad byte, whose every accent it would garble.
    if best == "cp1252" and (b"\0" in sample or _holds_utf8(path)):
        return "utf_8"
    return best


def _list_unmarked_candidates(path: Path) -> list[str]:
    """Return the encodings that a file with no byte order mark may have.

    Nearly any bytes decode as UTF-16, in either order, so it is offered only if every other byte is mostly zero.
    """
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    if head[1::2].count(0) > len(head) / 4:
        return ["utf_16_le"]
    if head[0::2].count(0) > len(head) / 4:
        return ["utf_16_be"]
    return ["utf_8", "cp1252", _CYRILLIC]


def _read_sample(path: Path) -> bytes:
    """Return the start of a file, joined with the first excerpts that are not plain ASCII, wherever they are.

    A character that is cut by the end of one excerpt goes on in the next, which is therefore in the sample too.
    """
    sample = b""
    for block in _read_blocks(path):
        if sample and _is_plain_ascii(block):
            continue
        for start in range(0, len(block), _EXCERPT_BYTES):
            excerpt = block[start : start + _EXCERPT_BYTES]
            if not sample or not _is_plain_ascii(excerpt):
                sample += excerpt
            if len(sample) > _SAMPLE_BYTES:
                return _drop_cut_character(sample)
    return sample


def _drop_cut_character(sample: bytes) -> bytes:
    """Shorten a sample until it can't end in half a surrogate pair of UTF-16.

    UTF-8 that is cut needs no such care, since `_detect_encoding` then takes it for UTF-8 with a bad byte.
    """
    while any(byte in _SURROGATE_LEAD_BYTES for byte in sample[-2:]):
        sample = sample[:-_EXCERPT_BYTES]
    return sample


def _is_plain_ascii(content: bytes) -> bool:
    return content.isascii() and b"\0" not in content


def _holds_utf8(path: Path) -> bool:
    """Return whether a file has any character of several bytes that is valid UTF-8."""
    return any(not block.decode("utf-8", "ignore").isascii() for block in _read_blocks(path))


def _read_blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while block := file.read(_BLOCK_BYTES):
            yield block


def _find_bad_line(path: Path, encoding: str) -> int | None:
    """Return the number of the first line that does not decode or that holds a NUL, or None."""
    line = 1
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding, errors=_BAD_BYTES_TO_NUL) as text:
        while block := text.read(_BLOCK_BYTES):
            good_text, nul, _ = block.partition("\0")
            line += good_text.count("\n")
            if nul:
                return line
    return None
