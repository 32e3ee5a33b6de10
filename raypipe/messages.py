"""Small pieces of the messages that users see."""

import difflib
import json
from collections.abc import Iterable, Sequence

_MAX_VALUE_CHARACTERS = 79


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "2,048 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean X?" for the known name nearest to `name`, or "" if none is near."""
    matches = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    if not matches:
        return ""
    return f" Did you mean {matches[0]}?"


def format_setting(value: object) -> str:
    """Return the value of a setting as YAML spells it, shortened if it is long."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    text = str(value)
    if len(text) > _MAX_VALUE_CHARACTERS:
        return f"{text[: _MAX_VALUE_CHARACTERS - 2]}..."
    return text


def format_list_setting(items: Iterable[object]) -> str:
    """Return a list as a user would type it after `key=`."""
    return f"[{','.join(map(str, items))}]"


def first_few(names: Sequence[str], limit: int) -> str:
    """Join the first `limit` names, and say how many more there are."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit:,} more"
    return text


def first_line(error: BaseException | str) -> str:
    """Return a library's error in one line, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0].rstrip(". ")


def format_json_value(value: object) -> str:
    """Return a value as JSON writes it, without the quotes around a text."""
    return json.dumps(value).strip('"')
