"""Telling from a file's first lines whether it is a CoNLL file, which may have any suffix, and what its columns are."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from raypipe.data.cells import parse_nested
from raypipe.data.conll_files import CONLLU_COLUMNS, DOCUMENT_START, ENTITY_TAG, ConllLayout, split_line
from raypipe.data.csv_files import EXCEL_DELIMITER_HINT, read_lines
from raypipe.data.files import DataKind, get_data_kind, get_format_suffix
from raypipe.data.records import MAX_ROW_CHARACTERS, ReadOptions, normalize_column_name
from raypipe.errors import ConfigError
from raypipe.io.text import open_text

WORD_COLUMNS = ("tokens", "words", "token", "word")
TAG_COLUMNS = ("tags", "ner_tags", "tag", "ner_tag", "ner", "labels", "label")

_SENTENCE_COLUMNS = ("sentence #", "sentence_id", "sentence id", "sent_id", "sentence_idx", "sentence_num", "sentence")
_CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_DELIMITERS = "\t,; "
_HEAD_LINES = 500
_MAX_HEADER_LINE = 30
_MAX_HEAD_LINE_CHARACTERS = 1 << 16
_NEARLY_ALL = 0.9
_WORD_NUMBER = re.compile(r"\d+(?:[-.]\d+)?")
_JSON_START = re.compile(r'\s*(?:\[\s*(?:[{\["]|\]?\s*$)|\{\s*(?:"|\}?\s*$))')

_Table = list[list[str]]


class _Header(NamedTuple):
    delimiter: str
    names: tuple[str, ...]
    line: int


def find_conll_layout(path: Path, options: ReadOptions, user_columns: Mapping[str, str]) -> ConllLayout | None:
    """Return the layout of a CoNLL file, or None for JSON, a table of sentences, or plain text to predict for."""
    if get_format_suffix(path) == ".parquet":
        return None
    with open_text(path, options.encoding) as file:
        head = [line.rstrip("\n") for line in islice(read_lines(file, _MAX_HEAD_LINE_CHARACTERS), _HEAD_LINES)]
        if _JSON_START.match("\n".join(head)):
            return None
        layout = _find_layout(path, head, options, user_columns)
        if layout is None:
            return None
        return replace(layout, is_quoted=_is_quoted(file, layout))


def _find_layout(
    path: Path, head: list[str], options: ReadOptions, user_columns: Mapping[str, str]
) -> ConllLayout | None:
    hint = EXCEL_DELIMITER_HINT.fullmatch(head[0]) if head else None
    delimiters = options.delimiter or (hint[1] if hint else _DELIMITERS)
    first_line = 2 if hint else 1
    header = _find_header(path, head, delimiters, options)
    if header is not None:
        first_line = header.line + 1
    body = head[first_line - 1 :]
    lines = [line for line in body if _may_be_word_line(line)]
    if not lines:
        return None

    delimiter = header.delimiter if header else _find_delimiter(lines, delimiters)
    table = [split_line(line, delimiter, is_quoted=delimiter != " ") for line in lines]
    names = header.names if header else tuple(map(normalize_column_name, options.header))
    has_breaks = _has_sentence_breaks(body, delimiter)
    if header is None and not options.is_labelled and _find_usual_width(table) < len(names):
        names = ()  # The header is that of the training data, which also has tags.
    if names:
        layout = _match_named_columns(ConllLayout(delimiter, names, first_line), user_columns, has_breaks)
    else:
        layout = _infer_columns(path, table, ConllLayout(delimiter, (), first_line), user_columns)
    is_table = delimiter != " " and (bool(names) or _find_usual_width(table) > 1)
    if layout is None or (is_table and _holds_sentences(table, layout)):
        return None

    if layout.tag_column is not None:
        layout = replace(layout, has_entity_tags=_nearly_all_match(ENTITY_TAG, table, layout.tag_column))
    if options.is_labelled:
        return None if names and layout.tag_column is None else layout
    is_declared = bool(names) or get_format_suffix(path) in _CONLL_SUFFIXES
    return layout if is_declared or _differs_from_plain_text(table, layout, has_breaks) else None


def _may_be_word_line(line: str) -> bool:
    return bool(line.strip(_DELIMITERS + '"')) and not line.startswith(("# ", DOCUMENT_START))


def _has_sentence_breaks(lines: list[str], delimiter: str) -> bool:
    """Return whether there is a blank line between two that are not."""
    filled = [index for index, line in enumerate(lines) if line.strip(f" \t{delimiter}")]
    return filled[-1] - filled[0] >= len(filled)


def _find_header(path: Path, head: list[str], delimiters: str, options: ReadOptions) -> _Header | None:
    """Return the line that names the columns. Only titles may stand above it, and it must not look like a word's."""
    known = set(map(normalize_column_name, [*options.known_columns, *options.header]))
    candidates = []
    for delimiter in delimiters if len(delimiters) == 1 else delimiters + "|":
        table = [split_line(line, delimiter, is_quoted=True) for line in head]
        for index, cells in enumerate(table[:_MAX_HEADER_LINE]):
            names = tuple(map(normalize_column_name, cells))
            known_count = len(known.intersection(names))
            if delimiter == " ":
                is_named = known_count > 1 and _find_usual_width(table) == len(cells)
            elif len(cells) == 1:
                is_named = known_count == 1 and index == 0 and get_data_kind(path) is DataKind.ROWS
            else:
                is_named = known_count > 0
            if is_named and not _ends_with_tag(cells, table):
                candidates.append((known_count, _Header(delimiter, names, index + 1)))
            if sum(map(bool, cells)) > 1:
                break
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _ends_with_tag(cells: list[str], table: _Table) -> bool:
    """Return whether a line's last cell looks like a tag, or ends other lines too."""
    if ENTITY_TAG.fullmatch(cells[-1]):
        return True
    return any(len(other) == len(cells) and other != cells and other[-1] == cells[-1] for other in table)


