"""Reading a cell as text, a number or a list, whatever the format of its file.

In these functions `where` is the place of the cell's row and `role` is what the cell is for. Both are for messages.
"""

import ast
import io
import json
import math
import re
import tokenize
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from raypipe.data.records import ClassValue
from raypipe.errors import ConfigError

_NUMBER_BY_DECIMAL_MARK = {
    ".": re.compile(r"[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d*)?(?:[eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d*)(?:,\d*)?(?:[eE][+-]?\d+)?"),
}
_SPACE_BETWEEN_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(?!\d))")
_START_OF_LIST = re.compile(r"""\s*\[['"\u2018\u201c]""")
_START_OF_TUPLE = re.compile(r"""\s*\((?:['"\d].*,.*)?\)\s*$""")
_MAX_MAGNITUDE = 1e38  # a little more overflows float32


def is_missing(value: Any) -> bool:
    """Return whether a cell is empty: blank text, None or NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, where: str, role: str) -> str:
    """Return a cell as text. A number is spelled as in JSON, and a list or a dict is refused."""
    if isinstance(value, str):
        if value.isascii():
            return value
        return value.encode("utf-8", "replace").decode()  # JSON can hold half a surrogate pair, which is not text
    if isinstance(value, ClassValue):
        return value.names[value.number]
    if is_missing(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise ConfigError(f"{where}: {role} should be text, not {value!r:.40}. Correct it, or set data.columns.{role}.")


def as_number(value: Any, where: str, role: str, decimal_mark: str = ".") -> float:
    """Return a cell as a finite number. Text may have marks between its thousands."""
    number = math.nan
    if isinstance(value, int | float):
        with suppress(OverflowError):
            number = float(value)
    elif isinstance(value, str):
        number = _parse_number(value, decimal_mark)
    if math.isnan(number) or abs(number) >= _MAX_MAGNITUDE:
        fix = "Correct it, or leave it empty"
        if role == "label":
            fix += "; for names, use task=classification"
        raise ConfigError(f"{where}: {role} should be a number, not {value!r:.40}. {fix}.")
    return number


def find_decimal_mark(cells: Iterable[tuple[str, Any]]) -> str:
    """Return "." or ",": the decimal mark of a column of numbers, given as `(where, cell)` pairs.

    A cell such as 1,234 can be read both ways, and is accepted only if another cell shows which is meant.
    """
    first_cell_by_mark: dict[str, tuple[str, str]] = {}
    first_ambiguous = None
    for where, cell in cells:
        if not isinstance(cell, str):
            continue
        text = _normalize_number(cell)
        marks = [mark for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items() if pattern.fullmatch(text)]
        if len(marks) == 1:
            first_cell_by_mark.setdefault(marks[0], (where, cell))
        elif marks and "," in cell and first_ambiguous is None:
            first_ambiguous = (where, cell)

    if len(first_cell_by_mark) > 1:
        (earlier_where, earlier_cell), (later_where, later_cell) = first_cell_by_mark.values()
        raise ConfigError(
            f"{later_where} has {later_cell}, but {earlier_where} has {earlier_cell}, so the decimal mark is unclear. "
            "Write all with a point."
        )
    if first_ambiguous and not first_cell_by_mark:
        where, cell = first_ambiguous
        raise ConfigError(
            f"{where}: the comma in {cell} may mark decimals or thousands. Write the numbers with a decimal point "
            "and no thousands mark."
        )
    return next(iter(first_cell_by_mark), ".")


def _parse_number(text: str, decimal_mark: str) -> float:
    """Return the number that a text spells, or NaN."""
    text = _normalize_number(text)
    if not _NUMBER_BY_DECIMAL_MARK[decimal_mark].fullmatch(text):
        return math.nan
    thousands_mark = "." if decimal_mark == "," else ","
    try:
        return float(text.replace(thousands_mark, "").replace(",", "."))
    except ValueError:
        return math.nan


def _normalize_number(text: str) -> str:
    """Remove spaces and apostrophes between thousands, and replace a typographic minus sign."""
    return _SPACE_BETWEEN_THOUSANDS.sub("", text.strip().replace("\u2212", "-"))


def parse_nested(value: Any) -> Any:
    """Return the list or dict that a text cell holds, as JSON or as Python prints it. Any other cell stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _parse_printed_literal):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError, tokenize.TokenError):
                return parse(value.strip())
    return value


def parse_list(value: Any, where: str, role: str) -> list[Any] | None:
    """Return the items of a cell that is a list, or a text of one. For any other cell, return None."""
    if isinstance(value, ClassValue):
        return None
    parsed = parse_nested(value)
    if isinstance(value, str) and _START_OF_TUPLE.match(value):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            parsed = ast.literal_eval(value.strip())
    if isinstance(parsed, set):
        return sorted(parsed, key=str)
    if isinstance(parsed, list | tuple):
        return list(parsed)
    if isinstance(value, str) and _START_OF_LIST.match(value):
        raise ConfigError(
            f"{where}: {role} starts like a list, but is not a whole one: {value!r:.40}. Write it as in JSON, with "
            "straight quotes around each item."
        )
    return None


def _parse_printed_literal(text: str) -> Any:
    """Parse a list or a dict as Python or NumPy prints it.

    NumPy leaves out the commas, and Python would read its `['a' 'b']` as one string, so they are put back first.
    """
    pieces = []
    follows_value = False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if not token.string.strip():
            continue
        is_scalar = token.type in (tokenize.STRING, tokenize.NUMBER, tokenize.NAME)
        starts_value = is_scalar or token.string in "[{-"
        if follows_value and starts_value:
            pieces.append(",")
        pieces.append(token.string)
        follows_value = is_scalar or token.string in "]})"
    tree = ast.parse("".join(pieces), mode="eval")
    return ast.literal_eval(_ArrayCallRemover().visit(tree))


class _ArrayCallRemover(ast.NodeTransformer):
    """Replaces NumPy's `array([1], dtype=int32)` by `[1]`."""

    def visit_Call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Name) and node.func.id == "array" and node.args:
            return self.visit(node.args[0])
        return node
