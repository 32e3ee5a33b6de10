"""Waiting for calls to several stages at once, and turning whatever goes wrong into one error with the first cause."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray

from raypipe.errors import (
    BrokenLinkError,
    ConfigError,
    DeadlineError,
    PeerLostError,
    RaypipeError,
    RunError,
    StageDiedError,
    StageLostError,
    StageMemoryError,
)
from raypipe.messages import first_line
from raypipe.runtime.rpc import CallThread, StageClient, StageFailure
from raypipe.runtime.watchdog import Watchdog
from raypipe.transports.advice import summarize_link_error

_log = logging.getLogger(__name__)

# Each poll takes time from cores that the stages share with the driver, so a long call is polled less often.
_POLL_SECONDS = 0.25
_LONG_POLL_SECONDS = 1.0
_LONG_CALL_SECONDS = 4.0
_CAUSE_WAIT_SECONDS = 3.0  # how long the report of a broken link waits for the failure that broke it

# The classes of libraries' exceptions, by name, since a `StageFailure` has no more of them.
_PEER_LOST_ERRORS = ("ActorDiedError", "ActorUnavailableError", "DistNetworkError", "DistBackendError")
_MEMORY_ERRORS = ("OutOfMemoryError", "MemoryError")
_MEMORY_MESSAGES = (
    "can't allocate memory",
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",  # from expandable segments
    "CUBLAS_STATUS_ALLOC_FAILED",
)


class StageSupervisor:
    """Calls the stages from the driver, and watches all of them while it waits.

    Args:
        clients: A client for each worker.
        freeze_timeout: The seconds after which a stage that neither answers nor computes is killed.
    """

    def __init__(self, clients: list[StageClient], freeze_timeout: float) -> None:
        self.freeze_timeout = freeze_timeout
        self._clients = clients
        self._watchdogs = [Watchdog(worker, client) for worker, client in enumerate(clients)]

    @property
    def verdict_seconds(self) -> float:
        """The time within which a stage that does not answer is found to be frozen, if it is."""
        return 2 * self.freeze_timeout + _CAUSE_WAIT_SECONDS

    def call(
        self,
        workers: Sequence[int],
        method: str,
        *args: Any,
        thread: CallThread = CallThread.MAIN,
        on_poll: Callable[[], None] | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Call a method of `StageHost` on several workers at once, and return their results in that order."""
        refs = {worker: self._clients[worker].submit(thread, method, *args) for worker in workers}
        return self.gather(refs, on_poll, timeout)

    def gather(
        self, refs: dict[int, Any], on_poll: Callable[[], None] | None = None, timeout: float | None = None
    ) -> list[Any]:
        """Return the results of calls, given as an object ref for each worker. `on_poll` is called while they run.

        This waits for all calls at once, because when one stage fails, its peers stay blocked for good. It raises
        `DeadlineError` if they take longer than `timeout`.
        """
        workers_by_ref = {ref: worker for worker, ref in refs.items()}
        results: dict[int, Any] = {}
        link_error: BrokenLinkError | None = None
        link_error_deadline = 0.0
        start = time.monotonic()
        while workers_by_ref:
            for watchdog in self._watchdogs:
                watchdog.check(self.freeze_timeout)

            is_long_call = time.monotonic() - start > _LONG_CALL_SECONDS
            ready, _ = ray.wait(list(workers_by_ref), timeout=_LONG_POLL_SECONDS if is_long_call else _POLL_SECONDS)
            for ref in ready:
                worker = workers_by_ref.pop(ref)
                self._watchdogs[worker].is_starting = False  # a stage's first call is the one that starts it
                try:
                    results[worker] = _get_result(worker, ref)
                except PeerLostError as error:  # usually the effect of another stage's failure, which says more
                    if link_error is None:
                        link_error = BrokenLinkError(str(error), worker)
                        link_error_deadline = time.monotonic() + _CAUSE_WAIT_SECONDS

            if link_error is not None:
                if not workers_by_ref or time.monotonic() > link_error_deadline:
                    raise link_error
            elif workers_by_ref and timeout is not None and time.monotonic() - start > timeout:
                raise DeadlineError(sorted(workers_by_ref.values()), timeout)
            elif not ready and on_poll is not None:
                on_poll()
        return [results[worker] for worker in refs]


def _get_result(worker: int, ref: Any) -> Any:
    """Return the result of a finished call. If it failed, log the details and raise an error of raypipe's."""
    try:
        result = ray.get(ref)
    except ray.exceptions.RayError as error:
        _log.error("Stage %d:\n%s", worker, error)
        raise _translate_ray_error(worker, error) from None
    if isinstance(result, StageFailure):
        _log.error("Stage %d:\n%s", worker, result.traceback)
        raise _translate_failure(worker, result)
    return result


def _translate_ray_error(worker: int, error: Any) -> RaypipeError:
    """Return the error for a call that Ray could not complete."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return RunError(f"Stage {worker} failed: {type(error.cause).__name__}: {first_line(error.cause)}.")
    if getattr(error, "actor_init_failed", False) or isinstance(error, ray.exceptions.RuntimeEnvSetupError):
        cause = str(error).strip().splitlines()[-1]
        return RunError(f"Stage {worker} could not start: {cause}. Is raypipe installed on every node?")
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return StageMemoryError(f"The node of stage {worker} ran out of memory.")
    if "its node has died" in str(error) or getattr(error, "preempted", False):
        return StageLostError(f"The node of stage {worker} died.")
    return StageDiedError(f"The process of stage {worker} died.", worker)


def _translate_failure(worker: int, failure: StageFailure) -> RaypipeError:
    """Return the error for an exception that a stage raised."""
    if failure.error_class is ConfigError:
        return ConfigError(failure.message)
    if failure.error_class is not None and issubclass(failure.error_class, RaypipeError):
        return failure.error_class(f"Stage {worker}: {failure.message}")
    if failure.class_name in _PEER_LOST_ERRORS:
        return PeerLostError(f"Stage {worker} lost its peer: {summarize_link_error(failure.message)}")
    if failure.class_name in _MEMORY_ERRORS or any(text in failure.message for text in _MEMORY_MESSAGES):
        memory = "GPU memory" if "CUDA" in failure.message else "memory"
        return StageMemoryError(f"Stage {worker} ran out of {memory}.", worker)
    error = RunError(f"Stage {worker} failed: {failure.class_name}: {failure.message.strip()}")
    error.add_note(failure.traceback)
    return error
