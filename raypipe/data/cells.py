"""What a cell holds, as text, a number or a list, whatever the format of its file."""

import ast
import io
import json
import math
import re
import tokenize
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from raypipe.data.features import ClassValue
from raypipe.errors import ConfigError

_NUMBERS = {
    ".": re.compile(r"[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d*)?(?:[eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d*)(?:,\d*)?(?:[eE][+-]?\d+)?"),
}
_GROUPING = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(?!\d))")


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, where: str, role: str) -> str:
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-8", "replace").decode()  # half a surrogate pair
    if isinstance(value, ClassValue):
        return value.names[value.number]
    if is_missing(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise ConfigError(f"{where}: {role} should be text, not {value!r:.40}. Correct it, or set data.columns.{role}.")


def as_nested(value: Any) -> Any:
    """A list or a mapping, which a CSV file holds as JSON or as Python prints it. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _printed):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError, tokenize.TokenError):
                return parse(value.strip())
    return value


def decimal_mark(cells: Iterable[tuple[str, Any]]) -> str:
    """The mark of a column of numbers, given with their places. 1,234 is read only if another cell shows how."""
    shown: dict[str, tuple[str, str]] = {}
    doubtful = None
    for where, cell in cells:
        if isinstance(cell, str):
            marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(_tidied(cell))]
            if len(marks) == 1:
                shown.setdefault(marks[0], (where, cell))
            elif marks and "," in cell:
                doubtful = doubtful or (where, cell)
    if len(shown) > 1:
        (first, one), (second, other) = shown.values()
        raise ConfigError(
            f"{second} has {other}, but {first} has {one}, so the decimal mark is unclear. Write all with a point."
        )
    if doubtful and not shown:
        raise ConfigError(
            f"{doubtful[0]}: the comma in {doubtful[1]} may mark decimals or thousands. Write the numbers with a "
            "decimal point and no thousands mark."
        )
    return next(iter(shown), ".")


def as_number(value: Any, where: str, role: str, mark: str = ".") -> float:
    number = math.nan
    if isinstance(value, int | float):
        with suppress(OverflowError):
            number = float(value)
    elif isinstance(value, str) and _NUMBERS[mark].fullmatch(text := _tidied(value)):
        with suppress(ValueError):
            number = float(text.replace("." if mark == "," else ",", "").replace(",", "."))
    if not abs(number) < 1e38:
        other = "; for names, use task=classification" * (role == "label")
        raise ConfigError(
            f"{where}: {role} should be a number, not {value!r:.40}. Correct it, or leave it empty{other}."
        )
    return number


def _printed(text: str) -> Any:
    """NumPy prints `['a' 'b']`, which Python would read as one string, and `array([1], dtype=int32)`."""
    parts, ends_value = [], False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.string.strip():
            is_atom = token.type in (tokenize.STRING, tokenize.NUMBER, tokenize.NAME)
            parts.append("," * (ends_value and (is_atom or token.string in "[{-")) + token.string)
            ends_value = is_atom or token.string in "]})"
    return ast.literal_eval(_Unwrapping().visit(ast.parse("".join(parts), mode="eval")))


class _Unwrapping(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        return self.visit(node.args[0]) if getattr(node.func, "id", None) == "array" and node.args else node


def _tidied(text: str) -> str:
    return _GROUPING.sub("", text.strip().replace("\u2212", "-"))
