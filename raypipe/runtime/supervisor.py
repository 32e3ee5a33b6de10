"""Waiting for calls to several stages at once, and turning whatever goes wrong into one error with the first cause."""

import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psutil
import ray

from raypipe.errors import ConfigError, PeerLostError, RaypipeError, RunError, StageLostError, StageMemoryError
from raypipe.messages import first_line
from raypipe.runtime.rpc import CallThread, StageClient, StageFailure, StageProcess, submit_on_node

_log = logging.getLogger(__name__)

# Each poll takes time from cores that the stages share with the driver, so a long call is polled less often.
_POLL_SECONDS = 0.25
_LONG_POLL_SECONDS = 1.0
_LONG_CALL_SECONDS = 4.0
_CAUSE_WAIT_SECONDS = 3.0  # how long the report of a broken link waits for the failure that broke it

_PING_INTERVAL_SECONDS = 1.0
_START_TIMEOUT_SECONDS = 900.0  # a stage's node may have to install a runtime environment first
_MIN_NODE_TIMEOUT_SECONDS = 60.0  # a probe may have to start a Ray worker on a busy node
_KILL_WAIT_SECONDS = 5.0
_PROBE_SAMPLES = 10
_PROBE_SAMPLE_SECONDS = 0.05

# The classes of libraries' exceptions, by name, since a `StageFailure` has no more of them.
_PEER_LOST_ERRORS = ("ActorDiedError", "ActorUnavailableError", "DistNetworkError", "DistBackendError")
_MEMORY_ERRORS = ("OutOfMemoryError", "MemoryError")