def _find_delimiter(lines: list[str], delimiters: str) -> str:
    """Return the delimiter that splits most lines alike, or a tab if there is none, as with one column."""
    if len(delimiters) == 1:
        return delimiters

    def count_regular_lines(delimiter: str) -> int:
        table = [split_line(line, delimiter, is_quoted=delimiter != " ") for line in lines]
        width = _find_usual_width(table)
        return sum(len(cells) == width for cells in table) if width > 1 else 0

    if count_regular_lines("\t") >= _NEARLY_ALL * len(lines):  # Splitting at spaces might hide a line with no tag.
        return "\t"
    best = max(delimiters, key=count_regular_lines)
    return best if 2 * count_regular_lines(best) >= len(lines) else "\t"


def _find_usual_width(table: _Table) -> int:
    """Return the number of cells that most lines have; of equally common numbers, the one that comes first."""
    widths = Counter(len(cells) for cells in table if cells)
    return max(widths, key=widths.__getitem__, default=1)


def _match_named_columns(layout: ConllLayout, user_columns: Mapping[str, str], has_breaks: bool) -> ConllLayout | None:
    """Find the columns by their names. Return None if none holds words."""
    tag_column = _find_column(layout.names, user_columns.get("tags"), TAG_COLUMNS)
    word_names = (*WORD_COLUMNS, "text") if has_breaks and tag_column is not None else WORD_COLUMNS
    word_column = _find_column(layout.names, user_columns.get("tokens"), word_names)
    if word_column is None:
        return None
    sentence_column = _find_column(layout.names, None, _SENTENCE_COLUMNS)
    if sentence_column == word_column:
        sentence_column = None
    others = [index for index, name in enumerate(layout.names) if name and index not in (word_column, sentence_column)]
    if tag_column is None and len(others) == 1 and "tags" not in user_columns:
        tag_column = others[0]
    return replace(layout, word_column=word_column, tag_column=tag_column, sentence_column=sentence_column)


def _find_column(names: Sequence[str], chosen: str | None, usual_names: Iterable[str]) -> int | None:
    for name in usual_names if chosen is None else [normalize_column_name(chosen)]:
        if name in names:
            return names.index(name)
    return None


