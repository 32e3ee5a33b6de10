"""Opening text files as people save them: compressed or not, in any usual encoding, with any line ending."""

import codecs
import io
import json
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
_EXCERPT_BYTES = 32  # short, so that the ASCII around a few foreign words does not drown them
_SAMPLE_BYTES = 2560  # as much as charset_normalizer looks at
_MAX_GARBLED = 0.5  # charset_normalizer's default of 0.2 refuses tables with many symbols such as £ and ½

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
        codec = codecs.lookup(encoding or _get_unicode_encoding(path)).name
        bad_line = _find_bad_line(path, codec)
        if bad_line is not None and encoding is None and codec == "utf-8" and _is_windows_1252(path):
            codec = "cp1252"
            bad_line = _find_bad_line(path, codec)
    except Exception as error:  # the file system and each decompressor fail in ways of their own
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ConfigError(f"{path} can't be read: {reason}. Check the file, or copy it again.") from None
    if bad_line is not None:
        raise ConfigError(
            f"{path}, line {bad_line}: this is not {codec.removesuffix('-sig').upper()} text. The file is binary, "
            "damaged or in another encoding. Save it as UTF-8; or, for a data file, set data.encoding to its "
            "encoding, such as cp1251."
        )
    if remarks is not None and not codec.startswith("utf"):
        if encoding is None:
            remarks.append(f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, set data.encoding.")
        elif _find_bad_line(path, "utf-8") is None and _holds_utf8(path):
            remarks.append(
                f"{path} looks like UTF-8, but is read with data.encoding={encoding}, which may garble it. Save all "
                "the data in one encoding, or set data.encoding=utf-8."
            )
    reading_codec = "utf-8-sig" if codec == "utf-8" else codec  # which drops a byte order mark, if there is one
    with open_bytes(path) as file, io.TextIOWrapper(file, reading_codec) as text:
        yield text


def _get_unicode_encoding(path: Path) -> str:
    """Return the one of UTF-8, UTF-16 and UTF-32 that a file's first bytes show. It need not be JSON."""
    with open_bytes(path) as file:
        return json.detect_encoding(file.read(4))


def _is_windows_1252(path: Path) -> bool:
    """Return whether a file that is not valid UTF-8 gives plausible text in Windows-1252."""
    if _holds_utf8(path):
        return False  # it is UTF-8 with a bad byte, and Windows-1252 would garble its every accent
    sample = b""
    for excerpt in _read_blocks(path, _EXCERPT_BYTES):
        if not excerpt.isascii():
            sample += excerpt
        if len(sample) >= _SAMPLE_BYTES:
            break
    return bool(sample and charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"], threshold=_MAX_GARBLED))


def _holds_utf8(path: Path) -> bool:
    """Return whether a file has any character of several bytes that is valid UTF-8."""
    return any(not block.decode("utf-8", "ignore").isascii() for block in _read_blocks(path))


def _read_blocks(path: Path, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while block := file.read(size):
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