class StageSupervisor:
    """Calls the stages from the driver, and watches all of them while it waits.

    Args:
        clients: A client for each worker.
        freeze_timeout: The seconds after which a stage that neither answers nor computes is killed.
    """

    def __init__(self, clients: list[StageClient], freeze_timeout: float) -> None:
        self.freeze_timeout = freeze_timeout
        self._clients = clients
        self._watchdogs = [_Watchdog(worker, client) for worker, client in enumerate(clients)]

    def call(
        self,
        workers: Sequence[int],
        method: str,
        *args: Any,
        thread: CallThread = CallThread.MAIN,
        on_poll: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Call a method of `StageHost` on several workers at once, and return their results in that order."""
        refs = {worker: self._clients[worker].submit(thread, method, *args) for worker in workers}
        return self.gather(refs, on_poll)

    def gather(self, refs: dict[int, Any], on_poll: Callable[[], None] | None = None) -> list[Any]:
        """Return the results of calls, given as an object ref for each worker. `on_poll` is called while they run.

        This waits for all calls at once, because when one stage fails, its peers stay blocked for good.
        """
        workers_by_ref = {ref: worker for worker, ref in refs.items()}
        results: dict[int, Any] = {}
        link_error: PeerLostError | None = None
        link_error_deadline = 0.0
        start = time.monotonic()
        while workers_by_ref:
            for watchdog in self._watchdogs:
                watchdog.check(self.freeze_timeout)

            is_long_call = time.monotonic() - start > _LONG_CALL_SECONDS
            ready, _ = ray.wait(list(workers_by_ref), timeout=_LONG_POLL_SECONDS if is_long_call else _POLL_SECONDS)
            for ref in ready:
                worker = workers_by_ref.pop(ref)
                try:
                    results[worker] = _get_result(worker, ref)
                except PeerLostError as error:  # usually the effect of another stage's failure, which says more
                    if link_error is None:
                        link_error = error
                        link_error_deadline = time.monotonic() + _CAUSE_WAIT_SECONDS

            if link_error is not None:
                if not workers_by_ref or time.monotonic() > link_error_deadline:
                    raise StageLostError(str(link_error))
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
    return StageLostError(f"The process of stage {worker} died.")


def _translate_failure(worker: int, failure: StageFailure) -> RaypipeError:
    """Return the error for an exception that a stage raised."""
    if failure.error_class is ConfigError:
        return ConfigError(failure.message)
    if failure.error_class is not None and issubclass(failure.error_class, RaypipeError):
        return failure.error_class(f"Stage {worker}: {failure.message}")
    if failure.class_name in _PEER_LOST_ERRORS:
        cause = failure.message.strip().partition("\n")[0]
        return PeerLostError(f"Stage {worker} lost its peer: {cause}")
    if failure.class_name in _MEMORY_ERRORS or "can't allocate memory" in failure.message:
        memory = "GPU memory" if "CUDA" in failure.message else "memory"
        return StageMemoryError(f"Stage {worker} ran out of {memory}.")
    error = RunError(f"Stage {worker} failed: {failure.class_name}: {failure.message.strip()}")
    error.add_note(failure.traceback)
    return error


class _Watchdog:
    """Tells a frozen stage from a slow one.

    A stage answers pings from a side thread, however long its step takes. One that has gone silent may merely be
    holding the GIL, so a task on its node probes the process from outside. It is frozen only if it does no work either.
    """

    def __init__(self, worker: int, client: StageClient) -> None:
        self._worker = worker
        self._client = client
        self._process: StageProcess | None = None  # known after the first answer
        self._ping_ref: Any = None
        self._probe_ref: Any = None
        self._probe_started_at = 0.0
        self._last_alive_at = time.monotonic()  # when the stage last answered, or was seen at work

    def check(self, timeout: float) -> None:
        """Raise `StageLostError` if the stage is frozen. Call this often. It never waits for the stage."""
        now = time.monotonic()
        if self._ping_ref is not None and _is_ready(self._ping_ref):
            with suppress(ray.exceptions.RayError):  # a death is reported by the call that waits for this stage
                self._process = ray.get(self._ping_ref)
            self._ping_ref = None
            self._probe_ref = None
            self._last_alive_at = now

        silent_seconds = now - self._last_alive_at
        if self._ping_ref is None:
            if self._process is None or silent_seconds > _PING_INTERVAL_SECONDS:
                self._ping_ref = self._client.submit(CallThread.CONTROL, "ping")
                self._last_alive_at = now  # silence counts only from when the stage was asked
        elif self._process is None:
            if silent_seconds > _START_TIMEOUT_SECONDS:
                raise StageLostError(
                    f"The process of stage {self._worker} has not started in {_START_TIMEOUT_SECONDS:g} s."
                )
        elif silent_seconds > timeout / 4:
            self._probe_process(self._process, now, timeout)

    def _probe_process(self, process: StageProcess, now: float, timeout: float) -> None:
        """Start a probe of a silent stage, or act on the probe that is under way."""
        if self._probe_ref is None:
            self._probe_ref = submit_on_node(process.node_id, _is_process_busy, process.pid)
            self._probe_started_at = now
            return
        if not _is_ready(self._probe_ref):
            if now - self._probe_started_at > max(timeout, _MIN_NODE_TIMEOUT_SECONDS):
                raise StageLostError(f"The node of stage {self._worker} has stopped answering.")
            return

        try:
            is_busy = ray.get(self._probe_ref)
        except ray.exceptions.RayError:
            is_busy = False
        self._probe_ref = None
        if is_busy:
            self._last_alive_at = now
        elif self._probe_started_at - self._last_alive_at > timeout:
            # A frozen process would not act on Ray's request to exit.
            ray.wait([submit_on_node(process.node_id, _kill_process, process.pid)], timeout=_KILL_WAIT_SECONDS)
            raise StageLostError(f"Stage {self._worker} is frozen: for {timeout:g} s it has not answered or computed.")


def _is_ready(ref: Any) -> bool:
    ready, _ = ray.wait([ref], timeout=0)
    return bool(ready)


def _is_process_busy(pid: int) -> bool:
    """Return whether some thread mostly runs, waits for a core or waits for the disk. Ray's own threads seldom do."""
    busy_samples: Counter[int] = Counter()
    for _ in range(_PROBE_SAMPLES):
        for thread in psutil.Process(pid).threads():
            with suppress(psutil.Error):
                if psutil.Process(thread.id).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                    busy_samples[thread.id] += 1
        time.sleep(_PROBE_SAMPLE_SECONDS)
    return max(busy_samples.values(), default=0) > _PROBE_SAMPLES / 2


def _kill_process(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
