"""Rows of words with their tags, from CoNLL files and from any source that has a sentence in each row."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raypipe.data.cells import as_text, is_missing, parse_list
from raypipe.data.conll_files import read_conll
from raypipe.data.conll_layout import TAG_COLUMNS, WORD_COLUMNS, find_conll_layout
from raypipe.data.reader import RowReader
from raypipe.data.records import ReadOptions, normalize_column_name
from raypipe.data.roles import Row
from raypipe.data.sources import DataSource, FileSource
from raypipe.errors import ConfigError
from raypipe.messages import plural

WORDS_ROLE = "|".join(WORD_COLUMNS)
TAGS_ROLE = "|".join(TAG_COLUMNS)

_UNSPACED_SCRIPTS = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"  # kana and Chinese characters
_TEXT_BETWEEN_SPACES = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\s{_UNSPACED_SCRIPTS}]+")


class TaggedRowReader(RowReader):
    """Reads rows in which `tokens` and `tags` are lists of the same length. `tags` is None if the row has none."""

    def get_options(self, remarks: list[str]) -> ReadOptions:
        """Ask for cells that are lists."""
        chosen = self.matcher.user_columns.get("tokens")
        word_columns = WORD_COLUMNS if chosen is None else [normalize_column_name(chosen)]
        return replace(super().get_options(remarks), has_lists=True, word_columns=word_columns)

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Read each file as CoNLL if it has that form, and otherwise as its suffix says."""
        if not isinstance(source, FileSource):
            yield from map(self._parse_lists, super().read_rows(source, remarks))
            return
        options = self.get_options(remarks)
        for path in source.paths:
            layout = find_conll_layout(path, options, self.matcher.user_columns)
            if layout is None:
                yield from map(self._parse_lists, super().read_rows(FileSource(source.name, [path]), remarks))
            else:
                yield from read_conll(path, layout, options)

    def _parse_lists(self, row: Row) -> Row:
        where, values = row
        if "tokens" not in values:
            return row
        words = [as_text(word, where, "tokens") for word in _split_cell(values["tokens"], where, "tokens")]
        tags = _parse_tags(values["tags"], words, where) if self.is_labelled else None
        return Row(where, {"tokens": words, "tags": tags})


def find_words(text: str) -> list[tuple[int, int]]:
    """Return where each word of a plain text starts and ends.

    Punctuation at either end of a word is split off, apart from the @ or # that begins a name or a hashtag. In Chinese
    and Japanese, each character is a word.
    """
    spans = []
    for match in _TEXT_BETWEEN_SPACES.finditer(text):
        start, end = match.span()
        while start < end and _is_punctuation(text[start]) and text[start] not in "@#":
            start += 1
        while start < end and _is_punctuation(text[end - 1]):
            end -= 1
        spans += [(index, index + 1) for index in range(match.start(), start)]
        if start < end:
            spans.append((start, end))
        spans += [(index, index + 1) for index in range(end, match.end())]
    return spans


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def _split_cell(cell: Any, where: str, role: str) -> list[Any]:
    """Return the items of a list, or the parts of a text between its spaces."""
    items = parse_list(cell, where, role)
    if items is not None:
        return items
    return as_text(cell, where, role).split()


def _parse_tags(cell: Any, words: list[str], where: str) -> list[Any] | None:
    """Return a tag for each word, or None if the row is not tagged at all, as in a test set."""
    if is_missing(cell):
        return None
    tags = _split_cell(cell, where, "tags")
    if len(tags) == 1 < len(words) and isinstance(tags[0], str):
        tags = tags[0].split(",")
    elif isinstance(cell, str) and len(tags) > 1 and all(re.fullmatch(".+,", str(tag)) for tag in tags[:-1]):
        tags = cell.split(",")
    if any(isinstance(tag, list | dict) for tag in tags):
        raise ConfigError(f"{where} has spans of characters, such as {tags[0]!r:.40}. Give one tag for each word.")
    if len(tags) != len(words):
        raise ConfigError(
            f"{where} has {plural(len(words), 'word')} but {plural(len(tags), 'tag')}. Give one tag for each word."
        )
    untagged = [index for index, tag in enumerate(tags) if is_missing(tag)]
    if len(untagged) == len(tags):
        return None
    if untagged:
        raise ConfigError(
            f"{where}: word {untagged[0] + 1}, {words[untagged[0]]!r:.40}, has no tag. Give it one, or -100 to leave "
            "it out."
        )
    return tags
