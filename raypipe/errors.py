"""The errors that a user sees. Each message names the cause and the fix."""

from collections.abc import Iterable

from raypipe.messages import did_you_mean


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


def unknown_name_error(key: str, name: str, known: Iterable[str]) -> ConfigError:
    """Return the error for a setting whose value is not one of the `known` names."""
    names = list(known)
    return ConfigError(f"{key}={name} is not available.{did_you_mean(name, names)} Choose from: {', '.join(names)}.")
