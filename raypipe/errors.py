"""The errors that a user sees. Each message names the cause and the fix."""

from collections.abc import Iterable

from raypipe.messages import did_you_mean

_OTHER_TRANSPORTS = {
    "nccl": "Or set transport=gloo, which goes through host memory.",
    "gloo": "Or set transport=ray, which needs only Ray's own ports.",
    "ray": "Or set transport=gloo.",
}


class RaypipeError(Exception):
    """Base of every error that raypipe reports without a traceback."""

    exit_status = 1


class ConfigError(RaypipeError, ValueError):
    """The config, the data or the model can't be used as given."""

    exit_status = 2


class MemoryShortageError(ConfigError):
    """No plan is predicted to fit in the stages' memory."""


class RunError(RaypipeError, RuntimeError):
    """The run started and then failed."""


class SplitError(RunError):
    """The model did something that its dry run did not show, so a segment lacks a value that it needs."""


class StageLostError(RunError):
    """A stage's process died or froze. Unlike an exception in a stage, this need not happen again."""


class StageMemoryError(StageLostError):
    """A stage ran out of memory. That may have been another program's doing, or may happen every time."""

    def __init__(self, message: str, worker: int | None = None) -> None:
        super().__init__(message)
        self.worker = worker
        """The worker whose device was full. None if it was a whole node."""


class SharingError(StageLostError):
    """A trial can't go on with the stages that it was to share. It may well run alone."""


class StageDiedError(StageLostError):
    """The process of `worker` died, and its node did not, as far as Ray knows."""

    def __init__(self, message: str, worker: int = 0) -> None:
        super().__init__(message)
        self.worker = worker


class BrokenLinkError(StageLostError):
    """`worker` reported a broken link, and no failure of another stage explained it."""

    def __init__(self, message: str, worker: int = 0) -> None:
        super().__init__(message)
        self.worker = worker


class DeadlineError(RunError):
    """Some `workers` have not finished a call within its deadline."""

    def __init__(self, workers: list[int], seconds: float) -> None:
        super().__init__(f"Stage {workers[0]} has not finished a call within {seconds:g} s.")
        self.workers = workers
        self.seconds = seconds


class LinkSetupError(RunError):
    """Stages could not connect. With the same settings, this is likely to happen again."""

    def __init__(self, problem: str, advice: str = "", transport: str = "", is_crash: bool = False) -> None:
        other_transport = _OTHER_TRANSPORTS.get(transport, "")
        super().__init__(f"{problem} {advice} {other_transport}".strip())
        self.problem = problem
        self.advice = advice
        """The likely cause, and the settings with which this transport may work."""
        self.transport = transport
        self.is_crash = is_crash
        """Whether a stage died during the transfer. torch ends a process in which NCCL has failed."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does."""


class PeerLostError(RunError):
    """The link to another stage broke. This is a symptom: the cause is on that stage."""


def unknown_name_error(key: str, name: str, known: Iterable[str]) -> ConfigError:
    """Return the error for a setting whose value is not one of the `known` names."""
    names = list(known)
    return ConfigError(f"{key}={name} is not available.{did_you_mean(name, names)} Choose from: {', '.join(names)}.")
