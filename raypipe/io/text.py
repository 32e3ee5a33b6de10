"""Opening text as people save it: gzipped or not, in UTF-8, UTF-16 or Windows-1252, with any line ending."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from raypipe.errors import ConfigError

_BLOCK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# Western text has accented letters among plain ones. Cyrillic, Greek and CJK code pages have long runs of high bytes.
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{5}|[\x80-\xff]{8}")


def open_text(path: Path, encoding: str | None = None) -> IO[str]:
    """Open `path` for reading, with every line ending as "\\n". A file that may be misread is refused."""
    try:
        return io.TextIOWrapper(_open_bytes(path), encoding=encoding or _encoding(path))
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path} can't be read: {reason}. Check the file, or copy it again.") from None


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def _blocks(path: Path) -> Iterator[bytes]:
    with _open_bytes(path) as file:
        while block := file.read(_BLOCK):
            yield block


def _encoding(path: Path) -> str:
    head = next(_blocks(path), b"")[:4096]
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), None) or _unmarked(head)
    line = _first_bad_line(path, encoding)
    if line is None:
        return encoding
    if encoding == "utf-8" and _is_western(path) and _first_bad_line(path, "cp1252") is None:
        return "cp1252"
    raise ConfigError(
        f"{path}, line {line}: this is not {encoding.removesuffix('-sig').upper()} text. "
        "The file is binary, damaged or in another encoding. Save it as UTF-8."
    )


def _unmarked(head: bytes) -> str:
    """In UTF-16 without a mark, every other byte of Latin text is zero."""
    if head[1::2].count(0) > len(head) / 4:
        return "utf-16-le"
    return "utf-16-be" if head[0::2].count(0) > len(head) / 4 else "utf-8"


def _is_western(path: Path) -> bool:
    return not any(_UTF8_SEQUENCE.search(block) or _OTHER_SCRIPT.search(block) for block in _blocks(path))


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in _blocks(path):
            text = decoder.decode(block)
            if "\0" in text:
                return line + text.count("\n", 0, text.index("\0"))
            line += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None