def _infer_columns(path: Path, table: _Table, layout: ConllLayout, user_columns: Mapping[str, str]) -> ConllLayout:
    """Find the columns of a file with no header from what they hold, unless the user has chosen them."""
    width = _find_usual_width(table)
    table = [cells for cells in table if len(cells) == width]
    names = tuple(str(number) for number in range(1, width + 1))
    columns = [index for index in range(width) if any(cells[index] for cells in table)]
    if len(columns) > 2 and _nearly_all_match(_WORD_NUMBER, table, columns[0]):
        del columns[0]

    tag_column = None
    if width == len(CONLLU_COLUMNS) and columns[0] == 1:
        names = CONLLU_COLUMNS
        tag_column = names.index("upos")
    elif len(columns) > 1:
        entity_columns = [index for index in columns if _nearly_all_match(ENTITY_TAG, table, index)]
        if len(entity_columns) > 1 and _has_nested_entities(table, *entity_columns[-2:]):
            entity_columns.pop()
        tag_column = (entity_columns or columns)[-1]
    word_column = next((index for index in columns if index != tag_column), 0)

    chosen = {}
    for role, column in user_columns.items():
        name = normalize_column_name(column)
        if name in names:
            chosen[role] = names.index(name)
        elif width > 2:  # With two columns there is no choice, and the name is meant for the run's other files.
            raise ConfigError(
                f"{path} has no column {column}. Set data.columns.{role} to one of: {', '.join(names)}; or name the "
                "columns with data.header."
            )
    return replace(
        layout, names=names, word_column=chosen.get("tokens", word_column), tag_column=chosen.get("tags", tag_column)
    )


def _has_nested_entities(table: _Table, outer: int, inner: int) -> bool:
    """Return whether a second column of tags only marks entities inside those of the first, as in GermEval."""
    outer_types, inner_types = ({cells[column][2:] for cells in table} for column in (outer, inner))
    is_inside = all(cells[outer] != "O" for cells in table if cells[inner] != "O")
    is_chunks = "NP" in outer_types  # CoNLL-2003 has those before its entities
    return is_inside and inner_types <= outer_types and not is_chunks


def _nearly_all_match(pattern: re.Pattern[str], table: _Table, column: int) -> bool:
    matches = sum(1 for cells in table if column < len(cells) and pattern.fullmatch(cells[column]))
    return matches >= _NEARLY_ALL * len(table)


def _holds_sentences(table: _Table, layout: ConllLayout) -> bool:
    """Return whether the lines have a sentence each: most have several words, or one has several words and tags."""

    def has_several(cells: list[str], column: int | None) -> bool:
        if column is None or column >= len(cells):
            return False
        return " " in cells[column] or isinstance(parse_nested(cells[column]), list)

    long_lines = [cells for cells in table if has_several(cells, layout.word_column)]
    return 2 * len(long_lines) > len(table) or any(has_several(cells, layout.tag_column) for cells in long_lines)


def _differs_from_plain_text(table: _Table, layout: ConllLayout, has_breaks: bool) -> bool:
    """Return whether lines to predict for are too regular to be a text each."""
    width = len(layout.names)
    regular_count = sum(len(cells) == width and " " not in cells[layout.word_column] for cells in table)
    if regular_count < _NEARLY_ALL * len(table):
        return False
    if width == 1:
        return has_breaks
    last_cells_repeat = 2 * len({cells[-1] for cells in table if cells}) < len(table)
    return layout.has_entity_tags or layout.delimiter == "\t" or (has_breaks and last_cells_repeat)


def _is_quoted(file: IO[str], layout: ConllLayout) -> bool:
    """Return whether every quote in a file is one that a spreadsheet would write. If not, quotes are plain text."""
    delimiter = re.escape(layout.delimiter)
    cell = rf' *(?:"(?:[^"]|"")*+"|[^"{delimiter}]*+)'
    quoted_line = re.compile(rf"{cell}(?:{delimiter}{cell})*+\s*")
    has_filled_quotes = False
    for line in islice(read_lines(file, MAX_ROW_CHARACTERS), layout.first_line - 1, None):
        if '"' in line and not line.startswith("# "):
            # CoNLL-2003 has the word " with the part of speech ", which would pass for a quoted space.
            is_two_quotes = layout.delimiter in " \t" and line.startswith(f'"{layout.delimiter}"')
            if is_two_quotes or not quoted_line.fullmatch(line):
                return False
            has_filled_quotes |= any(cell != '""' for cell in re.findall(r'"(?:[^"]|"")*+"', line))
    return has_filled_quotes
