"""The errors that a user sees. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable, Sequence


class RaypipeError(Exception):
    """Base of every error that raypipe reports without a traceback."""

    exit_status = 1


class ConfigError(RaypipeError, ValueError):
    """The config, the data or the model can't be used as given."""

    exit_status = 2


class RunError(RaypipeError, RuntimeError):
    """The run started and then failed."""


class SplitError(RunError):
    """The model did something that its dry run did not show, so a segment lacks a value that it needs."""


class StageLostError(RunError):
    """A stage's process died or froze. Unlike an exception in a stage, this need not happen again."""


class StageMemoryError(StageLostError):
    """A stage ran out of memory. That may have been another program's doing, or may happen every time."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does."""


class PeerLostError(RunError):
    """The link to another stage broke. This is a symptom: the cause is on that stage."""


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean X?" for the known name nearest to `name`, or "" if none is near."""
    near = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {near[0]}?" if near else ""


def unknown_name(key: str, name: str, known: Iterable[str]) -> ConfigError:
    """The error for a setting whose value is not in its table."""
    names = list(known)
    return ConfigError(f"{key}={name} is not available.{suggestion(name, names)} Choose from: {', '.join(names)}.")


def typed_list(items: Iterable[object]) -> str:
    """A list as a user would type it after `key=`."""
    return f"[{','.join(map(str, items))}]"


def first_few(names: Sequence[str], most: int) -> str:
    """The start of a list that may be too long to show."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def first_line(error: BaseException) -> str:
    """A library's error in one line, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
