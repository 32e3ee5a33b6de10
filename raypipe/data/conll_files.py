"""Sentences from CoNLL files: a word on each line with its tag, and a blank line after each sentence.

`conll_layout.py` finds a file's layout from its first lines. Here every line is checked against that layout.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from raypipe.data.csv_files import read_lines
from raypipe.data.records import MAX_ROW_CHARACTERS, ReadOptions, RowTooLongError, normalize_column_name
from raypipe.data.roles import Row
from raypipe.errors import ConfigError
from raypipe.io.text import open_text
from raypipe.messages import plural

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
DOCUMENT_START = "-DOCSTART-"
ENTITY_TAG = re.compile(r"O|[BIESLU](?:[-_].+)?")
_KEY_AND_VALUE = re.compile(r"# [\w. ]+ = ")
_SPACES = re.compile(r"[ \t]+")


@dataclass(frozen=True)
class ConllLayout:
    """How the lines of one CoNLL file are to be read."""

    delimiter: str
    """A space stands for any run of spaces and tabs."""
    names: tuple[str, ...]
    """The names of the columns. In a file that gives none, they are their numbers from 1."""
    first_line: int
    """The number of the first line after any header."""
    word_column: int = 0
    tag_column: int | None = None
    sentence_column: int | None = None
    """A column whose value changes where a sentence begins, as in tables that have no blank rows."""
    has_entity_tags: bool = False
    """Whether the tags look like `O` and `B-PER`."""
    is_quoted: bool = False


def read_conll(path: Path, layout: ConllLayout, options: ReadOptions) -> Iterator[Row]:
    """Yield a row for each sentence, with its `tokens` and, unless it is to be predicted for, its `tags`."""
    options.remarks.append(_describe_layout(layout, options.is_labelled))
    sentence_count = 0
    with open_text(path, options.encoding, options.remarks) as file:
        for first_line, lines in _read_sentences(path, file, layout, options):
            sentence_count += 1
            values = {"tokens": [cells[layout.word_column] for cells in lines]}
            if options.is_labelled and layout.tag_column is not None:
                values["tags"] = [cells[layout.tag_column] for cells in lines]
            yield Row(f"{path}, sentence at line {first_line}", values)
    if sentence_count == 1:
        options.remarks.append(f"{path} has no blank line between its words, so it is one sentence.")


def _describe_layout(layout: ConllLayout, is_labelled: bool) -> str:
    text = "Reading a word from each line, as in CoNLL"
    if len(layout.names) > 2:
        text += f", in the column {layout.names[layout.word_column]}"
        if is_labelled and layout.tag_column is not None:
            text += f", and its tag in the column {layout.names[layout.tag_column]}. For another, set data.columns.tags"
    return f"{text}."


def split_line(line: str, delimiter: str, is_quoted: bool) -> list[str]:
    """Return a line's cells, without the space around them and without the empty ones at its end."""
    cells = _SPACES.split(line.strip(" \t")) if delimiter == " " else line.split(delimiter)
    if is_quoted and '"' in line:
        with suppress(csv.Error):  # The quote is then a word, or a part of one.
            cells = next(csv.reader([line.rstrip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    cells = [cell.strip(" \t") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _read_sentences(
    path: Path, file: IO[str], layout: ConllLayout, options: ReadOptions
) -> Iterator[tuple[int, list[list[str]]]]:
    """Yield the number of each sentence's first line, and the cells of its words."""
    sentence: list[list[str]] = []
    sentence_id = ""
    first_line = 0
    characters = 0
    comment_lines = []
    lines = enumerate(read_lines(file, MAX_ROW_CHARACTERS + 1), start=1)
    for number, line in islice(lines, layout.first_line - 1, None):
        line = line.rstrip("\n")
        cells = split_line(line, layout.delimiter, layout.is_quoted)
        if not sentence and _is_comment(line, cells, layout):
            comment_lines.append(number)
            continue
        if layout.names == CONLLU_COLUMNS and cells and re.fullmatch(r"\d+[-.]\d+", cells[0]):
            continue  # A contraction's own line, or an empty node. The words follow on lines of their own.

        is_break = _is_sentence_break(cells, layout)
        previous_id = sentence_id
        if layout.sentence_column is not None and layout.sentence_column < len(cells):
            sentence_id = cells[layout.sentence_column] or sentence_id
        if sentence and (is_break or sentence_id != previous_id):
            yield first_line, sentence
            sentence = []
        if is_break:
            continue
        if not sentence:
            first_line, characters = number, 0
        characters += len(line)
        if characters > MAX_ROW_CHARACTERS:
            raise RowTooLongError.at(f"{path}, line {first_line}")
        sentence.append(_fit_to_columns(cells, line, f"{path}, line {number}", layout, options.is_labelled))
    if sentence:
        yield first_line, sentence
    if comment_lines:
        options.remarks.append(
            f"Skipped {plural(len(comment_lines), 'comment')}, first {path}, line {comment_lines[0]}."
        )


def _is_comment(line: str, cells: list[str], layout: ConllLayout) -> bool:
    """Return whether a line before a sentence is a comment, and not the word # or a hashtag."""
    if not cells or not cells[0].startswith("#"):
        return False
    if layout.word_column > 0:
        return len(cells) != len(layout.names) or cells[0] == "#"
    if not line.lstrip('"').startswith("# "):
        return False
    if layout.delimiter != " ":
        return " " in cells[0] and (len(cells) != len(layout.names) or len(cells) == 1 or "=" in line)
    if len(cells) != len(layout.names) or _KEY_AND_VALUE.match(line):
        return True
    return layout.has_entity_tags and not ENTITY_TAG.fullmatch(cells[layout.tag_column or 0])


def _is_sentence_break(cells: list[str], layout: ConllLayout) -> bool:
    """Return whether a line is blank, starts a document, or repeats the header."""
    if not "".join(cells).strip() or cells[0].startswith(DOCUMENT_START):
        return True
    read_cells = [cell for index, cell in enumerate(cells) if index in (layout.word_column, layout.tag_column)]
    if len(read_cells) == 2 and not any(read_cells):  # Another column may be filled throughout.
        return True
    if layout.first_line == 1 or len(cells) != len(layout.names) or len(cells) == 1:
        return False
    return tuple(map(normalize_column_name, cells)) == layout.names


def _fit_to_columns(cells: list[str], line: str, where: str, layout: ConllLayout, is_labelled: bool) -> list[str]:
    """Return one cell for each column, or refuse a line that has too many or too few."""
    width = len(layout.names)
    if layout.delimiter == "\t" and len(cells) != width and width > 1:  # A tab may be doubled, or typed as a space.
        filled = [cell for cell in cells if cell]
        if len(cells) == 1 and layout.has_entity_tags and ENTITY_TAG.fullmatch(cells[0].rpartition(" ")[2]):
            filled = split_line(line, " ", is_quoted=False)
        if len(filled) == width:
            cells = filled
    has_tag = layout.tag_column is not None and layout.tag_column < len(cells) and cells[layout.tag_column]
    lacks_tag = is_labelled and not has_tag
    if lacks_tag and len(cells) == 1:
        raise ConfigError(
            f"{where} has {cells[0]!r:.40} and no tag. Write each word with a tab and its tag on a line, and a blank "
            "line after each sentence. To predict for words with no tags, use raypipe predict."
        )
    if lacks_tag or not layout.word_column < len(cells) <= width:
        raise ConfigError(
            f"{where} has {plural(sum(map(bool, cells)), 'cell')}, but the other lines have {width}: {line!r:.60}. "
            "Give each word one line, with all its columns. If they are split in the wrong places, set data.delimiter."
        )
    return cells
