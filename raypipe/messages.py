"""Small pieces of the messages that users see."""

import difflib
from collections.abc import Iterable, Sequence


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "2,048 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean X?" for the known name nearest to `name`, or "" if none is near."""
    near = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {near[0]}?" if near else ""


def format_list_setting(items: Iterable[object]) -> str:
    """A list as a user would type it after `key=`."""
    return f"[{','.join(map(str, items))}]"


def first_few(names: Sequence[str], most: int) -> str:
    """The start of a list that may be too long to show."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def first_line(error: BaseException) -> str:
    """A library's error in one line, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
